"""Asynchronous inference, on a server of its own, since that is killed."""

import json
import os
import signal
import subprocess
from contextlib import suppress

import boto3
import psutil
import pytest
import yaml
from support import ASSETS, JSON, eventually, free_port, rehost, write
from support.cluster import Client, Process, config, ingress, model

pytestmark = pytest.mark.ray

WITH_THE_SDK = """
import sys
import sagemaker
from sagemaker.async_inference import WaiterConfig
from sagemaker.predictor_async import AsyncPredictor
from sagemaker.serializers import JSONSerializer
session = sagemaker.Session(default_bucket="models")
predictor = AsyncPredictor(sagemaker.Predictor("slow", session), "name")
reply = predictor.predict_async(b"from the SDK", "s3://models/sdk/input")
print(reply.get_result(WaiterConfig(max_attempts=200, delay=0.2)))
predictor = AsyncPredictor(sagemaker.Predictor("labelled", session, JSONSerializer()), "name")
print(predictor.predict_async({"n": 4}).get_result(WaiterConfig(max_attempts=200, delay=0.2)).decode())
"""
CORTEX = {
    "cortex.yaml": """
        - {name: later, kind: AsyncAPI, predictor: {type: python, path: later.py}}
        - {name: now, kind: RealtimeAPI, predictor: {type: python, path: now.py}}
        - {name: both, kind: TrafficSplitter, networking: {endpoint: /a/b}, apis: [{name: now, weight: 100}]}
    """,
    "later.py": """
        class PythonPredictor:
            def __init__(self, config): pass
            def predict(self, payload, request_id): return {"half": 1 / payload["n"], "id": request_id}
    """,
    "now.py": """
        class PythonPredictor:
            def __init__(self, config): pass
            def predict(self, payload): return payload
    """,
}


class Server(Client):
    def __init__(self, folder, s3):
        super().__init__(free_port())
        self.folder, self.s3 = folder, s3
        self.runtime = boto3.client(
            "sagemaker-runtime",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            config=boto3.session.Config(retries={"total_max_attempts": 1}),
        )
        result = rehost(
            "check", write(folder / "cortex", CORTEX), "--write", "cortex.yaml", cwd=folder
        )
        assert result.returncode == 0, result
        written, *apis = yaml.safe_load((folder / "cortex.yaml").read_text())["applications"]
        places = {"output": "s3://models/async/out", "failure": "s3://models/async/failed"}
        endpoints = written["args"]["endpoints"] | {
            "slow": {"model": "puppet", "async": places},
            "small": {"model": "puppet", "async": places | {"max_backlog": 2}},
            "scaled": {"model": "scaled", "async": places},
            "labelled": {"model": "later", "async": places},
            "nowhere": {"model": "puppet", "async": {"output": "s3://no-such-bucket/out"}},
        }
        scaling = {
            "min": 0,
            "max": 2,
            "target": 4,
            "window_s": 1,
            "upscale_delay_s": 0,
            "downscale_delay_s": 2,
        }
        applications = [
            ingress(endpoints=endpoints),
            model("puppet"),
            model("scaled", replicas=scaling),
            *apis,
        ]
        (folder / "serve.yaml").write_text(yaml.safe_dump(config(self.port, applications)))

    def start(self):
        self.process = Process(["rehost", "serve", "serve.yaml"], self.folder, self.folder / "log")
        self.until("puppet", "ready")

    def hand_in(self, order, name="slow", **more):
        key = f"async/in/{os.urandom(8).hex()}"
        self.s3.put_object(Bucket="models", Key=key, Body=json.dumps(order))
        given = {"EndpointName": name, "InputLocation": f"s3://models/{key}", "ContentType": JSON}
        return self.runtime.invoke_endpoint_async(**given | more)

    def result(self, receipt):
        def appeared():
            for kind in ("OutputLocation", "FailureLocation"):
                with suppress(self.s3.exceptions.NoSuchKey):
                    found = self.s3.get_object(
                        Bucket="models", Key=receipt[kind].removeprefix("s3://models/")
                    )
                    return kind, json.loads(found["Body"].read())

        return eventually(appeared, 180, lambda: self.process.log[-3000:])

    def records(self):
        return self.s3.list_objects_v2(Bucket="models", Prefix="async/out/.pending/")["KeyCount"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, s3):
    server = Server(tmp_path_factory.mktemp("backlog"), s3)
    try:
        server.start()
        yield server
    finally:
        server.process.stop()


def test_answers_and_failures_appear_where_they_were_promised(server):
    receipt = server.hand_in({"ask": "accept"}, Accept="text/csv", InferenceId="mine")
    assert (receipt["InferenceId"], server.result(receipt)) == (
        "mine",
        ("OutputLocation", "text/csv"),
    )
    named = server.runtime.invoke_endpoint_async(
        EndpointName="slow",
        Body="[1]",
        ContentType="text/plain",
        Filename="a.json",
        S3OutputPathExtension="team/x",
    )
    assert (named["OutputLocation"], server.result(named)[1]) == (
        "s3://models/async/out/team/x/a.json",
        [1],
    )
    for order, more, message in [
        ({"raise": "boom"}, {}, "boom"),
        ({"crash": 1}, {}, "process ended"),
        ({}, {"InputLocation": "s3://models/none"}, "does not exist"),
        ({"sleep": 2}, {"InvocationTimeoutSeconds": 1}, "InvocationTimeoutSeconds"),
    ]:
        kind, failure = server.result(server.hand_in(order, **more))
        assert (kind, message in failure["message"]) == ("FailureLocation", True), failure
    eventually(lambda: server.records() == 0)


