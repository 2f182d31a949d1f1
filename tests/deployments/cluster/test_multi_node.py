"""Three nodes on this machine, with logical GPUs and an API key, and without the fast-path flags."""

import os
import sys
from pathlib import Path

import boto3
import pytest
import yaml
from botocore.exceptions import ClientError
from support import REPOSITORY, driver, eventually, free_port, tar
from support.cluster import PUPPET, Client, Process, config, ingress, model
from support.traffic import sustained

pytestmark = pytest.mark.ray

KEY = "key-5c1e"


def pinned_to(application, deployment, node, **options):
    actor = {"num_cpus": 0, "resources": {node: 0.01}}
    return application | {
        "deployments": [{"name": deployment, "ray_actor_options": actor, **options}]
    }


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, s3):
    folder, port = tmp_path_factory.mktemp("nodes"), free_port()
    packed = tar(
        folder / "a.tar.gz", {"inference.py": Path(PUPPET, "code/inference.py").read_text()}
    )
    s3.upload_file(str(packed), "models", "spread.tar.gz")
    spread = model("spread", "s3://models/spread.tar.gz", replicas=3)
    with_driver = driver.build(folder / "driver")
    applications = [
        pinned_to(ingress(replicas=2), "ingress", "head"),
        spread | {"deployments": [{"name": "model", "max_replicas_per_node": 1}]},
        model("whole", gpus=1, env=with_driver),
        model("half-a", gpus=0.5, env=with_driver),
        model("half-b", gpus=0.5, env=with_driver),
        model("greedy", gpus=4, timeout_s=1),
        model("hungry", cpus=2),
        pinned_to(model("cpu", route="/cpu", env={"CUDA_VISIBLE_DEVICES": "0"}), "model", "head"),
    ]
    settings = config(port, applications) | {"proxy_location": "HeadOnly"}
    del settings["controller_options"]
    (folder / "serve.yaml").write_text(yaml.safe_dump(settings))
    command = [sys.executable, REPOSITORY / "tests/support/nodes.py"]
    with Process(command, folder, folder / "log", {"REHOST_API_KEY": KEY}) as process:
        client = Client(port, {"Authorization": f"Bearer {KEY}"})
        client.process, client.folder = process, folder
        client.until("spread", "ready", replicas=3)
        client.until("cpu", "ready")
        yield client


def test_without_the_flags_it_is_correct_and_says_that_it_is_slow(nodes):
    body = os.urandom(6_000_000)
    for path in ("/models/cpu/invoke", "/cpu"):
        assert nodes.post(path, body, {"Content-Type": "application/octet-stream"}).body == body
        assert nodes.post(path, {"stream": True}).text == "firstsecond"
    assert "slow path" in nodes.process.log


def test_each_replica_sees_only_its_own_gpu(nodes):
    seen = {}
    for name in ("whole", "half-a", "half-b", "cpu"):
        device = nodes.until(name, "ready")["device"]
        gpu_id, seen[name] = nodes.invoke(name, {"ask": "gpu"}).json
        assert (gpu_id, device) == ((None, "cpu") if name == "cpu" else (0, "cuda:0"))
    assert seen["cpu"] == ""
    assert seen["whole"] not in (seen["half-a"], seen["half-b"])
    assert {seen["whole"], seen["half-a"], seen["half-b"]} <= {"0", "1", "2", "3"}
    assert "[cpu] This model runs on the CPU beside an unused GPU" in nodes.process.log


def test_a_gpu_that_the_cluster_lacks_is_the_reason_for_waiting(nodes):
    assert (
        "a node with 4 GPU" in nodes.until("greedy", "loading", contract="sagemaker")["waitingFor"]
    )
    answer = nodes.invoke("greedy", {})
    assert (answer.status, "waiting for a node with 4 GPU" in answer.text) == (503, True)


def test_so_are_cores_that_no_node_has(nodes):
    assert "needs 2 CPU" in eventually(lambda: nodes.model("hungry").get("waitingFor"))


def test_the_api_key_guards_everything_but_ping(nodes):
    for stranger in (Client(nodes.port), Client(nodes.port, {"Authorization": "Bearer wrong"})):
        refused = [stranger.invoke("cpu", {}), stranger.post("/cpu", {}), stranger.get("/models")]
        refused += map(stranger.get, ("/metrics", "/v1/models", "/torchserve/models", "/endpoints"))
        refused.append(stranger.post("/predictions/cpu", {}))
        assert [answer.status for answer in refused] == [401] * 8
        assert stranger.get("/ping").status == stranger.get("/cpu/ping").status == 200
    assert KEY not in nodes.invoke("cpu", {"ask": "headers"}).text + nodes.process.log

    def invoke(token):
        url = f"http://127.0.0.1:{nodes.port}"
        credentials = {
            "aws_access_key_id": "a",
            "aws_secret_access_key": "b",
            "aws_session_token": token,
        }
        return boto3.client("sagemaker-runtime", endpoint_url=url, **credentials).invoke_endpoint(
            EndpointName="cpu", Body="x"
        )

    assert invoke(KEY)["Body"].read() == b"x"
    with pytest.raises(ClientError, match="AccessDenied"):
        invoke("wrong")


def test_loading_is_off_without_allow_sources(nodes):
    answers = (
        nodes.post("/models", {"model_name": "x", "url": PUPPET}),
        nodes.send("DELETE", "/models/cpu"),
    )
    assert [answer.status for answer in answers] == [403, 403]


def test_each_node_fetches_for_itself_and_losing_one_costs_at_most_its_requests_in_flight(nodes):
    assert [
        len(list(nodes.folder.glob(f"cache-{n}/sources/*/*/inference.py"))) for n in range(3)
    ] == [1] * 3
    with sustained(nodes, "spread", callers=4) as statuses:
        eventually(lambda: statuses[200] > 20)
        (nodes.folder / "kill-a-node").touch()
        nodes.until("spread", "ready", replicas=2)
        answered = statuses[200]
        eventually(lambda: statuses[200] > answered + 50)
    assert set(statuses) <= {200, 502}
    assert statuses[502] <= 4
