"""A team's Terraform module runs real models through its own key. `make test-terraform` runs this."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from itertools import groupby
from pathlib import Path

import pytest
import yaml
from support import eventually, free_port, hosting, releases, trained
from support.cluster import Client, Process, config, ingress
from support.terraform import Terraform

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1200)]

MODULE = Path(__file__).with_name("main.tf")
KEY = "churn-team-key-5d1c9a7e42b0"
ENVIRONMENT = releases.PIP | {
    "SAGEMAKER_PROGRAM": "inference.py",
    "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/code",
}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A client with the team's key, of a server that has no model yet."""
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    key = {"from_env": "CHURN_KEY", "may": ["invoke", "read", "deploy"], "names": ["churn*"]}
    applications = [ingress(keys={"churn": key}, allow_sources=["s3://models/team"])]
    (folder / "serve.yaml").write_text(yaml.safe_dump(config(port, applications)))
    command = ["rehost", "serve", "serve.yaml"]
    with Process(command, folder, folder / "log", {"CHURN_KEY": KEY}) as server:
        client = Client(port, {"Authorization": f"Bearer {KEY}"})

        def is_up():
            with suppress(OSError, HTTPException):
                return client.get("/models").status == 200

        eventually(is_up, explain=lambda: server.log)
        yield client


@pytest.fixture
def aws(team):
    return hosting.Account(f"http://127.0.0.1:{team.port}/key/{KEY}")


@pytest.fixture
def terraform(aws, s3, tmp_path):
    module = Terraform(MODULE, tmp_path / "module", aws.url)
    tags = {"team": "churn", "stage": "trial"}
    module.set(release="1", image=hosting.IMAGE, environment=ENVIRONMENT, tags=tags, min_capacity=1)
    return module


def test_a_source_outside_allow_sources_is_refused_and_not_tried_again(terraform, aws):
    terraform.set(archive="s3://models/another-team/model.tar.gz")
    done = terraform.run("apply", "-auto-approve", TF_LOG_PROVIDER="debug")
    assert done.returncode == 1
    assert re.search(r"Error: .*StatusCode: 403.*AccessDeniedException.*allow_sources", done.stdout)
    assert done.stdout.count("x_amz_target=SageMaker.CreateModel") == 1
    assert aws.client.list_models()["Models"] == []


def test_apply_plan_change_and_destroy(terraform, team, aws, s3, tmp_path):
    files = {"code/inference.py": trained.SKLEARN_SCRIPT}
    models = trained.by_release(s3, trained.SKLEARN, tmp_path, files)
    forest, boosted = models["forest"], models["boosted"]
    scaling = aws.client_of("application-autoscaling")

    def answering():
        """The name of the model that gave the answer, or else the whole answer."""
        answer = team.post("/endpoints/churn/invocations", forest.rows)
        found = answer.status == 200 and answer.json
        return next((name for name, each in models.items() if found == each.expected), answer)

    assert "5 added" in terraform.apply(archive=forest.archive)
    assert answering() == "forest"
    terraform.require_empty_plan()

    with ThreadPoolExecutor(1) as pool:
        change, answers = pool.submit(terraform.apply, release="2", archive=boosted.archive), []
        while not change.done():
            answers.append(answering())
            time.sleep(0.05)  # The pause leaves the cores to the release.
    assert "2 added, 1 changed, 2 destroyed" in change.result()
    assert [each for each in answers if each not in ("forest", "boosted")] == []
    turns = [name for name, _ in groupby(answers)]
    assert (turns[0], turns[-1], answering()) == ("forest", "boosted", "boosted")
    assert len(turns) > 6, "The canary's step must share the requests between the two."
    terraform.require_empty_plan()

    assert "0 added, 4 changed" in terraform.apply(tags={"team": "retention", "cost": "7"})
    tags = aws.client.list_tags(ResourceArn=aws.describe("churn")["EndpointArn"])["Tags"]
    assert {each["Key"]: each["Value"] for each in tags} == {"team": "retention", "cost": "7"}
    terraform.require_empty_plan()

    assert "0 added, 1 changed" in terraform.apply(min_capacity=2)
    team.until("churn", "ready", replicas=2)
    assert answering() == "boosted"

    assert "5 destroyed" in terraform.succeed("destroy", "-auto-approve")
    # The provider takes the status Deleting for gone, and so does not wait for the end.
    aws.client.get_waiter("endpoint_deleted").wait(EndpointName="churn", WaiterConfig={"Delay": 1})
    left = [
        aws.client.list_endpoint_configs()["EndpointConfigs"],
        aws.client.list_models()["Models"],
        scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"],
        team.get("/models").json["models"],
    ]
    assert left == [[], [], [], []]
