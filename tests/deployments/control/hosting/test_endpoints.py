"""Creates, updates and deletes, on a simulated Serve."""

import random

import pytest
from botocore.exceptions import ClientError
from rehost.configs.endpoint import Endpoint, models_of
from rehost.deployments.control.hosting import releases, schedules
from rehost.deployments.control.store import StoreError
from support.hosting import IMAGE, refused
from support.sagemaker import variant
from support.simulated_serve import entry


def sources(aws, name):
    """Of the models that the name leads to."""
    routes = aws.world.table.endpoints
    return [
        aws.world.answering(each)
        for each in (models_of(name, routes) if name in routes else [name])
    ]


def args_of(aws, name):
    return aws.world.record(name).serving.entry["args"]


def pair(aws, name, first, second, **more):
    a, b = (aws.model(f"{name}-{n}", each) for n, each in enumerate((first, second)))
    return aws.config(name, variant(a, "A", weight=3), variant(b, "B"), **more)


def weights(aws, name):
    found = aws.describe(name)
    variants = found["ProductionVariants"] + found.get("ShadowProductionVariants", [])
    return {each["VariantName"]: each["CurrentWeight"] for each in variants}


def in_steps(kind, wait_s=20, **more):
    routing = {"Type": kind, "WaitIntervalInSeconds": wait_s, **more}
    return {"BlueGreenUpdatePolicy": {"TrafficRoutingConfiguration": routing}}


def percent(value):
    return {"Type": "CAPACITY_PERCENT", "Value": value}


def serving(aws, config):
    aws.create("e", config)
    aws.world.settle()
    assert aws.state("e") == ("InService", config)


def test_an_endpoint_from_its_creation_to_its_deletion(aws):
    aws.create("e", aws.config("one", variant(aws.model("one", env={"TOKEN": "hush"}), count=2)))
    assert aws.state("e") == ("Creating", "one")
    aws.world.settle()
    assert (aws.state("e"), sources(aws, "e")) == (("InService", "one"), ["one"])
    assert args_of(aws, "e")["replicas"] == 2
    assert args_of(aws, "e")["env"] == {"TOKEN": {"hidden": "hush"}}
    assert (
        not {"FailureReason", "LastDeploymentConfig", "DataCaptureConfig"}
        & aws.describe("e").keys()
    )
    aws.update("e", aws.config("two"))
    assert aws.state("e") == ("Updating", "one")
    assert aws.describe("e")["PendingDeploymentSummary"]["EndpointConfigName"] == "two"
    for second in (
        lambda: aws.update("e", "one"),
        lambda: aws.client.delete_endpoint(EndpointName="e"),
    ):
        with refused('Cannot update in-progress endpoint "arn:aws:sagemaker:'):
            second()
    aws.world.settle()
    assert (aws.state("e"), sources(aws, "e")) == (("InService", "two"), ["two"])
    assert "env" not in args_of(aws, "e")
    assert [each.via for each in aws.world.record("e").revisions] == [
        "CreateEndpoint",
        "UpdateEndpoint",
    ]
    with refused("currently in use"):
        aws.update("e", "two")
    aws.world.ask("rollback", "e")
    assert aws.state("e") == ("Updating", "two")
    aws.world.settle()
    assert (aws.state("e"), sources(aws, "e")) == (("InService", "one"), ["one"])
    aws.client.delete_endpoint(EndpointName="e")
    assert aws.describe("e")["EndpointStatus"] == "Deleting"
    with refused("still being deleted", "ServiceUnavailable"):
        aws.create("e", "one")
    aws.world.settle()
    assert not (
        aws.world.apps or aws.world.ledger.records or aws.client.list_endpoints()["Endpoints"]
    )


def test_an_update_loads_what_the_same_address_holds_now(aws):
    serving(aws, aws.config("one"))
    aws.world.contents["one"] = 2
    aws.update("e", aws.config("again", variant("one")))
    aws.world.settle()
    assert (aws.state("e"), aws.world.record("e").serving.version) == (("InService", "again"), "2")


