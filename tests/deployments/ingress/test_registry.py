"""Where a request goes when its model is lost, removed or new, and how it is counted."""

import asyncio
from functools import wraps

import pytest
from rehost.configs import ModelArgs
from rehost.configs.endpoint import Endpoint
from rehost.deployments.cluster import ray_private
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.cluster.state import State
from rehost.deployments.control import table as control
from rehost.deployments.control.comparison import Answers, Tally
from rehost.deployments.control.split import Split
from rehost.deployments.ingress import registry, tallies
from rehost.deployments.ingress.endpoints.counts import Counts
from rehost.deployments.ingress.endpoints.dispatcher import Dispatcher
from rehost.deployments.ingress.endpoints.router import EndpointRouter
from rehost.deployments.ingress.telemetry import Telemetry
from rehost.deployments.protocols.native import NativeApi
from rehost.deployments.protocols.openai import OpenAiApi
from rehost.deployments.protocols.sagemaker_runtime import RuntimeApi
from rehost.deployments.requests import targets
from rehost.deployments.requests.budget import Budget
from rehost.deployments.requests.pending import PendingRequest
from rehost.handlers import Request
from rehost.handlers.worker.protocol import Begun, Responded
from support.ingress_alone import Upload

INFO = ModelInfo.of(ModelArgs(source="?", replicas={"min": 0, "max": 1}))


class Replica:
    """In a link's place. It answers with its name and the body, unless it is holding."""

    is_open, is_silent, is_full, load, used_at = True, False, False, 0, 0

    def __init__(self, name):
        self.name, self.is_holding, self.held, self.status = name, False, [], 200

    def submit(self, pending):
        if self.is_holding:
            self.held.append(pending)
            return
        body = f"{self.name}:".encode() + pending.request.body
        pending.put(Begun(0))
        pending.put(Responded(0, self.status, "text/csv", [], body, False, {}))


class Ingress:
    """The real registry, clients and dispatcher. It stands in for control and the caller."""

    invoke, has_own_targets = EndpointRouter.invoke, EndpointRouter.has_own_targets

    def __init__(self, monkeypatch):
        self.counted, self.woken, self.on_fresh = [], [], lambda: None
        self.counts = Counts(None)
        self.counts.request = self._count
        self.may_end, self.tallies = asyncio.Event(), []
        monkeypatch.setattr(ray_private, "watch_replicas", lambda *_: lambda: None)
        monkeypatch.setattr(Telemetry, "answered_for", self._answered_for)
        monkeypatch.setattr(registry, "_wake", self._wake)
        monkeypatch.setattr(tallies, "_EVERY_S", 0)
        self.models = self._models = registry.ModelRegistry(self)
        self._unknown_names = set()
        self.clients = self.models._clients

    def listen(self, _):
        pass

    def refresh_soon(self):
        pass

    async def fresh(self, _):
        self.on_fresh()

    async def count(self, tallies):
        self.tallies += tallies

    async def read_body(self, _):
        await self.may_end.wait()
        return b"1"

    def update(self, models, percents=None, status="ready", trials=None, **endpoints):
        new = [name for name in models if name not in self.clients]
        states = {name: State(name, status, INFO) for name in models}
        self.models._take(control.RoutingTable(states, percents or {}, trials=trials or {}))
        for name in new:
            self.clients[name]._links["only"] = Replica(name)
        self.endpoints = {
            name: each if isinstance(each, Split) else Endpoint.parse(each)
            for name, each in endpoints.items()
        }
        self.dispatcher = Dispatcher(
            self.endpoints, self.models, self.counts, Budget(1), lambda: self.dispatcher
        )

    async def send(self, name, held_by=None):
        """Returns once that model holds the request, or else once its upload has begun."""
        if held_by:
            self.clients[held_by].links[0].is_holding = True
            self.may_end.set()
        pending = PendingRequest(Request(), caller=self)
        sent = asyncio.create_task(self.dispatcher.invoke(name, pending))
        await settle()
        return sent

    async def lose(self, name):
        self.clients[name].on_lost(self.clients[name]._links.pop("only").held)
        await settle()

    async def answer(self, sent):
        self.may_end.set()
        await settle()
        return sent.result().body

    def _count(self, hop, _, status, to_log=None):
        self.counted.append((hop.endpoint, hop.variant, status))

    def _answered_for(self, state, outcome):
        self.counted.append((state.name, outcome.status))

    async def _wake(self, name):
        self.woken.append(name)


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def in_a_loop(test):
    return wraps(test)(lambda **given: asyncio.run(test(**given)))


def first(*names):
    """The draw falls on the earliest variant that can serve."""
    weights = {name: 1e-30**place for place, name in enumerate(names)}
    return {"variants": {name: {"model": name, "weight": each} for name, each in weights.items()}}


@pytest.fixture
def ingress(monkeypatch):
    return Ingress(monkeypatch)


@pytest.mark.parametrize("is_uploading", [False, True])
@pytest.mark.parametrize(
    ("percent", "lost", "other"), [(100, "m@canary", "m"), (1e-30, "m", "m@canary")]
)
@in_a_loop
async def test_the_other_revision_answers_for_a_lost_one(
    ingress, is_uploading, percent, lost, other
):
    ingress.update(["m", "m@canary"], {"m": percent})
    sent = await ingress.send("m", None if is_uploading else lost)
    await ingress.lose(lost)
    assert (await ingress.answer(sent), ingress.counted) == (f"{other}:1".encode(), [])


