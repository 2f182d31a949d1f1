"""Steps, endpoints' canaries and automatic rollback, against a model of Serve."""

import pickle

import pytest
from rehost.deployments.control import changes
from rehost.deployments.control.comparison import Answers, Tally
from rehost.deployments.control.split import Split
from rehost.handlers import RequestError
from rehost.handlers.errors import Conflict
from support.simulated_serve import AUTHOR, World, entry

STEPS = [(10, 20), (50, 20), (100, 20)]
BOTH = pytest.mark.parametrize(("name", "kind"), [("a", "model"), ("e", "endpoint")])


@pytest.fixture
def world(tmp_path):
    made = World(tmp_path / "state")
    made.serve_deploy(a=entry("good-1"))
    endpoints = {"e": {"model": "blue"}, "blue": {"pipeline": ["b1", "b2"], "timeout_s": 30}}
    made.deploy(endpoints, b1=entry("good-1"), b2=entry("good-1"))
    made.settle()
    yield made
    made.ledger.close()


def shift(world, name, steps=STEPS, source="good-2"):
    if name == "a":
        world.shift("a", entry(source), steps)
        return
    inner = {"green": {"pipeline": ["g1", "g2"], "timeout_s": 30}}
    models = {"g1": entry("good-2"), "g2": entry(source)}
    world.shift("e", {"model": "green"}, steps, inner, ["blue", "b1", "b2"], **models)


def share(world, name):
    if name == "a":
        return world.table.canary_percents.get("a", 0)
    return getattr(world.table.endpoints["e"], "percent", 0)


def start(world, name, steps=STEPS):
    shift(world, name, steps)
    while not share(world, name):
        world.run_for(1)


def shares(world, name, seconds):
    return [world.run_for(1) or share(world, name) for _ in range(seconds)]


@BOTH
@pytest.mark.parametrize("kills", [False, True])
def test_each_step_is_held_for_its_time_and_the_last_promotes(world, name, kind, kills):
    start(world, name)
    found = []
    for _ in range(8):
        if kills:
            world.start_control()
        found += shares(world, name, 10)
    assert found[:59] in [[10] * n + [50] * 20 + [100] * (39 - n) for n in (19, 20)]
    assert (found[-1], world.outcomes(name, kind)) == (0, ["released", "released"])


def test_control_is_told_when_a_step_ends_and_need_not_look_before(world):
    start(world, "a")
    world.run_for(4)
    reconciler = world.reconciler
    assert (reconciler.due_in_s, reconciler.is_busy, reconciler.is_waiting) == (15, False, False)


@BOTH
def test_the_time_for_which_a_server_was_down_does_not_count(world, name, kind):
    start(world, name)
    world.run_for(5)
    world.now += 1000
    world.restart()
    assert set(shares(world, name, 20)) == {10}
    world.run_for(60)
    assert world.outcomes(name, kind) == ["released", "released"]


def test_a_step_goes_on_where_it_was_once_a_lost_replica_is_back(world):
    start(world, "a")
    world.run_for(9)
    for _ in range(30):
        world.lose_replica("a@canary")
        world.run_for(1)
    assert shares(world, "a", 11) == [10] * 10 + [50]


def test_a_restart_during_a_scheduled_promotion_promotes_again(world):
    start(world, "a")
    while not world.record("a").changing:
        world.run_for(1)
    world.restart()
    world.run_for(15)
    assert (world.outcomes("a"), world.answering("a")) == (["released", "released"], "good-2")


@BOTH
@pytest.mark.parametrize(
    ("operation", "more", "outcome"),
    [
        ("promote", {}, "released"),
        ("promote", {"percent": 5}, "canary"),
        ("rollback", {}, "rolled back"),
    ],
)
def test_a_command_ends_the_schedule(world, name, kind, operation, more, outcome):
    start(world, name)
    world.ask(operation, name, **more)
    world.settle()
    assert (world.outcomes(name, kind)[-1], share(world, name)) == (outcome, more.get("percent", 0))


def test_a_scheduled_canary_whose_promotion_fails_is_taken_back(world):
    def refuse(*_):
        raise RequestError("There is no room.")

    start(world, "a")
    world.run = refuse
    world.run_for(80)
    last = world.record("a").revisions[-1]
    assert (last.outcome, last.error, "a@canary" in world.apps) == (
        "failed",
        "There is no room.",
        False,
    )