@pytest.mark.parametrize("is_pair", [False, True])
def test_a_failed_create_stays_until_it_is_deleted(aws, is_pair):
    aws.create(
        "e",
        pair(aws, "c", "good", "broken")
        if is_pair
        else aws.config("c", variant(aws.model("broken"))),
    )
    aws.world.settle()
    assert aws.state("e") == ("Failed", "c") and not aws.world.apps
    assert "broken cannot load" in aws.describe("e")["FailureReason"]
    with refused("Cannot update failed endpoint"):
        aws.update("e", aws.config("other"))
    aws.client.delete_endpoint(EndpointName="e")
    aws.world.settle()
    assert not aws.world.ledger.records
    serving(aws, "other")


@pytest.mark.parametrize("shapes", ["one to one", "one to two", "two to one", "two to two"])
@pytest.mark.parametrize("policy", [None, in_steps("CANARY", CanarySize=percent(10))])
def test_a_failed_update_leaves_the_old_fleet_which_needs_no_config(aws, shapes, policy):
    first, _, second = shapes.split()
    serving(aws, aws.config("old") if first == "one" else pair(aws, "old", "a", "b"))
    before, running = sources(aws, "e"), set(aws.world.apps)
    new = aws.config("broken") if second == "one" else pair(aws, "new", "c", "broken")
    aws.update("e", new, **({"DeploymentConfig": policy} if policy else {}))
    for _ in range(20):
        aws.world.run_for(1)
        assert sources(aws, "e") == before
    assert aws.state("e") == ("InService", "old") and set(aws.world.apps) == running
    assert "broken cannot load" in aws.describe("e")["FailureReason"]
    aws.client.delete_endpoint_config(EndpointConfigName="old")
    for each in aws.client.list_models()["Models"]:
        aws.client.delete_model(ModelName=each["ModelName"])
    aws.world.restart()
    aws.world.settle()
    assert (aws.state("e"), sources(aws, "e")) == (("InService", "old"), before)
    aws.update("e", aws.config("good"))
    assert "FailureReason" not in aws.describe("e")
    aws.world.settle()
    assert (aws.state("e"), sources(aws, "e"), len(aws.world.apps)) == (
        ("InService", "good"),
        ["good"],
        1,
    )


def test_the_stages_of_a_pipeline_change_together(aws):
    serving(aws, aws.config("old", variant(aws.model("old", "a1", "b1"))))
    aws.update("e", aws.config("new", variant(aws.model("new", "a2", "b2"))))
    seen = set()
    for _ in range(90):
        aws.world.run_for(1)
        seen.add(tuple(sources(aws, "e")))
    assert seen == {("a1", "b1"), ("a2", "b2")} and set(aws.world.apps) == {"e.v2.1", "e.v2.2"}


def test_a_new_route_waits_for_its_model(aws):
    serving(aws, aws.config("old"))
    capture = {
        "InitialSamplingPercentage": 20,
        "DestinationS3Uri": "s3://models/captures",
        "CaptureOptions": [{"CaptureMode": "Input"}],
    }
    aws.update(
        "e", aws.config("bad", variant(aws.model("broken"), "blue"), DataCaptureConfig=capture)
    )
    aws.world.settle()
    assert weights(aws, "e") == {"AllTraffic": 1} and not aws.world.table.endpoints["e"].capture
    aws.update(
        "e",
        aws.config("new", variant(aws.model("new"), "blue", weight=2), DataCaptureConfig=capture),
    )
    aws.world.settle()
    assert (aws.state("e"), weights(aws, "e")) == (("InService", "new"), {"blue": 2})
    assert aws.describe("e")["DataCaptureConfig"]["CurrentSamplingPercentage"] == 20
    aws.update("e", "old")
    aws.world.settle()
    assert weights(aws, "e") == {"AllTraffic": 1} and "DataCaptureConfig" not in aws.describe("e")


