"""Endpoints in a real ingress, called by boto3."""

import json
import time
from collections import Counter
from contextlib import contextmanager

import boto3
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import CSV, JSON, eventually, rehost, tar, write
from support.cluster import model
from support.traffic import sustained

pytestmark = pytest.mark.ray

STAGE = """
import json, os, time
def model_fn(folder): pass
def transform_fn(model, body, kind, accept):
    order = json.loads(body)
    time.sleep(order.get("sleep", 0))
    return json.dumps(order | {"seen": [*order.get("seen", []), [kind, accept]]}), "application/x-step"
"""
NAMED = """
import os
def model_fn(folder): return open(folder + "/name").read()
def transform_fn(name, body, kind, accept): return f"{name} {os.getpid()}"
"""


def split(first, second):
    return {
        "variants": {
            "A": {"model": "puppet", "weight": first},
            "B": {"model": "other", "weight": second},
        }
    }


@pytest.fixture(scope="module")
def server(cluster, s3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("endpoints")
    write(folder, {"stage/code/inference.py": STAGE, "named/inference.py": NAMED})
    for number in range(8):
        tar(folder / f"many/{number}.tar.gz", {"name": str(number)})
    endpoints = {
        "split": split(3, 1) | {"route_prefix": "/weather/split"},
        "score": {"pipeline": ["stage", "stage"], "timeout_s": 3},
        "languages": {"targets": {"en": "puppet", "de": "other", "both": "score"}},
        "shadowed": {"model": "puppet", "shadow": {"model": "other"}},
        "logged": split(1, 0) | {"capture": {"destination": "s3://models/captures"}},
        "mixed": split(1, 1) | {"capture": {"destination": str(folder / "captures")}},
        "other": {"model": "other", "capture": {"destination": str(folder / "captures")}},
        "tenants": {"model": "many", "capture": {"destination": str(folder / "captures")}},
        "dangling": {"model": "pupet"},
    }
    models = [
        model("other", env={"PLAIN": "other"}),
        model("stage", folder / "stage"),
        model("many", folder / "many", multi_model=True, script=str(folder / "named"), replicas=2),
    ]
    with cluster.serving(*models), cluster.with_endpoints(endpoints):
        cluster.until("many", "ready", replicas=2)
        cluster.endpoints, cluster.test_folder = endpoints, folder
        yield cluster


@pytest.fixture
def call(server):
    runtime = boto3.client("sagemaker-runtime", endpoint_url=f"http://127.0.0.1:{server.port}")

    def call(name, order=None, **more):
        body = json.dumps(order or {"ask": "PLAIN"})
        reply = runtime.invoke_endpoint(
            **{"EndpointName": name, "ContentType": JSON, "Body": body} | more
        )
        return reply | {"Body": reply["Body"].read().decode()}

    @contextmanager
    def refused(message, kind="ValidationError"):
        with pytest.raises(getattr(runtime.exceptions, kind), match=message):
            yield

    call.refused = refused
    return call


def counted(cluster, name, endpoint):
    families = text_string_to_metric_families(cluster.get("/metrics").text)
    samples = [s for family in families if family.name == name for s in family.samples]
    return {s.labels["result"]: s.value for s in samples if s.labels["endpoint"] == endpoint}


def test_variants_share_the_traffic_by_weight_and_say_who_answered(call, server):
    replies = [call("split") for _ in range(200)]
    seen = Counter((each["InvokedProductionVariant"], each["Body"]) for each in replies)
    assert seen.keys() == {("A", '"plain-value-9"'), ("B", '"other"')}
    assert 20 < seen["B", '"other"'] < 85
    assert {call("split", TargetVariant="B")["Body"] for _ in range(10)} == {'"other"'}
    assert call("logged", TargetVariant="B")["Body"] == '"other"'
    with call.refused("TargetVariant 'C' does not exist in split"):
        call("split", TargetVariant="C")
    for path in ("/models/split/invoke", "/weather/split", "/predictions/split"):
        assert server.post(path, {"a": 1}).json == {"a": 1}
    assert server.post(
        "/invocations", {"a": 1}, {"X-Amzn-SageMaker-Target-Model": "split"}
    ).json == {"a": 1}


def test_a_pipeline_hands_on_each_reply_under_one_deadline(call):
    seen = json.loads(call("score", {"a": 1}, Accept=CSV)["Body"])["seen"]
    assert seen == [[JSON, JSON], ["application/x-step", CSV]]
    with call.refused(r"client error \(400\)", "ModelError"):
        call("score", Body="{")
    with call.refused(r"\(504\).*[\s\S]*still at stage", "ModelError"):
        call("score", {"sleep": 1.8})


def test_targets(call):
    assert call("languages", InferenceComponentName="de")["Body"] == '"other"'
    assert call("languages", TargetContainerHostname="en")["Body"] == '"plain-value-9"'
    assert len(json.loads(call("languages", InferenceComponentName="both")["Body"])["seen"]) == 2
    for name, more, message in [
        ("languages", {}, "needs an InferenceComponentName.*both, de, en"),
        ("languages", {"InferenceComponentName": "fr"}, "'fr' does not exist"),
        ("split", {"TargetContainerHostname": "en"}, "TargetContainerHostname 'en'"),
        ("split", {"TargetModel": "other"}, "TargetModel 'other' does not exist"),
        ("score", {"TargetVariant": "A"}, "TargetVariant 'A'"),
    ]:
        with call.refused(message):
            call(name, **more)


def test_an_unknown_model_is_named_and_stops_no_other_endpoint(server):
    message = "names the model 'pupet', which does not exist."
    assert message in server.invoke("dangling", {}).text
    found = {each["endpointName"]: each for each in server.get("/endpoints").json["endpoints"]}
    assert (found["dangling"]["status"], message in found["dangling"]["lastError"]) == (
        "failed",
        True,
    )
    assert (found["split"]["status"], found["split"]["variants"]) == (
        "ready",
        split(3, 1)["variants"],
    )
    status = rehost("status", "--url", f"http://127.0.0.1:{server.port}")
    assert (status.returncode, message in status.stdout) == (1, True)


def test_a_shadow_is_compared_and_never_waited_for(call, server, tmp_path):
    held = server.open(
        "POST",
        "/models/other/invoke",
        {"touch": str(tmp_path / "in"), "gate": str(tmp_path / "go")},
    )
    eventually((tmp_path / "in").exists)
    assert [call("shadowed", {"n": n})["Body"] for n in range(3)] == [
        f'{{"n": {n}}}' for n in range(3)
    ]
    assert call("shadowed")["Body"] == '"plain-value-9"'
    assert server.invoke("shadowed", {"stream": True}).body == b"firstsecond"
    assert counted(server, "rehost_shadow_requests", "shadowed") == {}
    (tmp_path / "go").touch()
    assert held.getresponse().status == 200
    eventually(
        lambda: counted(server, "rehost_shadow_requests", "shadowed") == {"same": 4, "different": 1}
    )


def test_captures_have_sagemakers_layout_and_replay(call, server, s3):
    call("logged", {"n": "é"}, CustomAttributes="abc", InferenceId="first")
    server.invoke("logged", b"\xff\x00", {"Content-Type": "image/png"})
    assert server.invoke("logged", {"raise": "no"}).status == 500
    call("tenants", TargetModel="3.tar.gz")

    def captured():
        listed = s3.list_objects_v2(Bucket="models", Prefix="captures/logged/A/").get(
            "Contents", []
        )
        lines = [
            line
            for each in listed
            for line in s3.get_object(Bucket="models", Key=each["Key"])["Body"].iter_lines()
        ]
        return len(lines) == 2 and (listed[0]["Key"], list(map(json.loads, lines)))

    key, records = eventually(captured)
    time.strptime(key.rpartition("/")[0], "captures/logged/A/%Y/%m/%d/%H")
    text, binary = sorted(records, key=lambda each: "inferenceId" not in each["eventMetadata"])
    sent = {
        "observedContentType": JSON,
        "mode": "INPUT",
        "data": json.dumps({"n": "é"}),
        "encoding": "JSON",
    }
    assert (text["captureData"]["endpointInput"], text["eventMetadata"]["customAttributes"]) == (
        sent,
        ["abc"],
    )
    assert binary["captureData"]["endpointInput"]["data"] == "/wA="
    eventually(lambda: list(server.test_folder.glob("captures/tenants/AllTraffic/*/*/*/*/*.jsonl")))
    for place, name in [
        ("s3://models/captures/logged/A", "puppet"),
        (server.test_folder / "captures/tenants", "many"),
    ]:
        result = rehost(
            "replay", place, "--url", f"http://127.0.0.1:{server.port}/models/{name}/invoke"
        )
        assert "Verdict: same" in result.stdout, result


def test_a_replay_reaches_each_records_variant_and_leaves_out_its_own_captures(call, server):
    def wait_for(count):
        files = (server.test_folder / "captures/mixed").rglob
        eventually(lambda: sum(f.read_text().count("\n") for f in files("*.jsonl")) == count)

    def replayed(path):
        url = f"http://127.0.0.1:{server.port}/{path}"
        result = rehost("replay", server.test_folder / "captures/mixed", "--url", url, "--json")
        return [json.loads(result.stdout)[key] for key in ("requests", "same")]

    for variant in "AB" * 10:
        call("mixed", TargetVariant=variant)
    wait_for(20)
    assert replayed("endpoints/mixed/invocations") == [20, 20]
    wait_for(40)
    assert replayed("models/mixed/invoke") == [20, 20]
    # One model has no variants, and gives only B's answers.
    assert replayed("endpoints/other/invocations") == [20, 10]


def test_an_archives_requests_go_where_it_is_loaded(call, server):
    answers = {call("many", TargetModel=f"{n % 8}.tar.gz")["Body"] for n in range(40)}
    assert sorted(each.split()[0] for each in answers) == list("01234567")
    assert (
        server.post("/invocations", {}, {"X-Amzn-SageMaker-Target-Model": "5.tar.gz"}).text
        in answers
    )
    for name in ("many", "tenants"):
        with call.refused("holds no archive 'puppet'"):
            call(name, TargetModel="puppet")
    write(server.test_folder, {"many/torn.tar.gz": "torn"})
    with call.refused("failed to load", "ModelError"):
        call("many", TargetModel="torn.tar.gz")


def test_a_change_of_weights_and_a_broken_one_lose_no_request(call, server):
    with sustained(server, "split") as statuses:
        server.set_endpoints(server.endpoints | {"split": split(0, 1)})
        assert {call("split")["InvokedProductionVariant"] for _ in range(20)} == {"B"}
        server.deploy(server.ingress({"split": {"model": "b"}, "b": {"model": "split"}}))
        eventually(lambda: "they form a cycle" in server.process.log)
        before = statuses.total()
        eventually(lambda: statuses.total() > before + 100)
    assert statuses.keys() == {200}

    # Serve itself would not replace an ingress that is lost after its failed update.
    def only_ingress():
        found = server.process.all_titled("ServeReplica:ingress:ingress")
        return len(found) == 1 and found[0]

    eventually(only_ingress).kill()
    eventually(lambda: "its earlier settings are run again" in server.process.log)
    eventually(lambda: server.model("split"))
    assert call("split")["InvokedProductionVariant"] == "B"
