"""The reconciler, its records and a real store, against a model of Serve."""

import json
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rehost.deployments.control.ledger import Ledger
from rehost.deployments.control.store import Store
from rehost.handlers import RequestError
from rehost.handlers.errors import Conflict, Unavailable
from support.simulated_serve import World, entry, source_of


@pytest.fixture
def world(tmp_path):
    made = World(tmp_path / "state")
    made.serve_deploy(a=entry("good-1"))
    made.settle()
    yield made
    made.ledger.close()


SOURCES = st.sampled_from(["good-1", "good-2", "good-3", "broken", "missing", "hung"])
NAMES = st.sampled_from("ab")
STEPS = [(10, 4), (100, 4)]
EVENTS = st.one_of(
    st.tuples(st.sampled_from(["step", "tick", "both", "both", "both", "settle"])),
    st.tuples(st.sampled_from(["both", "both", "start_control", "restart", "apply again"])),
    st.tuples(st.just("deploy"), NAMES, SOURCES, st.sampled_from([None, 10])),
    st.tuples(st.sampled_from(["promote", "rollback", "reload", "remove", "lose_replica"]), NAMES),
    st.tuples(st.just("file"), st.dictionaries(NAMES, SOURCES)),
    st.tuples(st.just("edit"), SOURCES),
    st.tuples(st.just("steps"), NAMES, SOURCES),
    st.tuples(st.just("blue/green"), SOURCES),
    st.tuples(st.sampled_from(["promote", "rollback"]), st.just("e")),
    st.tuples(st.just("count_failures"), NAMES),
    st.just(("count_failures", "e", "endpoint")),
    st.just(("run_for", 6)),
)


def happen(world, event, *details):
    if event == "deploy":
        name, source, canary = details
        world.deploy(canary=canary, **{name: entry(source)})
    elif event in ("promote", "rollback", "reload", "remove"):
        world.ask(event, *details)
    elif event == "steps":
        world.shift(details[0], entry(details[1]), STEPS)
    elif event == "blue/green":
        new = f"fleet-{len(world.outcomes('e', 'endpoint'))}"
        old = world.record("e", "endpoint").serving.entry["model"]
        world.shift("e", {"model": new}, STEPS, pruned=[old], **{new: entry(details[0])})
    elif event == "file":
        world.serve_deploy(**{name: entry(source) for name, source in details[0].items()})
    elif event == "apply again":
        world.apply(world.file)
    elif event == "edit":
        world.contents[details[0]] = world.contents.get(details[0], 1) + 1
    elif event == "both":
        world.step()
        world.tick()
    else:
        getattr(world, event)(*details)


@settings(max_examples=80)
@given(st.lists(EVENTS, min_size=10, max_size=40))
def test_whatever_happens_serve_ends_up_running_what_the_store_says(events):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        world = World(Path(folder))
        world.serve_deploy(a=entry("good-1"))
        world.deploy({"e": {"model": "fleet-0"}}, **{"fleet-0": entry("good-1")})
        world.settle()
        for event in events:
            was_answering = {name for name in "ab" if world.answering(name)}
            with suppress(RequestError):
                happen(world, *event)
            for (kind, name), record in world.ledger.records.items():
                outcomes = world.outcomes(name, kind)
                assert outcomes.count("loading") + outcomes.count("promoting") <= 1
                assert outcomes.count("canary") + outcomes.count("promoting") <= 1
                # Only what has loaded gets requests, and control never takes a serving model down.
                for proven in filter(None, (record.serving, record.canary)):
                    is_model = kind == "model"
                    model = proven if is_model else world.record(proven.entry["model"]).serving
                    assert source_of(model.entry).startswith("good")
                if event == ("step",) and record.serving and name in was_answering:
                    assert world.answering(name)
        world.settle()
        world.settle()

        for (kind, name), record in world.ledger.records.items():
            # Every schedule has ended, and so has every prune that waited for one.
            assert not any(each.steps for each in record.revisions)
            assert record.removal != "waiting"
            if kind == "endpoint":
                assert not (record.changing or record.canary)
                assert world.answering(world.table.endpoints[name].model)
                continue
            if record.serving:
                assert not record.changing
                assert world.answering(name) == source_of(record.serving.entry)
                assert world.apps[name].running[0].is_of(record.serving)
                assert not world.apps[name].has_failed  # So Serve replaces a lost replica.
            else:
                # The file's first revision may load for ever, over a removal that it overtook.
                assert record.changing or not world.answering(name)
            canary = record.canary and source_of(record.canary.entry)
            assert world.answering(f"{name}@canary") == canary
            assert world.table.canary_percents.get(name) == (canary and record.canary.percent)
            listed = world.file.get(("model", name))
            if record.follows_file and source_of(listed.entry).startswith("good"):
                tried = [each for each in record.revisions if each.file_digest == listed.digest]
                assert record.serving in tried or tried[-1].outcome == "cancelled"
        assert {name.partition("@")[0] for name in world.apps} <= {
            name for _, name in world.ledger.records
        }
        # It has come to rest, and the store holds all that it knows.
        before = world.runs, {k: v.model_copy(deep=True) for k, v in world.ledger.records.items()}
        world.start_control()
        world.settle()
        assert (world.runs, world.ledger.records) == before
        world.ledger.close()


