"""Transform jobs and logs with boto3, real models and a real Serve."""

import io
import tarfile

import pytest
from support import eventually
from support.hosting import Account
from support.sagemaker import variant
from support.transforms import describe, events, keys, start

pytestmark = pytest.mark.ray

SCRIPT = b"""
import os, time

def model_fn(folder):
    print("loaded with", os.environ.get("TOKEN"), "in batch:", os.environ.get("SAGEMAKER_BATCH"))

def transform_fn(model, body, kind, accept):
    print("got", body.strip())
    time.sleep(600 if "stall" in body else 0)
    return body.upper()
"""


@pytest.fixture
def real(s3, cluster):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("code/inference.py")).size = len(SCRIPT)
        archive.addfile(member, io.BytesIO(SCRIPT))
    s3.put_object(Bucket="models", Key="team/shout.tar.gz", Body=packed.getvalue())
    return Account(f"http://127.0.0.1:{cluster.port}")


def test_a_job_runs_another_is_stopped_and_their_logs_and_an_endpoints_are_read(real, s3):
    for key, body in {"good/a": "one\ntwo\n", "slow/a": "stall\n"}.items():
        s3.put_object(Bucket="models", Key=f"team/{key}", Body=body)
    real.model("shout", "team/shout.tar.gz", image=None)
    real.create("shouting", real.config("shouting", variant("shout")))
    start(real, "good", "shout", "team/good", Environment={"TOKEN": "hush-hush"})
    start(real, "slow", "shout", "team/slow")
    real.client.delete_model(ModelName="shout")
    logs, waiter = (
        real.client_of("logs"),
        real.client.get_waiter("transform_job_completed_or_stopped"),
    )

    def printed(group, prefix):
        return "\n".join(each["message"] for each in events(logs, group, prefix))

    eventually(lambda: "got stall" in printed("TransformJobs", "slow/"), 240)
    real.client.stop_transform_job(TransformJobName="slow")
    for name in ("good", "slow"):
        waiter.wait(TransformJobName=name, WaiterConfig={"Delay": 0.25, "MaxAttempts": 800})
    statuses = [describe(real, name)["TransformJobStatus"] for name in ("good", "slow")]
    assert statuses == ["Completed", "Stopped"]
    assert s3.get_object(Bucket="models", Key="team/good-out/a.out")["Body"].read() == b"ONE\nTWO\n"
    assert keys(s3, "team/slow-out") == []
    assert not s3.head_object(Bucket="models", Key="team/slow-out/.rehost-transform.lock")[
        "ContentLength"
    ]
    lines = printed("TransformJobs", "good/")
    assert lines.count("loaded with *** in batch: true") == lines.count("got one") == 1, lines
    assert "Files written: 1, from 2 records" in lines and "stall" not in lines
    wanted = "loaded with None in batch: None"
    eventually(lambda: wanted in printed("Endpoints/shouting", "AllTraffic/"), 240)
    assert printed("Endpoints/ingress", "AllTraffic/") == ""
    eventually(lambda: real.state("shouting")[0] == "InService", 240)
    real.client.delete_endpoint(EndpointName="shouting")
    eventually(lambda: not real.client.list_endpoints(NameContains="shouting")["Endpoints"])
