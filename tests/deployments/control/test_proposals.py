"""What a deploy at run time may do, and what it leaves as it was."""

import uuid

import pytest
from rehost.configs import IngressArgs
from rehost.deployments.control.operations import Operations
from rehost.deployments.control.permissions import allowed_source
from rehost.deployments.requests.author import Author
from rehost.deployments.requests.rights import Rights
from rehost.handlers import RequestError
from rehost.handlers.errors import Forbidden
from support import write
from support.simulated_serve import AUTHOR, World, entry


@pytest.fixture
def world(tmp_path):
    made = World(tmp_path / "state")
    listed = entry("good-1", timeout_s=5, env={"A": "1"}, command=["serve"])
    made.serve_deploy({"e": {"model": "a"}}, a=listed | {"route_prefix": "/a"})
    made.settle()
    yield made
    made.ledger.close()


def model(name="b", **more):
    return {"models": {name: entry("good-2") | more}}


def with_args(name="b", **args):
    return {"models": {name: entry("good-2", **args)}}


@pytest.mark.parametrize(
    ("given", "status", "message"),
    [
        ({}, 400, "no model"),
        ({"prune": True}, 400, "no model"),
        ({"modles": {}}, 400, "Did you mean 'models'"),
        (model("b@canary"), 400, "no name"),
        (model() | {"canary": 101}, 400, "canary"),
        (model() | {"canary": 10}, 409, "does not serve yet"),
        (with_args("a", multi_model=True) | {"canary": 10}, 400, "multi_model"),
        (with_args(timeout=1), 400, "timeout_s"),
        (model("e"), 409, "an endpoint's"),
        (model(route_prefix="/a"), 409, "has the route /a"),
        ({"models": {"b": {"args": {"source": "/etc"}}}}, 403, "allow_sources"),
        (with_args(script="s3://other/x.py"), 403, "s3://other/x.py"),
        (with_args(python="/tmp/python"), 403, "/tmp/python"),
        (with_args(allow_inputs=["/etc"]), 403, "/etc"),
        (with_args(env={"A": {"from_file": "/etc/x", "key": "k"}}), 403, "/etc/x"),
        (with_args(command=["sh"]), 403, "`command`"),
        (with_args("a", command=["sh"]), 403, "`command`"),
        (model(runtime_env={"pip": ["x"]}), 403, "`pip`"),
        (
            model(
                deployments=[
                    {"name": "model", "ray_actor_options": {"runtime_env": {"py_executable": "x"}}}
                ]
            ),
            403,
            "`py_executable`",
        ),
        (
            model(deployments=[{"name": "model", "autoscaling_config": 3}]),
            400,
            "autoscaling_config",
        ),
        (model(runtime_env={"env_vars": 3}), 400, "env_vars"),
        ({"endpoints": {"a": {"model": "e"}}}, 409, "a model's"),
        ({"endpoints": {"f": {"model": "nope"}}}, 400, "'nope', which does not exist"),
        ({"endpoints": {"f": {"model": "e"}, "e": {"model": "f"}}}, 400, "cycle"),
        ({"endpoints": {"f": {"model": "a", "capture": {"destination": "/etc"}}}}, 403, "/etc"),
    ],
)
def test_a_refused_deploy_changes_nothing(world, given, status, message):
    before = world.operations.names()
    if given.get("models") and "canary" not in given:
        given = given | {"models": {"fine": entry("good-3")} | given["models"]}
    with pytest.raises(RequestError, match=message) as caught:
        world.operations.deploy(AUTHOR, given)
    assert (caught.value.status, world.operations.names()) == (status, before)


def test_settings_that_are_not_given_stay(world):
    given = {"models": {"a": {"args": {"source": "s3://models/good-2", "env": {"B": "2"}}}}}
    (change,) = world.operations.deploy(AUTHOR, given | {"merge": True})["changes"]
    assert sorted(change["keys"]) == ["env", "source"]
    assert world.record("a").loading.entry == {
        "route_prefix": "/a",
        **entry("good-2", timeout_s=5, env={"A": "1", "B": "2"}, command=["serve"]),
    }


def test_a_file_changes_only_what_differs_and_removes_nothing_unasked(world):
    same = world.record("a").serving.entry
    given = {"models": {"a": same, "b": entry("good-2")}}

    def actions(**more):
        made = world.operations.deploy(AUTHOR, given | more)["changes"]
        return {each["name"]: each["action"] for each in made}

    assert actions(dryRun=True, prune=True) == {"a": "unchanged", "b": "create", "e": "remove"}
    assert ("model", "b") not in world.ledger.records
    assert actions() == {"a": "unchanged", "b": "create"}
    world.settle()
    assert set(world.table.endpoints) == {"e"}
    assert not world.table.states["a"].overrides_file


