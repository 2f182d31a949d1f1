"""Which route of an endpoint with a canary gets a request."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from rehost.configs import ModelArgs
from rehost.configs.endpoint import Endpoint
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.control.split import Split
from rehost.deployments.ingress import tallies
from rehost.deployments.ingress.endpoints import dispatcher
from rehost.deployments.requests import targets
from rehost.deployments.requests.pending import PendingRequest
from rehost.handlers import Request, Response
from rehost.handlers.errors import BadRequest
from support import eventually
from support.ingress_alone import Echo, IngressAlone


class Models(Echo):
    """Each model adds its name to the body."""

    def __init__(self):
        super().__init__()
        self.unable, self.sent, self.tallies = set(), [], tallies.Tallies(self.count)
        for name in "abcdm":
            info = ModelInfo.of(ModelArgs(source="?", multi_model=name == "m"))
            self.states[name] = SimpleNamespace(name=name, status="ready", info=info)

    def can_serve(self, name):
        return name not in self.unable

    async def invoke(self, state, pending):
        self.seen.append(state.name)
        return Response(pending.request.body + state.name.encode())

    async def count(self, sent):
        self.sent += sent


@pytest.fixture
def ingress(monkeypatch, tmp_path):
    ingress = IngressAlone(monkeypatch, tmp_path)
    ingress.model = Models()
    monkeypatch.setattr(dispatcher, "random", dispatcher.random.Random(0))
    monkeypatch.setattr(tallies, "_EVERY_S", 0)
    ingress.start({})
    yield ingress
    ingress.kill()


def split(ingress, old, new, percent, **others):
    async def update():
        both = Split.of(Endpoint.parse(old), Endpoint.parse(new), percent, "tag")
        ingress.router.update({"e": both} | {n: Endpoint.parse(e) for n, e in others.items()})

    ingress.run(update())


def variants(**models):
    return {"variants": {name: {"model": each} for name, each in models.items()}}


def answers(ingress, headers=None, name="e", count=40):
    """How often each variant gave each body."""

    async def ask():
        reply = await ingress.router.invoke(name, PendingRequest(Request(b"", headers or {})))
        await asyncio.sleep(0)
        return dict(reply.headers)[targets.INVOKED_VARIANT], reply.body.decode()

    return Counter(ingress.run(ask()) for _ in range(count))


def test_a_request_wholly_takes_one_route_and_names_its_variant(ingress):
    inner = {"one": {"pipeline": ["a", "b"]}, "two": {"pipeline": ["c", "d"]}}
    split(ingress, variants(blue="one"), variants(green="two"), 25, **inner)
    found = answers(ingress, count=200)
    assert found.keys() == {("blue", "ab"), ("green", "cd")}
    assert 30 < found["green", "cd"] < 70
    eventually(lambda: sum(each.old.good + each.new.good for each in ingress.model.sent) == 200)
    assert sum(each.new.good for each in ingress.model.sent) == found["green", "cd"]


@pytest.mark.parametrize(
    ("old", "new", "headers", "bodies"),
    [
        (variants(x="a", y="b"), variants(y="c", z="d"), {targets.VARIANT: "x"}, "a"),
        (variants(x="a", y="b"), variants(y="c", z="d"), {targets.VARIANT: "y"}, "bc"),
        (variants(x="a", y="b"), variants(y="c", z="d"), {targets.VARIANT: "z"}, "d"),
        ({"model": "a"}, variants(z="d"), {targets.VARIANT: "AllTraffic"}, "a"),
        ({"model": "a"}, {"model": "inner"}, {targets.COMPONENT: "x"}, "c"),
        ({"targets": {"y": "a"}}, variants(z="inner"), {targets.CONTAINER: "y"}, "a"),
        ({"model": "a"}, {"model": "inner"}, {}, "a"),
        ({"model": "a"}, {"pipeline": ["m", "b"]}, {targets.MODEL: "one.tar.gz"}, ["mb"]),
    ],
)
def test_a_named_target_goes_to_a_route_that_has_it(ingress, old, new, headers, bodies):
    split(ingress, old, new, 50, inner={"targets": {"x": "c"}})
    assert {body for _, body in answers(ingress, headers)} == set(bodies)
    assert bool(ingress.model.sent) == (len(bodies) == 2)  # Only what was drawn is counted.


def test_a_target_that_neither_route_has_is_refused_by_name(ingress):
    split(ingress, variants(x="a"), variants(y="b"), 50)
    with pytest.raises(BadRequest, match="TargetVariant 'z' does not exist in e"):
        answers(ingress, {targets.VARIANT: "z"})


@pytest.mark.parametrize(
    ("percent", "unable", "body"), [(100, "c", "a"), (1, "a", "bc"), (0, "a", "a"), (99, "ab", "a")]
)
def test_a_route_that_cannot_serve_gets_no_share(ingress, percent, unable, body):
    split(ingress, {"model": "a"}, {"pipeline": ["b", "c"]}, percent)
    ingress.model.unable = set(unable)
    assert answers(ingress).keys() == {("AllTraffic", body)}


def test_only_the_canarys_route_counts_until_it_is_promoted(ingress, tmp_path):
    own = {"shadow": {"model": "d"}, "route_prefix": "/new", "async": {"output": str(tmp_path)}}
    split(ingress, {"model": "a", "shadow": {"model": "c"}}, {"model": "b"} | own, 100)
    assert answers(ingress, count=1).keys() == {("AllTraffic", "b")}
    eventually(lambda: sorted(ingress.model.seen) == ["b", "c"])
    ingress.model.states["b"].status = "failed"
    described = ingress.describe()
    assert (described["status"], described["model"]) == ("ready", "a")
    assert not described.keys() & {"route_prefix", "async", "canary", "trial"}
