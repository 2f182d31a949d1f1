"""Which variant gets a request, and what happens when the routing table changes under it."""

import asyncio
import gc
import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from rehost.configs import ModelArgs
from rehost.configs.endpoint import Endpoint
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.ingress.endpoints import backlog, capture, dispatcher
from rehost.deployments.protocols.cortex import CortexApi
from rehost.deployments.protocols.openai import OpenAiApi
from rehost.deployments.protocols.sagemaker_runtime import RuntimeApi
from rehost.deployments.requests import targets
from rehost.deployments.requests.pending import PendingRequest
from rehost.handlers import Request
from rehost.handlers.errors import ModelNotFound, NotFound, Unavailable
from rehost.handlers.worker.protocol import Responded
from support import eventually
from support.ingress_alone import Echo, IngressAlone, Upload


class Models(Echo):
    """Each model answers with its name and the body. A held one answers once it is released."""

    def __init__(self):
        super().__init__()
        self.unable, self.held, self.waiting = set(), set(), []
        for name in "abc":
            self.add(name)

    def add(self, name, **args):
        info = ModelInfo.of(ModelArgs(source="?", **args))
        self.states[name] = SimpleNamespace(name=name, status="ready", info=info)

    def can_serve(self, name):
        return name in self.states and name not in self.unable

    async def named(self, name):
        if name not in self.states:
            raise ModelNotFound(name)
        return self.states[name]

    async def invoke(self, state, pending):
        body = await pending.read_body(10, 60)
        self.waiting.append(state.name)
        self.headers = pending.request.headers
        while state.name in self.held and state.name in self.states:
            await asyncio.sleep(0.005)
        if state.name not in self.states or state.info.multi_model:
            reply = ModelNotFound(state.name)
        else:
            self.seen.append(state.name.encode() + b":" + body)
            reply = Responded(0, 200, "text/csv", [], self.seen[-1], False, {})
        return await pending.response(lambda pending: pending.put(reply))


@pytest.fixture
def ingress(monkeypatch, tmp_path):
    ingress = IngressAlone(monkeypatch, tmp_path)
    ingress.model = Models()
    monkeypatch.setattr(dispatcher, "random", dispatcher.random.Random(0))
    yield ingress
    ingress.kill()


def split(**weights):
    return {"variants": {name: {"model": name, "weight": each} for name, each in weights.items()}}


def begin(ingress, work):
    return asyncio.run_coroutine_threadsafe(work, ingress.loop)


def send(ingress, headers=None):
    return begin(ingress, ingress.router.invoke("e", PendingRequest(Request(b"1", headers or {}))))


def answers(ingress, count=30, headers=None):
    return Counter(send(ingress, headers).result(20).body for _ in range(count))


async def call(protocol, upload, path):
    request = Request(path=path, headers={"content-type": "application/json"})
    return await upload.send_to(protocol.routes, request)


def captured(folder):
    lines = [line for path in folder.rglob("*.jsonl") for line in path.read_text().splitlines()]
    return sorted(json.loads(line)["captureData"]["endpointOutput"]["data"] for line in lines)


def result(receipt):
    eventually(Path(receipt.output).exists, 20)
    return Path(receipt.output).read_bytes()


def test_the_variants_that_can_serve_share_the_traffic_by_weight(ingress):
    ingress.start({"e": split(a=3, b=1, c=100, gone=100)})
    ingress.model.unable = {"c"}
    found = answers(ingress, 200)
    assert (found.keys(), 30 < found[b"b:1"] < 70) == ({b"a:1", b"b:1"}, True)
    assert answers(ingress, 1, {targets.VARIANT: "c"}).keys() == {b"c:1"}
    with pytest.raises(Unavailable, match="'gone', which does not exist"):
        answers(ingress, 1, {targets.VARIANT: "gone"})


def test_if_none_can_serve_the_weights_decide_and_zero_stays_zero(ingress):
    ingress.start({"e": split(a=1, b=1, c=0)})
    ingress.model.unable = {"a", "b"}
    assert answers(ingress).keys() == {b"a:1", b"b:1"}


@pytest.mark.parametrize(
    "inner", [{"model": "b"}, {"pipeline": ["c", "b"]}, split(b=1, c=0)], ids=str
)
def test_a_nested_endpoint_that_cannot_serve_gets_no_weight(ingress, inner):
    ingress.start({"e": split(a=1, inner=9), "inner": inner})
    ingress.model.unable = {"b"}
    assert answers(ingress).keys() == {b"a:1"}


def test_only_the_named_target_decides_whether_a_variant_can_serve(ingress):
    parts = {"one": {"targets": {"x": "a", "y": "b"}}, "two": {"targets": {"x": "b", "y": "c"}}}
    ingress.start({"e": split(one=1, two=1)} | parts)
    ingress.model.unable = {"b"}
    assert answers(ingress, headers={targets.COMPONENT: "x"}).keys() == {b"a:1"}
    assert answers(ingress, headers={targets.CONTAINER: "y"}).keys() == {b"c:1"}