@pytest.mark.parametrize("args", [{"requirements": []}, {"workers": 1}, {"env": {"A": "2"}}])
def test_any_key_that_differs_is_a_change(world, args):
    same = world.record("a").serving.entry
    (change,) = world.deploy(a=same | {"args": same["args"] | args})
    assert (change["action"], change["keys"]) == ("update", list(args))


def test_without_allow_sources_a_stranger_changes_nothing_and_the_operator_can_reload(world):
    closed = Operations(
        IngressArgs(), world.folder, world.ledger, world.reconciler, world.observe()
    )
    with pytest.raises(Forbidden, match="allow_sources"):
        closed.deploy(AUTHOR, model())
    for operation in (closed.reload, closed.rollback, closed.remove, closed.promote):
        with pytest.raises(Forbidden, match="allow_sources"):
            operation(Author("deploy", Rights(is_anonymous=True)), "a")
    with pytest.raises(Forbidden, match="allow_sources"):
        closed.remove(AUTHOR, "a")
    assert closed.reload(AUTHOR, "a")["changes"][0]["revision"] == 2


def test_what_the_ingress_gives_as_defaults_is_allowed(world):
    defaults = {"script": "/opt/inference.py", "command": ["serve"]}
    settings = IngressArgs(allow_sources=["s3://models"], default_args=defaults)
    operations = Operations(settings, world.folder, world.ledger, world.reconciler, world.observe())
    assert operations.deploy(AUTHOR, with_args(**defaults))["changes"][0]["action"] == "create"


def test_on_kubernetes_a_deploy_needs_a_lasting_store(world, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes.invalid")
    with pytest.raises(Forbidden, match="`state`"):
        world.deploy(b=entry("good-2"))


@pytest.mark.parametrize("key", ["", "a-long-key-for-the-store"])
def test_no_secret_can_be_read_from_a_store_on_s3(s3, monkeypatch, key):
    monkeypatch.setenv("REHOST_STATE_KEY", key)
    prefix, secret = f"state-{uuid.uuid4()}", "value-5e1f"
    world = World(f"s3://models/{prefix}")
    listed = entry("good-1", env={"T": secret}, requirements=[f"x @ https://u:{secret}@host/x"])
    world.serve_deploy(a=listed | {"runtime_env": {"env_vars": {"U": secret}}})
    world.settle()
    world.serve_deploy(a=world.file["model", "a"].entry, typo=entry("broken", envs={"T": secret}))
    world.settle()
    world.start_control()
    world.step()
    assert world.record("a").serving.entry["args"]["env"] == {"T": secret}
    if key:
        world.deploy(b=entry("good-2", env={"T": secret}))
    else:
        with pytest.raises(Forbidden, match="REHOST_STATE_KEY"):
            world.deploy(b=entry("good-2", env={"T": secret}))
        world.serve_deploy(a=entry("broken"))
        world.start_control()
        world.settle()  # Without its variables the last good revision would give other answers.
        assert (world.runs, "REHOST_STATE_KEY" in world.reconciler.error_of("a")) == (0, True)
    world.ledger.close()
    stored = s3.list_objects_v2(Bucket="models", Prefix=prefix)["Contents"]
    bodies = b"".join(s3.get_object(Bucket="models", Key=x["Key"])["Body"].read() for x in stored)
    assert (b"good-1" in bodies, secret.encode() in bodies) == (True, False)


@pytest.mark.parametrize(
    "source",
    [
        "{root}/allowed/../secret",
        "{root}/allowed-too/m",
        "{root}/allowed/link",
        "{root}/allowed/holds-link",
        "allowed/m",
        "s3://models/team-b/m.tar.gz",
        "s3://models/team/../m.tar.gz",
        "s3://models-2/team/m.tar.gz",
        "hf://ours-fake/m",
    ],
)
def test_nothing_leaves_allow_sources(tmp_path, source):
    write(tmp_path, {"secret/x": "", "allowed/m/x": "", "allowed/holds-link/x": ""})
    (tmp_path / "allowed/link").symlink_to(tmp_path / "secret")
    (tmp_path / "allowed/holds-link/code").symlink_to(tmp_path / "secret")
    prefixes = [str(tmp_path / "allowed"), "s3://models/team", "hf://ours/"]
    for good in (f"{tmp_path}/allowed/m", "s3://models/team/m.tar.gz", "hf://ours/m@v1"):
        assert allowed_source(good, prefixes) == good
    with pytest.raises(Forbidden):
        allowed_source(source.format(root=tmp_path), prefixes)