@pytest.mark.parametrize("source", ["broken", "missing", "hung"])
@pytest.mark.parametrize("way", ["deploy", "serve_deploy"])
def test_after_a_failed_release_a_lost_replica_is_replaced(world, way, source):
    getattr(world, way)(a=entry(source))
    world.settle()
    assert world.outcomes("a") == ["released", "failed"]
    assert world.table.states["a"].update == "failed"
    assert (source if source != "hung" else "load_timeout_s") in world.table.states["a"].error
    world.lose_replica("a")
    world.settle()
    assert world.answering("a") == "good-1"
    world.restart()  # An entry that failed counts as applied.
    world.settle()
    assert (world.answering("a"), world.outcomes("a")) == ("good-1", ["released", "failed"])


def test_a_later_deploy_outlasts_a_restart_and_gives_way_to_a_changed_entry(world):
    world.deploy(a=entry("good-2"), b=entry("good-3"))
    world.settle()
    world.restart()
    for _ in range(10):
        world.step()
        world.tick()
        assert world.answering("a") in (None, "good-2")
    assert (world.answering("a"), world.answering("b")) == ("good-2", "good-3")
    assert world.table.states["a"].overrides_file
    world.serve_deploy(a=entry("good-3"))
    world.settle()
    assert (world.answering("a"), world.table.states["a"].overrides_file) == ("good-3", False)
    world.serve_deploy()
    world.settle()
    assert set(world.apps) == {"b"}


def test_a_restart_loads_what_the_files_source_now_holds(world):
    world.contents["good-1"] = 2
    world.restart()
    world.settle()
    assert [each.version for each in world.record("a").revisions] == ["1", "2"]
    world.ask("rollback", "a")
    world.settle()
    assert world.record("a").serving.version == "1"


def test_nothing_is_erased_or_started_while_serve_shuts_down(world):
    world.deploy(b=entry("good-2"))
    world.settle()
    stored = {path: path.read_bytes() for path in world.folder.rglob("*.json")}
    world.reconciler.step(replace(world.observe(), file={}, applications={}, is_stopping=True))
    assert (world.plans, {path: path.read_bytes() for path in stored}) == ([], stored)


def test_rollbacks_walk_back_and_never_return_to_what_was_rolled_back(world):
    for source in ("good-2", "broken", "good-3"):
        world.deploy(a=entry(source))
        world.settle()
    for expected in ("good-2", "good-1"):
        world.ask("rollback", "a")
        world.settle()
        assert world.answering("a") == expected
    with pytest.raises(Conflict, match="no earlier revision"):
        world.ask("rollback", "a")
    with pytest.raises(Conflict, match="never released"):
        world.ask("rollback", "a", to=3)
    world.ask("rollback", "a", to=4)
    world.settle()
    assert world.answering("a") == "good-3"


def test_a_run_of_failures_pushes_neither_the_serving_nor_the_previous_revision_out(world):
    world.deploy(a=entry("good-2"))
    world.settle()
    for _ in range(22):
        world.deploy(a=entry("missing"))
        for _ in range(2):
            world.step()
            world.tick()
    numbers = [each.number for each in world.record("a").revisions]
    assert numbers == [1, 2, *range(7, 25)]