@pytest.mark.parametrize("doomed", [{"model": "b"}, {"pipeline": ["b", "c"]}, split(b=1)], ids=str)
def test_a_request_whose_model_is_removed_goes_to_another_variant(ingress, doomed, tmp_path):
    capturing = {"capture": {"destination": str(tmp_path / "out")}}
    ingress.start({"e": split(a=1, doomed=1) | capturing, "doomed": doomed})
    ingress.model.unable, ingress.model.held = {"a"}, {"b"}
    sent = send(ingress, {"accept": "text/csv"})
    eventually(lambda: ingress.model.waiting, 20)
    ingress.model.unable = set()
    del ingress.model.states["b"]
    response = sent.result(20)
    assert (response.body, dict(response.headers)[targets.INVOKED_VARIANT]) == (b"a:1", "a")
    assert ingress.model.headers == {"accept": "text/csv"}
    eventually(lambda: captured(tmp_path / "out/e/a") == ["a:1"], 20)


def test_a_request_that_has_begun_is_not_sent_again(ingress):
    ingress.start({"e": split(a=1, both=1), "both": {"pipeline": ["c", "b"]}})
    ingress.model.unable, ingress.model.held = {"a"}, {"b"}
    sent = send(ingress)
    eventually(lambda: "b" in ingress.model.waiting, 20)
    del ingress.model.states["b"]
    assert (sent.exception(20).status, ingress.model.seen) == (503, [b"c:1"])


def test_a_later_stage_whose_model_is_removed_goes_to_another_variant(ingress):
    ingress.start({"e": {"pipeline": ["c", "either"]}, "either": split(a=1, b=1)})
    ingress.model.unable, ingress.model.held = {"a"}, {"b"}
    sent = send(ingress)
    eventually(lambda: "b" in ingress.model.waiting, 20)
    del ingress.model.states["b"]
    assert sent.result(20).body == b"a:c:1"


def test_a_missing_archive_is_not_a_removed_model(ingress):
    ingress.model.add("b", multi_model=True)
    ingress.model.unable = {"a"}
    ingress.start({"e": split(a=1, b=1)})
    assert send(ingress).exception(20).status == 404


def test_a_request_finishes_under_its_table_and_is_captured_and_shadowed(ingress, tmp_path):
    copies = {"capture": {"destination": str(tmp_path / "out")}, "shadow": {"model": "c"}}
    ingress.start({"e": {"pipeline": ["a", "inner"]} | copies, "inner": {"model": "b"}})
    ingress.model.held = {"a"}
    sent = send(ingress)
    eventually(lambda: ingress.model.waiting, 20)
    ingress.update({"e": {"model": "c"}})
    assert ingress.invoke(b"2").body == b"c:2"
    ingress.model.held = set()
    assert sent.result(20).body == b"b:a:1"
    eventually(lambda: captured(tmp_path / "out") == ["b:a:1"] and b"c:1" in ingress.model.seen, 20)
    eventually(lambda: gc.collect() >= 0 and not ingress.router._captures._own, 20)


def test_a_request_follows_the_new_table_if_its_model_went_with_the_old_one(ingress):
    ingress.start({"e": {"model": "a"}})
    ingress.model.held = {"a"}
    sent = send(ingress)
    eventually(lambda: ingress.model.waiting, 20)
    ingress.update({"e": {"model": "b"}})
    del ingress.model.states["a"]
    assert sent.result(20).body == b"b:1"


def test_captures_follow_their_destination(ingress, tmp_path):
    ingress.start({})
    for number, folder in enumerate(["one", "two", "one", None]):
        capturing = {"capture": {"destination": str(tmp_path / folder)}} if folder else {}
        ingress.update({"e": {"model": "a"} | capturing})
        ingress.invoke(b"%d" % number)
    expected = [["a:0", "a:2"], ["a:1"]]
    eventually(lambda: [captured(tmp_path / each) for each in ("one", "two")] == expected, 20)


@pytest.mark.parametrize("change", ["removed", "no async", "output", "failure", "away and back"])
def test_accepted_requests_are_answered_once_through_a_change(ingress, tmp_path, change):
    def later(output="out", failure="failed"):
        places = {"output": str(tmp_path / output), "failure": str(tmp_path / failure)}
        return {"e": {"model": "a", "async": places}}

    ingress.start({})
    ingress.update(later())
    ingress.model.held = {"a"}
    receipts = [ingress.accept(b"%d" % number) for number in range(3)]
    assert str(tmp_path / "out") in str(ingress.memory)
    for endpoints in {
        "removed": [{}],
        "no async": [{"e": {"model": "a"}}],
        "output": [later(output="new")],
        "failure": [later(failure="new")],
        "away and back": [{}, later()],
    }[change]:
        ingress.update(endpoints)
    ingress.model.held = set()
    assert list(map(result, receipts)) == ingress.model.seen == [b"a:0", b"a:1", b"a:2"]