@pytest.mark.parametrize(
    ("name", "kind", "application"), [("a", "model", "a@canary"), ("e", "endpoint", "g2")]
)
@pytest.mark.parametrize(
    ("fault", "cause"), [("broken", "cannot load"), ("hung", "load_timeout_s")]
)
def test_a_scheduled_canary_that_cannot_start_again_is_taken_back(
    world, name, kind, application, fault, cause
):
    start(world, name)
    app = world.apps[application]
    app.running, app.target = None, (app.target[0], fault, 0)
    world.run_for(130)
    last = world.record(name, kind).revisions[-1]
    assert (last.outcome, cause in last.error) == ("rolled back", True)


def test_a_blue_green_update_never_routes_to_a_model_that_does_not_answer(world):
    shift(world, "e")
    promoted_at = None
    while "b2" in world.table.states:
        world.run_for(1)
        endpoint = pickle.loads(pickle.dumps(world.table)).endpoints["e"]
        for member in endpoint.answering:
            assert all(map(world.answering, world.table.endpoints[member].pipeline))
        promoted_at = promoted_at or (not isinstance(endpoint, Split) and world.now)
    assert world.now - promoted_at >= 30  # for the requests that were still in the old pipeline
    world.settle()
    assert (set(world.apps), set(world.table.endpoints)) == ({"a", "g1", "g2"}, {"e", "green"})


@pytest.mark.parametrize("source", ["good-2", "broken", "hung"])
def test_the_old_models_stay_if_the_update_is_taken_back(world, source):
    shift(world, "e", source=source)
    world.run_for(10)
    world.count_failures("e", "endpoint")
    world.settle()
    assert world.outcomes("e", "endpoint")[-1] == ("rolled back" if "good" in source else "failed")
    assert world.table.endpoints["e"].answering == ["blue"]
    assert not any(each.removal for each in world.ledger.records.values())
    assert all(map(world.answering, ["b1", "b2"]))


def test_a_canarys_stages_can_be_neither_removed_nor_pruned_under_its_requests(world):
    world.shift("e", {"pipeline": ["b1", "g"], "timeout_s": 30}, STEPS, g=entry("good-2"))
    for _ in range(10):
        with pytest.raises(Conflict, match="The endpoint e leads to"):
            world.ask("remove", "g")
        world.run_for(1)
    world.ask("rollback", "e")
    world.ledger.change(lambda records: changes.prune(records["model", "g"], []))
    world.run_for(29)
    assert world.answering("g")
    world.run_for(5)
    assert not world.answering("g")


def test_two_canaries_cannot_form_a_cycle(world):
    def deploy(name, member):
        route = {"model": member}
        world.ledger.change(lambda r: changes.deploy(r, ("endpoint", name), route, AUTHOR, 10))
        world.run_for(2)

    world.deploy({"f": {"model": "a"}})
    world.run_for(2)
    deploy("e", "f")
    deploy("f", "e")
    assert world.outcomes("e", "endpoint")[-1] == "canary"
    assert "cycle" in world.record("f", "endpoint").revisions[-1].error


@BOTH
def test_the_counts_of_all_ingresses_take_a_canary_back(world, name, kind, caplog):
    start(world, name)
    tag = world.table.trials["a"] if name == "a" else world.table.endpoints["e"].trial
    tally = Tally(tag, 10, Answers(good=60), Answers(failed=6))
    assert [world.reconciler.count([tally]) for _ in range(2)] == [False, True]
    world.step()
    last = world.operations.history(name)["revisions"][-1]
    assert (last["outcome"], share(world, name), world.table.trials) == ("rolled back", 0, {})
    assert "100% of about 12 recent requests, against 0% of about 120" in last["error"]
    assert last["error"] in caplog.text


def test_late_counts_of_an_earlier_canary_are_dropped(world):
    start(world, "a")
    late = Tally(world.table.trials["a"], 50, Answers(good=99), Answers(failed=99))
    world.ask("rollback", "a")
    start(world, "a")
    assert not world.reconciler.count([late])


def test_with_every_request_a_canary_is_compared_with_the_time_while_it_loaded(world):
    shift(world, "e", [(100, 60)])
    tag = world.table.endpoints["e"].trial
    world.reconciler.count([Tally(tag, 0, old=Answers(good=30))])
    world.run_for(10)
    assert world.reconciler.count([Tally(tag, 100, new=Answers(failed=20))])


def test_a_canary_that_is_not_to_roll_back_is_not_counted(world):
    given = {"models": {"a": entry("good-2")}, "canary": 50, "autoRollback": False}
    world.operations.deploy(AUTHOR, given)
    world.settle()
    assert (world.table.trials, world.count_failures("a")) == ({}, False)
