"""What a team's key may change, and which addresses and variables a deploy may name."""

import pytest
from rehost.configs import ModelArgs, model
from rehost.deployments.control.permissions import require_allowed_model
from rehost.deployments.requests.author import Author
from rehost.deployments.requests.rights import Rights
from rehost.handlers import RequestError
from rehost.handlers.errors import Forbidden
from support.cluster import PUPPET
from support.simulated_serve import World, entry

TEAM = Author("deploy", Rights("team", patterns=("churn*", "m*", "key")))
PREFIXES = ["s3://models/team", "hf://ours", "https://index.example/simple"]
GIVEN = {"model": "fraud"}  # by the Serve config, to the team


@pytest.fixture(autouse=True)
def _team_key(monkeypatch):
    monkeypatch.setattr(model, "_withheld", set(model._withheld))
    monkeypatch.setenv("TEAM_KEY", "value-of-the-key")
    model.withhold(["TEAM_KEY"])


@pytest.fixture
def world(tmp_path):
    made = World(tmp_path / "state")
    endpoints = {
        "churn-given": GIVEN,
        "fraud-all": {"model": "churn-lent", "route_prefix": "/churn-x/fraud"},
    }
    models = {"churn": entry("good-1"), "churn-lent": entry("good-2"), "fraud": entry("good-3")}
    made.serve_deploy(endpoints, **models)
    made.settle()
    yield made
    made.ledger.close()


def endpoint(**settings):
    return {"endpoints": {"churn-e": settings}}


def with_entry(**more):
    return {"models": {"churn-2": entry("good-2") | more}}


def with_variables(**variables):
    return with_entry(runtime_env={"env_vars": variables})


@pytest.mark.parametrize(
    ("given", "status", "message"),
    [
        ({"models": {"fraud": entry("good-3")}}, 403, "not among the `names`"),
        ({"endpoints": {"fraud-all": {"model": "churn"}}}, 403, "not among the `names`"),
        (endpoint(model="fraud"), 403, "not among the `names`"),
        (endpoint(model="nowhere"), 403, "not among the `names`"),
        (endpoint(pipeline=["churn", "fraud-all"]), 403, "not among the `names`"),
        (endpoint(model="churn", shadow={"model": "fraud"}), 403, "not among the `names`"),
        (endpoint(model="churn-given"), 403, "through another endpoint"),
        (endpoint(model="m"), 400, "Choose from: churn, churn-lent."),
        (endpoint(model="churn", route_prefix="/churn-x"), 409, "overlaps"),
        (with_entry(route_prefix="/churn-x/fraud/a"), 409, "overlaps"),
        (with_entry(route_prefix="/other"), 403, "must start with"),
        (with_entry(route_prefix="/models/other"), 403, "the ingress's own"),
        (with_entry(route_prefix="/key"), 400, "send their keys"),
        (with_variables(A="${TEAM_KEY}"), 403, "server's keys"),
        (with_variables(A="a$REHOST_API_KEY"), 403, "server's keys"),
        (with_variables(TEAM_KEY="chosen"), 403, "server's keys"),
        (with_variables(HF_ENDPOINT="https://other.example"), 403, "env_vars.HF_ENDPOINT"),
    ],
)
def test_a_deploy_stays_within_the_keys_names(world, given, status, message):
    before = world.operations.names()
    with pytest.raises(RequestError, match=message) as caught:
        world.operations.deploy(TEAM, given)
    assert (caught.value.status, world.operations.names()) == (status, before)
    assert "fraud" in str(given) or "fraud" not in caught.value.message


def test_a_prune_removes_only_the_keys_names_and_history_has_the_key(world):
    given = with_entry(route_prefix="/churn/v2") | {"endpoints": {"churn-given": GIVEN}}
    made = world.operations.deploy(TEAM, given | {"prune": True})["changes"]
    assert {each["name"]: each["action"] for each in made} == {
        "churn-2": "create",
        "churn-given": "unchanged",
        "churn": "remove",
        "churn-lent": "remove",
    }
    assert world.operations.history("churn-2")["revisions"][0]["key"] == "team"