def test_a_stored_request_does_not_go_to_a_model_that_took_its_endpoints_name(ingress, tmp_path):
    ingress.start({"e": {"model": "a", "async": {"output": str(tmp_path)}}})
    ingress.model.held = {"a"}
    receipt = ingress.accept(b"1")
    eventually(lambda: ingress.model.waiting, 20)
    ingress.update({})
    ingress.model.add("e")
    asked, named = [], ingress.model.named
    ingress.model.named = lambda name: asked.append(name) or named(name)
    del ingress.model.states["a"]
    eventually(lambda: len(asked) > 1 or ingress.model.seen, 20)
    ingress.model.held = set()
    ingress.model.add("a")
    assert result(receipt) == b"a:1"


def test_a_backlog_follows_its_endpoint_to_a_new_model_and_a_new_limit(ingress, tmp_path):
    ingress.start({"e": {"model": "gone", "async": {"output": str(tmp_path), "max_backlog": 1}}})
    first = ingress.accept(b"1")
    with pytest.raises(Unavailable, match="max_backlog"):
        ingress.accept(b"2")
    ingress.model.held = {"b"}
    ingress.update({"e": {"model": "b", "async": {"output": str(tmp_path)}}})
    second = ingress.accept(b"2")
    ingress.model.held = set()
    assert [result(first), result(second)] == [b"b:1", b"b:2"]


@pytest.mark.parametrize("path", ["/own", "/endpoints/e/async-invocations", "/v1/embeddings"])
def test_an_upload_outlasts_its_endpoint(ingress, tmp_path, path):
    ingress.start({"e": {"model": "a", "route_prefix": "/own", "async": {"output": str(tmp_path)}}})
    router, models = ingress.router, ingress.model
    protocols = [CortexApi(router), RuntimeApi(router, models), OpenAiApi(router, models)]
    everything = SimpleNamespace(routes=[each for one in protocols for each in one.routes])
    upload = Upload(b'{"model": "e"}', may_end=False)
    sent = begin(ingress, call(everything, upload, path))
    eventually(lambda: upload.has_started, 20)
    ingress.update({})
    upload.may_end = True
    assert sent.result(20).status in (200, 202)
    eventually(lambda: models.seen == [b'a:{"model": "e"}'], 20)


def test_an_endpoint_that_only_a_fresh_table_has_accepts_a_request(ingress, tmp_path):
    async def named(name):
        ingress.router.update({"e": Endpoint.parse(later)})
        return await Models.named(ingress.model, name)

    later = {"model": "a", "async": {"output": str(tmp_path)}}
    ingress.start({})
    ingress.model.named = named
    runtime = RuntimeApi(ingress.router, ingress.model)
    assert ingress.run(call(runtime, Upload(b"1"), "/endpoints/e/async-invocations")).status == 202
    eventually(lambda: ingress.model.seen == [b"a:1"], 20)


def test_an_endpoints_own_route_follows_the_table(ingress):
    ingress.start({"e": {"model": "a", "route_prefix": "/old"}})
    cortex = CortexApi(ingress.router)
    assert ingress.run(call(cortex, Upload(b"1"), "/old")).body == b"a:1"
    ingress.update({"e": {"model": "b", "route_prefix": "/new"}})
    assert ingress.run(call(cortex, Upload(b"1"), "/new")).body == b"b:1"
    with pytest.raises(NotFound):
        ingress.run(call(cortex, Upload(b"1"), "/old"))


def test_an_equal_table_changes_nothing(ingress):
    ingress.start({"e": split(a=1)})
    before = ingress.router.dispatcher
    ingress.update({"e": split(a=1)})
    assert ingress.router.dispatcher is before


def test_an_endpoint_that_cannot_be_set_up_harms_no_other(ingress, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError("no such luck")

    async def update():
        ingress.router.update({name: Endpoint(**each) for name, each in endpoints.items()})

    endpoints = {
        "x": {"model": "y"},
        "y": {"model": "x"},
        "later": {"model": "a", "async": {"output": str(tmp_path)}},
        "logged": {"model": "a", "capture": {"destination": str(tmp_path)}},
        "e": {"model": "b"},
    }
    ingress.start({})
    monkeypatch.setattr(backlog, "Records", refuse)
    monkeypatch.setattr(capture, "Spool", refuse)
    ingress.run(update())
    assert [ingress.invoke(b"1", name).body for name in ("e", "logged")] == [b"b:1", b"a:1"]
    with pytest.raises(Unavailable, match="form a cycle"):
        ingress.invoke(b"1", "x")
    with pytest.raises(Unavailable, match="no such luck"):
        ingress.accept(b"1", "later")
    assert [ingress.describe(name)["status"] for name in ("x", "later")] == ["failed", "failed"]
    assert "no such luck" in ingress.describe("logged")["lastError"]