@pytest.mark.parametrize(
    ("deployment", "steps"),
    [
        (None, []),
        (in_steps("ALL_AT_ONCE", 0), []),
        (in_steps("ALL_AT_ONCE"), [(100, 20)]),
        (in_steps("CANARY", CanarySize={"Type": "INSTANCE_COUNT", "Value": 1}), [(25, 20), (100, 20)]),
        (in_steps("LINEAR", LinearStepSize=percent(40)), [(40, 20), (80, 20), (100, 20)]),
        ({"RollingUpdatePolicy": {"MaximumBatchSize": percent(50), "WaitIntervalInSeconds": 5}}, [(50, 5), (100, 5)]),
        ({"BlueGreenUpdatePolicy": in_steps("ALL_AT_ONCE")["BlueGreenUpdatePolicy"] | {"TerminationWaitInSeconds": 7}}, [(100, 27)]),
    ],
)  # fmt: skip
def test_a_deployment_config_becomes_steps(deployment, steps):
    found = schedules.steps(deployment, {"ProductionVariants": [{"InitialInstanceCount": 4}]})
    assert [(each.percent, each.wait_s) for each in found] == steps


@pytest.mark.parametrize("kind", ["model", "endpoint"])
def test_traffic_moves_in_steps_and_a_failing_fleet_is_taken_back(aws, kind):
    def config(name):
        return aws.config(name) if kind == "model" else pair(aws, name, f"{name}1", f"{name}2")

    serving(aws, config("old"))
    policy = in_steps("LINEAR", LinearStepSize=percent(50))
    aws.update("e", config("new"), DeploymentConfig=policy)
    shares = []
    while aws.state("e")[0] == "Updating":
        aws.world.run_for(1)
        canary = aws.world.record("e", kind).canary
        shares += [canary.percent] if canary and canary.outcome == "canary" else []
    assert 20 <= shares.count(50) <= 22 and 20 <= shares.count(100) <= 22
    assert aws.state("e")[1] == "new" and aws.describe("e")["LastDeploymentConfig"] == policy
    aws.world.settle()
    after = sources(aws, "e")
    aws.update("e", config("bad"), RetainDeploymentConfig=True)
    aws.world.run_for(10)
    assert aws.world.count_failures("e", kind)
    aws.world.settle()
    assert (aws.state("e"), sources(aws, "e")) == (("InService", "new"), after)
    assert "more often" in aws.describe("e")["FailureReason"] and len(aws.world.apps) == len(after)


def test_an_update_ends_at_its_time_limit(aws, monkeypatch):
    serving(aws, aws.config("old"))
    monkeypatch.setattr(schedules, "limit_s", lambda deployment: -1)
    aws.update("e", aws.config("new"), DeploymentConfig=in_steps("ALL_AT_ONCE"))
    aws.world.settle()
    assert (aws.state("e"), sources(aws, "e")) == (("InService", "old"), ["old"])
    assert "MaximumExecutionTimeoutInSeconds" in aws.describe("e")["FailureReason"]


def test_weights_and_capacities(aws):
    shadow = [variant(aws.model("shadow"), "S", weight=2)]
    serving(aws, pair(aws, "c", "a", "b", ShadowProductionVariants=shadow))
    assert weights(aws, "e") == {"A": 3, "B": 1, "S": 2}

    def change(*wanted):
        aws.client.update_endpoint_weights_and_capacities(
            EndpointName="e", DesiredWeightsAndCapacities=wanted
        )

    with refused('Could not find variant "C"'):
        change({"VariantName": "C", "DesiredWeight": 1})
    with refused("weight above 0"):
        change(*({"VariantName": name, "DesiredWeight": 0} for name in "AB"))
    aws.world.contents["b"] = 2
    change(
        {"VariantName": "A", "DesiredWeight": 0},
        {"VariantName": "B", "DesiredWeight": 8, "DesiredInstanceCount": 3},
    )
    assert aws.state("e") == ("Updating", "c")
    aws.world.settle()
    assert (aws.state("e"), weights(aws, "e")) == (("InService", "c"), {"A": 0, "B": 8, "S": 2})
    assert aws.world.table.endpoints["e"].shadow.percent == 25
    assert (args_of(aws, "e.B")["replicas"], aws.world.record("e.B").serving.version) == (3, "1")
    assert aws.world.outcomes("e.A") == ["released"]
    aws.update("e", pair(aws, "d", "a", "b"), RetainAllVariantProperties=True)
    aws.world.settle()
    assert weights(aws, "e") == {"A": 0, "B": 8}