def test_what_is_not_accepted(server):
    for more, message in [
        ({"InputLocation": "/etc/hostname"}, "s3://"),
        ({"S3OutputPathExtension": ".pending/slow"}, "below the output path"),
        ({"S3OutputPathExtension": "../up"}, "below the output path"),
        ({"EndpointName": "puppet"}, "the key `async`"),
    ]:
        with pytest.raises(server.runtime.exceptions.ValidationError, match=message):
            server.hand_in({}, **more)
    with pytest.raises(server.runtime.exceptions.ServiceUnavailable, match="is not accepted"):
        server.hand_in({}, "nowhere", InputLocation="s3://no-such-bucket/in")
    assert server.get("/endpoints/nowhere").json["status"] == "failed"
    with pytest.raises(server.runtime.exceptions.ClientError, match=r"AccessDenied.*async\.inputs"):
        server.hand_in({}, InputLocation="s3://other-team/payroll.csv")


def test_the_sdks_predictor(server):
    env = os.environ | {"AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": f"http://127.0.0.1:{server.port}"}
    printed = subprocess.check_output(
        [ASSETS / "sdk2/bin/python", "-c", WITH_THE_SDK], env=env, text=True
    )
    echoed, labelled = printed.splitlines()[-2:]
    # That predictor gets a dict only if the request has the object's content type.
    assert (echoed, json.loads(labelled)["half"]) == ("b'from the SDK'", 0.25)


def test_the_backlog_is_bounded_and_lets_other_callers_pass(server, tmp_path):
    gated = [server.hand_in({"gate": str(tmp_path / "go")}, "small") for _ in range(2)]
    with pytest.raises(server.runtime.exceptions.ServiceUnavailable, match=r"max_backlog \(2\)"):
        server.hand_in({}, "small")
    waiting = [server.hand_in({"note": n}) for n in range(20)]
    eventually(lambda: server.model("puppet")["requests"] == 2)
    direct = server.open("POST", "/models/puppet/invoke", {"ask": "seen"})
    eventually(lambda: server.model("puppet")["requests"] == 3)
    (tmp_path / "go").touch()
    assert json.loads(direct.getresponse().read()) == [0]
    assert {server.result(each)[0] for each in [*gated, *waiting]} == {"OutputLocation"}


def test_a_backlog_wakes_a_model_and_scales_it(server, tmp_path):
    server.until("scaled", "idle")
    receipts = [server.hand_in({"gate": str(tmp_path / "go")}, "scaled") for _ in range(12)]
    server.until("scaled", "ready", replicas=2)
    (tmp_path / "go").touch()
    assert {server.result(each)[0] for each in receipts} == {"OutputLocation"}


def test_cortexs_async_api_and_traffic_splitter(server):
    def outcome(number):
        path = f"/later/{server.post('/later', {'n': number}).json['id']}"
        return eventually(
            lambda: (found := server.get(path).json)["status"] in ("completed", "failed") and found
        )

    found = outcome(2)
    assert (found["result"], "timestamp" in found) == ({"half": 0.5, "id": found["id"]}, True)
    assert (outcome(0)["status"], server.get("/later/unknown").status) == ("failed", 404)
    server.until("now", "ready")
    assert server.post("/a/b", {"a": 1}).json == {"a": 1}


@pytest.mark.parametrize(
    "victim",
    [
        "ServeReplica:puppet",
        "ServeReplica:ingress:ingress",
        pytest.param("", marks=pytest.mark.long),
    ],
)
def test_an_accepted_request_outlasts_the_replica_the_ingress_and_the_server(
    server, tmp_path, victim
):
    orders = [
        {"n": n, "touch": str(tmp_path / "in"), "gate": str(tmp_path / "go")} for n in range(5)
    ]
    receipts = list(map(server.hand_in, orders))
    eventually((tmp_path / "in").exists)
    for process in server.process.all_titled(victim):
        with suppress(psutil.Error):
            process.kill()
    if not victim:
        server.process.stop(signal.SIGKILL)
        path = server.folder / "serve.yaml"  # Its output changes, too.
        changed = yaml.safe_load(path.read_text())
        slow = changed["applications"][0]["args"]["endpoints"]["slow"]
        slow["async"] = {"output": "s3://models/async/elsewhere"}
        path.write_text(yaml.safe_dump(changed))
        server.start()
    (tmp_path / "go").touch()
    assert list(map(server.result, receipts)) == [("OutputLocation", order) for order in orders]
    eventually(lambda: server.records() == 0)


def test_a_record_of_version_1_is_run_and_one_of_a_later_version_is_kept(server):
    name = "11111111-1111-1111-1111-111111111111"
    head = {
        "version": 1, "headers": {}, "input": None, "folder": "", "filename": None, "ttl_s": 1e10,
        "timeout_s": None, "id": name, "accepted_at": 1798000000.0, "owner": "gone",
    }  # fmt: skip
    for key, changes in [(name.replace("1", "2"), {"version": 99}), (name, {})]:
        record = json.dumps(head | changes).encode() + b"\n[7]"
        server.s3.put_object(Bucket="models", Key=f"async/out/.pending/slow/{key}", Body=record)
    assert server.result({"OutputLocation": f"async/out/{name}.out", "FailureLocation": "none"})[
        1
    ] == [7]
    eventually(
        lambda: "it has version 99" in (server.get("/endpoints/slow").json["lastError"] or "")
    )
    eventually(lambda: server.records() == 1)