@pytest.mark.parametrize("is_uploading", [False, True])
@pytest.mark.parametrize("inner", [{"model": "a"}, first("a"), {"pipeline": ["a", "b"]}], ids=str)
@in_a_loop
async def test_another_variant_answers_for_a_lost_one(ingress, is_uploading, inner):
    ingress.update("ab", e=first("inner", "b"), inner=inner)
    sent = await ingress.send("e", None if is_uploading else "a")
    await ingress.lose("a")
    assert (await ingress.answer(sent), ingress.counted) == (b"b:1", [("e", "b", 200)])


@pytest.mark.parametrize("case", ["no other", "idle", "later stage"])
@in_a_loop
async def test_a_request_waits_for_its_model_and_wakes_it(ingress, case):
    inner = {"pipeline": ["b", "a"]} if case == "later stage" else {"model": "a"}
    status = "idle" if case == "idle" else "ready"
    ingress.update("ab", status=status, e=first("inner", "b"), inner=inner)
    sent = await ingress.send("e", "a")
    if case == "no other":
        await ingress.lose("b")
    await ingress.lose("a")
    assert (sent.done(), ingress.woken[0]) == (False, "a")
    ingress.clients["a"]._links["only"] = Replica("a")
    ingress.clients["a"]._send_waiting()
    assert await ingress.answer(sent) == (b"a:b:1" if case == "later stage" else b"a:1")


@in_a_loop
async def test_a_request_that_ends_each_replica_is_given_up(ingress):
    ingress.update("abcd", e=first(*"abcd"))
    for name in "bc":
        ingress.clients[name].links[0].is_holding = True
    sent = await ingress.send("e", "a")
    for name in "abc":
        await ingress.lose(name)
    assert sent.exception().status == 502


@in_a_loop
async def test_a_canary_that_is_taken_back_counts_no_error(ingress):
    ingress.update(["m", "m@canary"], {"m": 100})
    sent = await ingress.send("m", "m@canary")
    canary = ingress.clients["m@canary"]
    ingress.update("m")
    canary.on_lost(canary._links.pop("only").held)
    assert (await ingress.answer(sent), ingress.counted) == (b"m:1", [])


@pytest.mark.parametrize(("model", "status"), [("b", 200), ("a", 503)])
@in_a_loop
async def test_only_the_final_status_is_counted(ingress, model, status):
    ingress.update("a", e={"model": "inner"}, inner={"model": "a"})
    sent = await ingress.send("e")
    ingress.update("b", e={"model": "inner"}, inner={"model": model})
    ingress.may_end.set()
    await asyncio.gather(sent, return_exceptions=True)
    assert ingress.counted == [("inner", "AllTraffic", status), ("e", "AllTraffic", status)]


@pytest.mark.parametrize("models", ["ab", "abe"])
@pytest.mark.parametrize(
    ("api", "path", "headers"),
    [
        (NativeApi, "/models/e/invoke", {}),
        (RuntimeApi, "/endpoints/e/invocations", {}),
        (RuntimeApi, "/endpoints/e/invocations", {targets.VARIANT: "b"}),
        (OpenAiApi, "/v1/embeddings", {"content-type": "application/json"}),
    ],
)
@in_a_loop
async def test_an_endpoint_that_only_a_fresh_table_has(ingress, models, api, path, headers):
    ingress.update("ab")
    ingress.on_fresh = lambda: ingress.update(models, e=first("b"))
    routes, request = api(ingress, ingress.models).routes, Request(path=path, headers=headers)
    response = await Upload(b'{"model": "e"}').send_to(routes, request)
    assert response.body == b'b:{"model": "e"}'


@in_a_loop
async def test_an_endpoint_takes_a_models_name_during_an_upload(ingress):
    ingress.update("a")
    sent = await ingress.send("a")
    ingress.update("b", a={"model": "b"})
    assert await ingress.answer(sent) == b"b:1"


def on_trial(percent):
    return Split.of(Endpoint(model="a"), Endpoint(pipeline=["b", "c"]), percent, "tag")


@pytest.mark.parametrize("is_uploading", [False, True])
@pytest.mark.parametrize(("percent", "lost", "body"), [(100, "b", b"a:1"), (1e-30, "a", b"c:b:1")])
@in_a_loop
async def test_an_endpoints_other_route_answers_for_a_lost_one_and_is_not_counted(
    ingress, is_uploading, percent, lost, body
):
    ingress.update("abc", e=on_trial(percent))
    sent = await ingress.send("e", None if is_uploading else lost)
    await ingress.lose(lost)
    assert (await ingress.answer(sent), ingress.tallies) == (body, [])


@pytest.mark.parametrize(
    ("name", "percent", "counted"),
    [
        ("m", 100, [Tally("tag", 100, new=Answers(failed=1))]),
        ("m", 0, [Tally("tag", 0, old=Answers(good=1))]),
        ("e", 100, [Tally("tag", 100, new=Answers(refused=1))]),
        ("e", 0, [Tally("tag", 0, old=Answers(good=1))]),
        ("a", 100, []),
    ],
)
@in_a_loop
async def test_only_a_name_that_is_on_trial_is_counted(ingress, name, percent, counted):
    ingress.update(
        ["m", "m@canary", *"abc"], {"m": percent}, trials={"m": "tag"}, e=on_trial(percent)
    )
    ingress.clients["m@canary"].links[0].status, ingress.clients["c"].links[0].status = 500, 400
    left = await ingress.send(name)
    left.cancel()
    await ingress.answer(await ingress.send(name))
    assert ingress.tallies == counted