def test_a_rollback_does_not_bring_back_a_member_of_another_key(world):
    world.deploy({"churn-given": {"model": "churn"}})
    world.settle()
    with pytest.raises(Forbidden, match="`names`"):
        world.operations.rollback(TEAM, "churn-given")
    assert world.ask("rollback", "churn-given")[0]["action"] == "rollback"


def test_a_removal_does_not_name_the_endpoint_of_another_key(world):
    with pytest.raises(RequestError, match="An endpoint that is not among") as caught:
        world.operations.remove(TEAM, "churn-lent")
    assert "fraud" not in caught.value.message


def require_allowed(known=(), **args):
    given = ModelArgs.parse({"source": "s3://models/team/a", **args})
    require_allowed_model(given, [given] if known else [], PREFIXES)


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        (
            "SAGEMAKER_SUBMIT_DIRECTORY",
            ["", "/opt/ml/model/code", "file:///opt/ml/code", "s3://models/team/code.tar.gz"],
            ["s3://other/code.tar.gz", "/srv/code", "file:///srv", "code", "/opt/ml/../../srv"],
        ),
        ("SAGEMAKER_PROGRAM", ["", "a/b.py", "/opt/ml/model/b.py"], ["/srv/b.py", "../b.py"]),
        ("HF_MODEL_ID", ["", "ours/bert", "/opt/ml/model", "."], ["other/bert", "gpt2", "/srv"]),
        ("HF_DEFAULT_PIPELINE_NAME", ["handler.py"], ["/srv/handler.py"]),
        ("SAGEMAKER_MULTI_MODEL_UNIVERSAL_BUCKET", ["models"], ["other"]),
        ("AWS_ENDPOINT_URL_S3", [""], ["https://other.example"]),
        (
            "PIP_EXTRA_INDEX_URL",
            ["https://user:word@index.example/simple/"],
            ["https://index.example/simple https://b.example", "https://b#@index.example/simple"],
        ),
        ("PYTHONPATH", ["/opt/ml/model/lib:lib"], ["lib:/srv"]),
    ],
)
def test_an_address_in_a_variable_must_be_allowed(monkeypatch, name, allowed, refused):
    others = {"SAGEMAKER_MULTI_MODEL_UNIVERSAL_PREFIX": "team/code"}
    for value in allowed:
        require_allowed(env={name: value, **others})
    for value in refused:
        monkeypatch.setenv("OF_THE_NODE", value)
        require_allowed(known=True, env={name: value, **others})
        for given in (value, {"from_env": "OF_THE_NODE"}):
            with pytest.raises(Forbidden, match=f"^args.env.{name} names an address that is"):
                require_allowed(env={name: given, **others})


@pytest.mark.parametrize(
    "line",
    [
        "a @ https://user:word@other.example/a.whl",
        "git+https://other.example/a",
        "--index-url=https://other.example",
        "a@file:///srv/a.whl",
        "-f/srv/wheels",
        "../a",
    ],
)
def test_an_address_in_a_requirement_must_be_allowed(line):
    fine = ["auto", "a[b]>=1,<2; python_version > '3.8'", "-i https://index.example/simple"]
    require_allowed(requirements=fine)
    with pytest.raises(Forbidden, match="allow_sources") as caught:
        require_allowed(requirements=[*fine, line])
    assert "word" not in caught.value.message


def test_a_script_gets_no_key(spawn, monkeypatch):
    monkeypatch.setenv("REHOST_API_KEY", "sesame")
    monkeypatch.setenv("USUAL", "there")
    puppet = spawn(PUPPET)
    found = [puppet({"ask": name}).json for name in ("REHOST_API_KEY", "TEAM_KEY", "USUAL")]
    assert found == [None, None, "there"]
    for variable in ("REHOST_API_KEY", "TEAM_KEY"):
        with pytest.raises(Forbidden, match="server's keys"):
            require_allowed(env={"A": {"from_env": variable}})