def test_a_model_of_the_serve_config_is_described_and_updated(aws):
    scaled = {"min": 1, "max": 4, "target": 3}
    own = entry("good", contract="sagemaker", workers=3, replicas=scaled) | {"route_prefix": "/own"}
    aws.world.serve_deploy(my_model=own)
    aws.world.settle()
    status, name = aws.state("my_model")
    (lone,) = aws.client.describe_endpoint_config(EndpointConfigName=name)["ProductionVariants"]
    container = aws.client.describe_model(ModelName=lone["ModelName"])["PrimaryContainer"]
    assert (status, container["ModelDataUrl"]) == ("InService", "s3://models/good")
    aws.update("my_model", aws.config("copy", lone))
    aws.world.settle()
    assert aws.world.record("my_model").serving.entry == own and aws.state("my_model")[1] == "copy"
    aws.update("my_model", aws.config("new"))
    aws.world.restart()  # It ends the update, and the file's entry does not come back.
    aws.world.settle()
    assert aws.state("my_model") == ("InService", "copy")
    aws.update("my_model", "new")
    aws.world.settle()
    found = aws.world.record("my_model").serving.entry
    assert (found["route_prefix"], sources(aws, "my_model")) == ("/own", ["new"])
    assert [found["args"].get(key) for key in ("contract", "workers", "replicas")] == [
        None,
        3,
        scaled,
    ]
    with refused("has a route of its own"):
        aws.update("my_model", pair(aws, "two", "a", "b"))


def test_an_endpoint_of_the_serve_config_keeps_the_models_that_it_shares(aws):
    route = {"variants": {"A": {"model": "a"}, "B": {"model": "p"}}, "route_prefix": "/old"}
    aws.world.serve_deploy({"e": route, "p": {"pipeline": ["a", "b"]}}, a=entry("a"), b=entry("b"))
    aws.world.settle()
    listed = aws.client.list_endpoints(SortBy="Name", SortOrder="Ascending")["Endpoints"]
    assert [each["EndpointName"] for each in listed] == ["a", "b", "e", "p"]
    with refused("The endpoint e leads to p"):
        aws.client.delete_endpoint(EndpointName="p")
    variants = aws.client.describe_endpoint_config(EndpointConfigName=aws.state("e")[1])[
        "ProductionVariants"
    ]
    aws.update("e", aws.config("copy", *variants))
    aws.world.settle()
    assert (sources(aws, "e"), aws.world.table.endpoints["e"].route_prefix) == (
        ["a", "a", "b"],
        "/old",
    )
    aws.client.delete_endpoint(EndpointName="e")
    aws.world.settle()
    aws.world.restart()
    aws.world.settle()
    assert (set(aws.world.apps), set(aws.world.table.endpoints)) == ({"a", "b"}, {"p"})


def test_a_shadow_that_cannot_load_fails_the_whole_update(aws):
    serving(aws, aws.config("old"))
    shadow = [variant(aws.model("broken"), "S")]
    aws.update("e", aws.config("new", variant(aws.model("new")), ShadowProductionVariants=shadow))
    aws.world.settle()
    assert (aws.state("e"), sources(aws, "e")) == (("InService", "old"), ["old"])
    assert set(aws.world.apps) == {"e"} and "broken" in aws.describe("e")["FailureReason"]


