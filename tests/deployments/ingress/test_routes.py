import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from openapi_spec_validator import validate
from support import eventually
from support.cluster import SECRET, model

pytestmark = pytest.mark.ray

BOTH_WAYS = pytest.mark.parametrize("path", ["/models/puppet/invoke", "/own"])
TARGET = "X-Amzn-SageMaker-Target-Model"


def test_every_way_to_a_model(cluster):
    for path, headers in [
        ("/models/puppet/invoke", {}),
        ("/own", {}),
        ("/own/invocations", {}),
        ("/invocations", {TARGET: "puppet"}),
        ("/invocations?model_name=puppet", {}),
    ]:
        assert cluster.post(path, {"a": "é"}, headers).json == {"a": "é"}
    assert cluster.get("/ping").json == cluster.get("/own/ping").json == {"status": "Healthy"}
    assert cluster.get("/own/execution-parameters").json["BatchStrategy"] == "MULTI_RECORD"
    assert cluster.get("/execution-parameters?model_name=puppet").json["MaxPayloadInMB"] == 6


def test_a_description(cluster):
    found = cluster.get("/models/puppet").json
    assert (found["status"], found["contract"], found["device"]) == ("ready", "sagemaker", "cpu")
    assert found["hooks"] == {"model_fn": "script", "transform_fn": "script"}
    assert "puppet" in [each["modelName"] for each in cluster.get("/models").json["models"]]
    assert "hooks: {'model_fn': 'script'" in cluster.process.log
    assert "slow path" not in cluster.process.log


def test_unknown_names_routes_and_methods(cluster):
    for answer, status, message in [
        (cluster.invoke("pupet", {}), 404, "Did you mean 'puppet'"),
        (cluster.post("/predict", {}), 404, "/models/NAME/invoke"),
        (cluster.get("/invocations"), 405, "takes POST"),
        (cluster.post("/models/puppet", {}), 405, "/models/NAME/invoke"),
        (cluster.get("/own"), 405, "Use POST"),
        (cluster.post("/own/else", {}), 404, "no route"),
    ]:
        assert (answer.status, message in answer.text) == (status, True), answer.text


@BOTH_WAYS
def test_errors_have_a_status_a_shape_and_an_id(cluster, path):
    for body, status in [("{", 400), ("", 400), ({"raise": "boom"}, 500)]:
        answer = cluster.post(path, body, {"X-Request-Id": "abc-1"})
        assert (answer.status, json.loads(answer.body)["code"]) == (status, status)
        assert "(request abc-1)" in answer.text
        assert "Traceback" not in answer.text
    line = r'\[puppet\] \{"event": "failed".*"abc-1".*"status": 500.*\n.*Traceback'
    eventually(lambda: re.search(line, cluster.process.log))
    assert "RuntimeError: ***" in cluster.model("puppet")["lastError"]


@BOTH_WAYS
def test_concurrent_callers_get_their_own_answers(cluster, path):
    bodies = [{"n": n} if n % 7 else {"raise": f"only {n};"} for n in range(300)]
    answers = ThreadPoolExecutor(32).map(lambda body: cluster.post(path, body), bodies)
    for body, answer in zip(bodies, answers, strict=True):
        assert answer.json == body if "n" in body else body["raise"] in answer.text


@BOTH_WAYS
def test_bodies_past_grpcs_limit_pass_and_those_past_ours_do_not(cluster, path):
    binary = {"Content-Type": "application/octet-stream"}
    bodies = [os.urandom(size) for size in (7_000_000, 2_000_000, 2_000_000, 2_000_000)]
    answers = ThreadPoolExecutor(4).map(lambda body: cluster.post(path, body, binary), bodies)
    assert all(answer.body == body for answer, body in zip(answers, bodies, strict=True))
    declared = cluster.post(path, None, {"Content-Length": str(10**11)})
    endless = cluster.open("POST", path, None, {"Transfer-Encoding": "chunked", **binary})
    endless.send(b"800001\r\n" + bytes(0x800001) + b"\r\n")
    assert (declared.status, endless.getresponse().status) == (413, 413)
    assert "max_body_mb (8 MB)" in declared.text


@BOTH_WAYS
def test_chunks_are_sent_as_they_are_made(cluster, path, tmp_path):
    reply = cluster.open("POST", path, {"stream": True, "gate": str(tmp_path / "go")}).getresponse()
    assert reply.read(5) == b"first"
    (tmp_path / "go").touch()
    assert reply.read() == b"second"


def test_server_timing(cluster):
    header = cluster.invoke("puppet", {"sleep": 0.05}).headers["server-timing"]
    stages = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", header)}
    assert list(stages) == ["queue", "decode", "model", "encode"]
    assert stages["model"] >= 50


def test_a_secret_reaches_the_model_and_nothing_else(cluster):
    assert cluster.invoke("puppet", {"ask": "TOKEN"}).json == SECRET
    shown = (
        cluster.invoke("puppet", {"raise": "leak TOKEN plain-value-9"}).text
        + cluster.get("/models?live=true").text
    )
    eventually(
        lambda: (
            "RuntimeError: *** ***" in cluster.process.log
            and "fail with ***" in cluster.process.log
        )
    )
    assert SECRET not in shown + cluster.process.log
    assert "plain-value-9" not in shown


def test_metrics(cluster):
    cluster.invoke("puppet", {})
    wanted = [
        r'ray_rehost_requests_total\{.*model="puppet".*status="200"',
        r'ray_rehost_stage_seconds_count\{.*model="puppet".*stage="model"',
        r'ray_rehost_queue_depth\{.*model="puppet"',
        r'ray_rehost_load_seconds\{.*model="puppet"',
    ]
    eventually(lambda: all(re.search(each, cluster.metrics()) for each in wanted), 60)


def test_the_openapi_description_is_valid(cluster):
    described = cluster.get("/openapi.json").json
    validate(described)
    assert {"/models/{name}/invoke", "/endpoints/{name}/invocations"} <= described["paths"].keys()


def test_broken_models_say_why_and_harm_no_other(cluster):
    broken = {
        "Did you mean 'timeout_s'": model("typo", timeout=5),
        "nowhere does not exist": model("lost", "nowhere"),
        "in model_fn: RuntimeError: no weights": model("raises", env={"FAIL_LOAD": "no_weights"}),
    }
    with cluster.serving(*broken.values()):
        for message, application in broken.items():
            assert message in cluster.model(application["name"])["lastError"]
            answer = cluster.invoke(application["name"], {})
            assert (answer.status, message in answer.text) == (503, True)
        assert f"{cluster.folder}/nowhere" in cluster.model("lost")["lastError"]
        assert cluster.invoke("puppet", {}).status == cluster.get("/ping").status == 200
        assert cluster.post("/invocations", {}).status == 400