def test_a_canary_has_no_share_until_it_has_loaded_and_none_once_it_is_taken_back(world):
    world.deploy(a=entry("good-2"), canary=10)
    while not world.answering("a@canary"):
        assert world.table.canary_percents == {}
        world.step()
        world.tick()
    world.step()
    assert world.table.canary_percents == {"a": 10}
    with pytest.raises(Conflict, match="is a canary"):
        world.deploy(a=entry("good-3"))
    world.ask("rollback", "a")
    world.step()
    # The ingresses learn of it before its replicas go.
    assert (world.table.canary_percents, world.answering("a@canary")) == ({}, "good-2")
    world.settle()
    assert (set(world.apps), world.outcomes("a")) == ({"a"}, ["released", "rolled back"])


def test_an_endpoint_changes_only_once_its_new_model_answers(world):
    world.deploy({"e": {"model": "a"}})
    world.settle()
    world.deploy({"e": {"model": "b"}}, b=entry("broken"))
    world.settle()
    assert world.table.endpoints["e"].model == "a"
    assert "broken cannot load" in world.record("e", "endpoint").revisions[-1].error
    world.deploy({"e": {"model": "b"}}, b=entry("good-2"), prune=True)
    for _ in range(10):
        world.step()
        assert world.answering(world.table.endpoints["e"].model)
        world.tick()
    assert (world.table.endpoints["e"].model, set(world.apps)) == ("b", {"b"})
    with pytest.raises(Conflict, match="The endpoint e leads to"):
        world.ask("remove", "b")


def test_a_prune_spares_the_model_of_an_endpoint_whose_change_failed(world):
    world.deploy({"e": {"model": "a"}})
    world.settle()
    world.deploy({"e": {"model": "b"}}, b=entry("broken"), prune=True)
    world.settle()
    assert (world.answering("a"), world.record("a").removal) == ("good-1", None)


def test_the_files_endpoint_waits_until_its_model_is_mended(world):
    world.serve_deploy({"e": {"model": "a"}}, a=entry("good-1"))
    world.settle()
    for source, expected in (("broken", "a"), ("good-2", "b")):
        world.serve_deploy({"e": {"model": "b"}}, a=entry("good-1"), b=entry(source))
        world.settle()
        assert world.table.endpoints["e"].model == expected


def test_an_endpoint_is_renamed_with_no_gap_in_its_route(world):
    world.deploy({"old": {"model": "a", "route_prefix": "/p"}})
    world.settle()
    world.deploy({"new": {"model": "b", "route_prefix": "/p"}}, b=entry("good-2"), prune=True)
    for _ in range(10):
        world.step()
        assert [each.route_prefix for each in world.table.endpoints.values()] == ["/p"]
        world.tick()
    assert set(world.table.endpoints) == {"new"}


def test_a_pruned_stage_stays_for_the_requests_that_are_still_in_its_pipeline(world):
    world.deploy({"e": {"pipeline": ["a", "b"], "timeout_s": 20}}, b=entry("good-2"))
    world.settle()
    changed = {"e": {"pipeline": ["a", "c"]}}
    world.deploy(changed, a=entry("good-1"), c=entry("good-3"), prune=True)
    for _ in range(15):
        world.step()
        world.tick()
    assert (world.table.endpoints["e"].pipeline, "b" in world.table.states) == (["a", "c"], True)
    world.settle()
    assert set(world.apps) == {"a", "c"}


def test_an_endpoint_does_not_wait_for_ever_for_a_model_of_the_file(world):
    world.serve_deploy(a=entry("good-1"), b=entry("hung"))
    world.deploy({"e": {"model": "b"}})
    world.settle()
    assert "The model b is loading" in world.record("e", "endpoint").revisions[0].error