def test_a_container_and_a_variant_of_one_name_stay_apart(aws):
    stages = [
        {"ModelDataUrl": "s3://models/a", "ContainerHostname": "2"},
        {"ModelDataUrl": "s3://models/b"},
    ]
    aws.client.create_model(ModelName="chain", Containers=stages)
    shadow = [variant(aws.model("shadow"), "2")]
    serving(aws, aws.config("c", variant("chain"), ShadowProductionVariants=shadow))
    assert sources(aws, "e") == ["a", "b"]
    assert aws.world.answering(aws.world.table.endpoints["e"].shadow.model) == "shadow"


@pytest.mark.parametrize("then", ["update", "delete", "remove"])
def test_an_old_pipeline_goes_whatever_follows_its_update_at_once(aws, then):
    serving(aws, aws.config("old", variant(aws.model("old", "a1", "b1"))))
    aws.update("e", aws.config("new", variant(aws.model("new", "a2", "b2"))))
    aws.world.run_for(8)
    assert aws.state("e") == ("InService", "new") and "e.1" in aws.world.apps
    {
        "update": lambda: aws.update("e", aws.config("last")),
        "delete": lambda: aws.client.delete_endpoint(EndpointName="e"),
        "remove": lambda: aws.world.ask("remove", "e"),
    }[then]()
    aws.world.settle()
    assert list(map(aws.world.answering, aws.world.apps)) == (["last"] if then == "update" else [])


def test_a_delete_takes_a_model_of_its_name_that_the_route_has_left(aws):
    aws.world.serve_deploy(e=entry("first"))
    aws.world.settle()
    aws.update("e", pair(aws, "two", "a", "b"))
    aws.world.settle()
    aws.world.serve_deploy(e=entry("second"))
    aws.world.settle()
    aws.client.delete_endpoint(EndpointName="e")
    aws.world.settle()
    assert not (aws.world.apps or aws.client.list_endpoints()["Endpoints"])


def test_a_new_model_inherits_nothing_that_can_change_an_answer(aws):
    given = {"precision": "float16", "libraries": "server", "batch": {"merge": True, "max_size": 4}}
    variables = {"runtime_env": {"env_vars": {"SAGEMAKER_PROGRAM": "old.py"}}}
    aws.world.serve_deploy(e=entry("old", workers=2, **given) | variables)
    aws.world.settle()
    later = {"AsyncInferenceConfig": {"OutputConfig": {"S3OutputPath": "s3://models/out"}}}
    aws.update("e", aws.config("later", variant(aws.model("new"), count=3), **later))
    aws.world.settle()
    aws.update("e", aws.config("last"))
    aws.world.settle()
    (name,) = aws.world.apps
    kept = {"workers": 2, "load_timeout_s": 60, "batch": {"max_size": 4}}
    own = {"source": "s3://models/last", "image": IMAGE}
    assert aws.world.record(name).serving.entry == {"args": own | kept}


@pytest.mark.parametrize(("label", "name"), [("AllTraffic", "e"), ("Other", "e.v2")])
def test_an_update_keeps_log_requests_in_place_and_under_a_new_route(aws, label, name):
    aws.world.serve_deploy(e=entry("old", log_requests=True))
    aws.world.settle()
    for config in ("second", "third"):
        aws.update("e", aws.config(config, variant(aws.model(config), label)))
        aws.world.settle()
        assert (sources(aws, "e"), args_of(aws, name)["log_requests"]) == ([config], True)


def test_an_update_that_gives_a_bare_model_a_route_sees_that_route(aws, monkeypatch):
    aws.world.serve_deploy(e=entry("old"))
    aws.world.settle()
    seen, deploy = [], releases.deploy

    def watched(account, *arguments):
        seen.append(account.routes)
        return deploy(account, *arguments)

    monkeypatch.setattr(releases, "deploy", watched)
    aws.update("e", pair(aws, "two", "a", "b"))
    assert seen == [{"e": Endpoint(model="e")}]


