"""Figures that add up, and a day of them in a bounded file."""

import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.deployments.telemetry import views
from rehost.deployments.telemetry.figures import Figures, total
from rehost.deployments.telemetry.history import (
    DAY_S,
    KEPT_EVENTS,
    KEPT_UNKNOWN_NAMES,
    History,
)
from rehost.deployments.telemetry.reports import Report, ReportBatch, UnknownName

NOW, KEY = 1_800_000_002.0, ("model", "m")


def figures(seconds=(), **statuses):
    found = Figures()
    found.statuses.update({int(status[1:]): count for status, count in statuses.items()})
    found.add_latencies(seconds)
    return found


class Fed(History):
    number = 0

    def feed(self, at, made=None, revision=1, name="m", events=(), unknown=()):
        self.number += 1
        report = Report("model", name, revision, at, made and made.as_data(), list(events))
        self.add(ReportBatch("ingress", self.number, [report], list(unknown)), at)


@pytest.fixture
def history(tmp_path):
    return Fed(tmp_path / "history")


@given(st.lists(st.lists(st.floats(2e-4, 600), min_size=1), min_size=1), st.floats(0.01, 1))
def test_a_percentile_of_many_replicas_is_within_a_bucket_of_the_true_one(replicas, share):
    parts = [Figures.of_data(figures(each).as_data()) for each in replicas]
    every = sorted(each for seconds in replicas for each in seconds)
    true = next(each for rank, each in enumerate(every, 1) if rank >= share * len(every))
    assert true * 0.9999 <= total(parts).latency_s(share) <= true * 1.072


def test_every_window_has_the_same_counts_for_each_revision(history):
    draw, seconds = random.Random(1), []
    for ago in range(0, 600, 7):
        seconds += (own := [draw.lognormvariate(-4, 1) for _ in range(5)])
        history.feed(NOW - ago, figures(own, s200=5, s503=1), revision=2 if ago < 300 else 1)
        history.feed(NOW - ago, figures(s200=1000), name="other")
    for window_s in (900, 3600, 6 * 3600, DAY_S):
        found = views.graphs(history, KEY, window_s, NOW)
        assert found["summary"]["statuses"] == {"200": 430, "503": 86}
        assert sum(point["errors"] for point in found["points"]) == 86
        assert [(e["number"], e["summary"]["errors"]) for e in found["revisions"]] == [
            (1, 43),
            (2, 43),
        ]
        assert found["summary"]["medianMs"] == pytest.approx(
            1000 * statistics.median(seconds), 0.08
        )
        counts = views.overview(history, [KEY], window_s, NOW)["names"]
        assert {key: sum(each["requests"]) for key, each in counts.items()} == {KEY: 516}


def test_a_batch_that_is_sent_again_counts_once_also_for_a_new_control(history, tmp_path):
    batch = ReportBatch("a", 0, [Report(*KEY, 1, NOW, figures(s200=1).as_data())])
    history.add(batch, NOW)
    History(tmp_path / "history").add(batch, NOW)
    history.add(ReportBatch("b", 0, batch.reports), NOW)
    assert views.last_minute(history, KEY, NOW)[None]["requests"] == 2
    assert (tmp_path / "history").stat().st_mode & 0o077 == 0


def test_gauges_are_means_and_the_state_is_the_worst(history):
    for at, replicas, state in [(NOW, 1, "ready"), (NOW + 5, 3, "failed")]:
        reading = Figures()
        reading.sums.update({state: 1, "replicas": replicas, "queueDepth": 4})
        history.add_reading({(KEY, 1): reading}, at)
    waited = figures([0.5], s200=1)
    waited.sums["queue"] = 500_000
    history.feed(NOW, waited)
    (point,) = views.graphs(history, KEY, 3600, NOW + 6)["points"]
    assert (point["queueDepth"], point["stageMs"]) == (4, {"queue": 500})
    assert (point["replicas"], point["state"], point["gpuPercent"]) == (2, "failed", None)


def test_a_day_is_kept_and_no_more(history):
    began = NOW - 2 * DAY_S
    for at in range(int(began), int(NOW) + 1, 300):
        history.feed(at, figures(s200=1), events=[{"status": 500}] * (at == began))
        history.add_reading({}, at)
    assert views.graphs(history, KEY, DAY_S, NOW)["summary"]["requests"] == 288
    assert len(list(history.rows(KEY, 300, range(int(began) - 2, int(NOW), 300)))) <= 290
    assert history.events(KEY) == []


@pytest.mark.parametrize(
    ("errors_ago", "since_ago"),
    [([], None), ([2000], None), ([2, 102], 102), ([2, 402, 802, 5002], 802), ([2, 4002], 2)],
)
def test_errors_began_after_the_last_quiet_spell(history, errors_ago, since_ago):
    history.feed(NOW - 9000, figures(s200=1, s400=1))
    for ago in errors_ago:
        history.feed(NOW - ago, figures(s500=1))
    assert views.failing_since(history, KEY, NOW) == (since_ago and NOW - since_ago)


def test_a_flood_of_refusals_pushes_out_no_error(history):
    history.feed(NOW, events=[{"status": 500}, {"status": 200}])
    for _ in range(3):
        history.feed(NOW, events=[{"status": 400}] * 70)
    statuses = [each["status"] for each in history.events(KEY)]
    assert sorted(statuses) == [200, *[400] * KEPT_EVENTS, 500]


def test_a_scan_of_names_pushes_out_none_that_is_really_called(history):
    for _ in range(2):
        history.feed(NOW, unknown=[UnknownName("real", 3, NOW, "team", "10.0.0.1")])
    scan = [UnknownName(f"n{number}", 1, NOW + 1, None, None) for number in range(3000)]
    history.feed(NOW, unknown=scan)
    first, *rest = history.unknown_names()
    assert (first["name"], first["requests"], first["lastKey"]) == ("real", 6, "team")
    assert len(rest) == KEPT_UNKNOWN_NAMES - 1