def test_a_clash_of_one_endpoint_holds_up_no_other(world):
    world.deploy({"own": {"model": "a", "route_prefix": "/p"}})
    listed = {"e": {"model": "a"}, "x": {"model": "a", "route_prefix": "/p"}}
    world.settle()
    world.serve_deploy(listed, a=entry("good-1"))
    world.settle()
    assert set(world.table.endpoints) == {"own", "e"}
    assert "one route_prefix" in world.operations.history("x")["progress"]
    world.ask("remove", "own")
    world.settle()
    assert set(world.table.endpoints) == {"e", "x"}


def test_a_name_that_is_deployed_again_escapes_a_prune(world):
    world.deploy(b=entry("good-2"), prune=True)
    assert world.deploy(a=entry("good-1"))[0]["action"] == "unchanged"
    world.settle()
    assert world.answering("a") == "good-1"


def test_a_restart_ends_a_release_so_that_the_old_revision_loads_at_once(world):
    world.deploy(a=entry("hung"))
    world.restart()
    for _ in range(6):
        world.step()
        world.tick()
    assert (world.answering("a"), world.outcomes("a")) == ("good-1", ["released", "failed"])


def test_a_cancelled_release_never_answers(world):
    world.deploy(a=entry("good-2"))
    while not world.runs:
        world.tick()
        world.step()
    world.ask("rollback", "a")
    for _ in range(6):
        world.tick()
        assert world.answering("a") == "good-1"
        world.step()


def test_a_canary_that_replaces_another_never_has_the_larger_share(world):
    world.deploy(a=entry("good-2"), canary=50)
    world.settle()
    world.deploy(a=entry("good-3"), canary=1)
    assert world.table.canary_percents == {"a": 1}


def test_control_leaves_an_application_that_is_no_model_alone(world):
    del world.apps["a"]
    world.reconciler.step(replace(world.observe(), others=frozenset({"a"})))
    assert (world.plans, "Another application" in world.table.states["a"].error) == ([], True)


def test_a_removed_name_stays_away_although_the_file_lists_it(world):
    world.ask("remove", "a")
    world.settle()
    world.restart()
    world.settle()
    assert (world.apps, world.table.states) == ({}, {})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not JSON"),
        ('{"version": 2}', "has version 2"),
        ('{"version": 1, "name": "a", "kind": "model", "revisions": 3}', "revisions"),
    ],
)
@pytest.mark.parametrize("is_overridden", [False, True])
def test_an_unreadable_record_stops_changes_and_is_left_alone(world, content, cause, is_overridden):
    if is_overridden:
        world.deploy(a=entry("good-2"))
    world.deploy(b=entry("good-3"))
    world.settle()
    (path := world.folder / "models/a.json").write_text(content)
    world.restart()
    world.settle()
    with pytest.raises(Unavailable, match=cause):
        world.deploy(c=entry("good-2"))
    assert (path.read_text(), world.answering("b")) == (content, "good-3")
    if is_overridden:  # The file's version would be a wrong answer.
        assert not world.answering("a")
        assert cause in world.table.states["a"].error
    else:
        assert world.answering("a") == "good-1"


def test_a_second_cluster_serves_what_is_stored_and_takes_over_when_the_first_ends(world):
    world.deploy(b=entry("good-2"))
    world.settle()
    second = World(world.folder)
    second.serve_deploy(a=entry("broken"))
    second.settle()
    assert (second.answering("a"), second.answering("b")) == ("good-1", "good-2")
    with pytest.raises(Unavailable, match="locked"):
        second.deploy(c=entry("good-3"))
    world.ledger.close()
    second.settle()
    second.start_control()
    assert second.outcomes("a") == ["released", "failed"]
    second.ledger.close()


def test_a_store_of_version_1_opens(tmp_path):
    """Later releases must go on reading this file."""
    (tmp_path / "models").mkdir()
    text = Path(__file__).with_name("record_version_1.json").read_text()
    (tmp_path / "models/churn.json").write_text(text)
    ledger = Ledger(Store(str(tmp_path)))
    ledger.sync()
    record = ledger.records["model", "churn"]
    assert (ledger.error, record.serving.number, record.canary.percent) == (None, 1, 10)
    assert record.canary.entry["args"]["env"] == {"TOKEN": "abc"}
    record.workers = 2
    ledger.save()
    ledger.close()
    assert json.loads((tmp_path / "models/churn.json").read_text()) == json.loads(text) | {
        "workers": 2
    }