def test_a_stand_in_is_its_revision_under_any_name(aws):
    own = entry("old", precision="float16") | {"runtime_env": {"env_vars": {"A": "b"}}}
    aws.world.serve_deploy(e=own)
    aws.world.settle()
    aws.world.contents["old"] = 2
    aws.update("e", aws.config("two", variant("e-revision-1", "A"), variant(aws.model("new"), "B")))
    aws.world.settle()
    revision = aws.world.record("e.v2.A").serving
    assert (revision.entry, revision.version, aws.state("e")[1]) == (own, "1", "two")
    aws.world.deploy(**{"e.v2.B": entry("other")})
    aws.world.settle()
    assert aws.state("e") == ("InService", "e-route-2")


def test_a_count_of_zero_is_not_taken_for_the_operators_autoscaling(aws):
    serving(aws, aws.config("one"))
    for count, replicas in [(0, {"min": 0, "max": 1}), (2, 2), (0, {"min": 0, "max": 1})]:
        wanted = [{"VariantName": "AllTraffic", "DesiredInstanceCount": count}]
        aws.client.update_endpoint_weights_and_capacities(
            EndpointName="e", DesiredWeightsAndCapacities=wanted
        )
        aws.world.settle()
        assert args_of(aws, "e")["replicas"] == replicas
    aws.update("e", aws.config("four", variant("one", count=4)))
    aws.world.settle()
    assert args_of(aws, "e")["replicas"] == 4


def test_the_commands_change_what_is_described(aws):
    serving(aws, aws.config("one"))
    aws.world.deploy(e=entry("two"))
    aws.world.settle()
    assert aws.state("e") == ("InService", "e-revision-2")
    aws.world.deploy(e=entry("broken"))
    aws.world.settle()
    assert "broken cannot load" in aws.describe("e")["FailureReason"]
    aws.world.ask("remove", "e")
    aws.world.settle()
    with refused("Could not find endpoint"):
        aws.describe("e")
    assert ("endpoint", "e") not in aws.world.ledger.resources


@pytest.mark.parametrize("seed", range(8))
def test_whatever_is_killed_an_endpoint_serves_its_config_whole_and_leaves_nothing(
    aws, seed, monkeypatch
):
    chance, world = random.Random(seed), aws.world
    configs = {
        aws.config("one"): ["one"],
        aws.config("named", variant(aws.model("named"), "blue")): ["named"],
        pair(aws, "two", "a", "b"): ["a", "b"],
        aws.config("chain", variant(aws.model("chain", "x", "y"), "blue")): ["x", "y"],
        aws.config("broken"): None,
        pair(aws, "half", "c", "missing"): None,
    }
    serving(aws, "one")
    store = type(world.ledger.store)

    def failing(self, *given, write=store.write):
        if chance.random() < 0.1:
            raise StoreError("The disk has failed.")
        write(self, *given)

    with monkeypatch.context() as patch:
        patch.setattr(store, "write", failing)
        for _ in range(12):
            more = chance.choice(
                [{}, {"DeploymentConfig": in_steps("CANARY", 2, CanarySize=percent(10))}]
            )
            try:
                aws.update("e", chance.choice(list(configs)), **more)
            except ClientError as error:
                assert error.response["Error"]["Code"] in (
                    "ValidationException",
                    "ServiceUnavailable",
                )
            for _ in range(chance.randrange(14)):
                world.run_for(1)
                if chance.random() < 0.08:
                    chance.choice([world.start_control, world.restart])()
    world.settle()
    world.settle()
    status, config = aws.state("e")
    assert (status, sources(aws, "e")) == ("InService", configs[config])
    assert len(world.apps) == len(configs[config])
    aws.client.delete_endpoint(EndpointName="e")
    world.settle()
    assert not (world.apps or world.ledger.records)
