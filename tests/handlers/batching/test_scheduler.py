import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial

import pytest
from greenlet import getcurrent
from hypothesis import given
from hypothesis import strategies as st
from rehost.handlers.batching.scheduler import (
    BatchedCall,
    Scheduler,
    map_batched,
    never_pause_again,
    run_batched,
)

ITEMS = st.tuples(st.integers(-2, 20), st.sampled_from("ab"), st.integers(1, 6))


class Lanes(ThreadPoolExecutor):
    in_use = nullcontext

    def halves(self, tokens):
        return [range(0, len(tokens), 2), range(1, len(tokens), 2)] * (len(tokens) > 1)


def doubler(batches, **limits):
    def run(items):
        batches.append(items)
        if any(value < 0 for value, _, _ in items):
            raise ValueError(items)
        return [value * 2 for value, _, _ in items]

    batched = BatchedCall(run, **limits)
    return lambda item: batched(item, key=item[1], rows=item[2], tokens=abs(item[0]))


def always():
    return True


@given(
    st.lists(st.lists(ITEMS, min_size=1, max_size=40), max_size=8),
    st.sampled_from([None, Lanes(2)]),
)
def test_each_request_gets_what_it_would_get_alone_within_the_caps(requests, lanes):
    batches, outcomes = [], {}
    call = doubler(batches, max_rows=5, max_tokens=25, lanes=lanes)

    def serve(index, rows):
        try:
            outcomes[index] = map_batched(call, rows)
        except ValueError as error:
            outcomes[index] = error

    run_batched((partial(serve, *each), always) for each in enumerate(requests))
    for index, rows in enumerate(requests):
        if bad := [row for row in rows if row[0] < 0]:
            assert outcomes[index].args[0] in ([row] for row in bad)
            assert outcomes[index].__context__ is None
        else:
            assert outcomes[index] == [row[0] * 2 for row in rows]
    for batch in (batch for batch in batches if len(batch) > 1):
        assert len({key for _, key, _ in batch}) == 1
        assert sum(rows for _, _, rows in batch) <= 5
        assert sum(abs(value) for value, _, _ in batch) <= 25


def test_rows_of_several_requests_share_one_call():
    batches = []
    call = doubler(batches, max_rows=10)
    run_batched(
        [(partial(map_batched, call, [(n, "a", 1), (n, "a", 1)]), always) for n in range(3)]
    )
    assert [len(batch) for batch in batches] == [6]


def test_a_request_abandoned_while_it_waits_is_dropped():
    batches = []
    call = doubler(batches, max_rows=1)
    jobs = [(partial(call, (1, "a", 1)), always), (partial(call, (2, "a", 1)), lambda: not batches)]
    run_batched([*jobs, (partial(call, (3, "a", 1)), lambda: False)])
    assert batches == [[(1, "a", 1)]]


def test_a_request_that_arrives_takes_the_free_lane_while_the_other_is_busy():
    late_answered, answered = threading.Event(), []

    def run(items):
        assert items != ["slow"] or late_answered.wait(30)
        return items

    def ask(item):
        answered.append(batched(item))
        if item == "quick":
            scheduler.add([(partial(ask, "late"), always)])
        elif item == "late":
            late_answered.set()

    batched, scheduler = BatchedCall(run, 8, lanes=Lanes(2)), Scheduler()
    scheduler.add((partial(ask, item), always) for item in ("slow", "quick"))
    scheduler.run()
    assert answered == ["quick", "late", "slow"]


def test_only_two_groups_wait_for_the_lanes():
    started, ahead = [], []
    batched = BatchedCall(lambda items: items, 2, lanes=Lanes(2))

    def ask(number):
        started.append(number)
        started.remove(batched(number))
        ahead.append(len(started) + 1)

    run_batched((partial(ask, number), always) for number in range(40))
    assert len(ahead) == 40
    assert max(ahead) <= 8  # and two more groups are in them


def test_an_abandoned_request_counts_as_running_until_its_lane_is_done():
    events, quick_answered = [], threading.Event()

    def run(items):
        if items == ["slow"]:
            assert quick_answered.wait(30)
            events.append("lane done")
        return items

    def slow():
        try:
            batched("slow")
        finally:
            events.append("request ended")

    batched = BatchedCall(run, 8, lanes=Lanes(2))
    scheduler = Scheduler(on_room=lambda: events and quick_answered.set())
    scheduler.add([(slow, lambda: not events), (lambda: events.append(batched("quick")), always)])
    scheduler.run()
    assert events == ["quick", "lane done", "request ended"]


def test_a_wrong_number_of_results_is_never_split_by_guessing():
    batched, results = BatchedCall(lambda items: items[:1], 8), []
    run_batched([(lambda n=n: results.append(batched(n)), always) for n in range(3)])
    assert results == [0, 1, 2]
    with pytest.raises(Exception, match="0 results for 1 inputs"):
        BatchedCall(lambda items: [], 8)(1)


def test_a_job_inherits_nothing_from_the_last_on_its_greenlet():
    variable, batches, seen = ContextVar("variable", default=None), [], []
    call = doubler(batches, max_rows=10)

    def first():
        variable.set("left behind")
        never_pause_again()
        seen.append(id(getcurrent()))

    def later(value):
        seen.extend([id(getcurrent()), variable.get()])
        call((value, "a", 1))

    run_batched([(first, always), (partial(later, 1), always), (partial(later, 2), always)])
    assert seen[1:3] == [seen[0], None]
    assert [len(batch) for batch in batches] == [2]


def test_an_ended_job_is_not_kept_nor_a_greenlet_past_its_scheduler():
    variable, kept = ContextVar("variable"), []
    batched, scheduler = BatchedCall(lambda items: items, 8), Scheduler()

    def job(body):
        variable.set(batched(body))
        kept.extend([weakref.ref(body), weakref.ref(getcurrent())])

    scheduler.add([(partial(job, body := {1}), partial(bool, body))])
    del body
    scheduler.run()
    assert [each() is None for each in kept] == [True, False]
    del scheduler
    assert kept[1]() is None


def test_an_errors_traceback_leaves_no_spare_greenlet_to_the_collector():
    call, greenlets = doubler([], max_rows=8), []

    def row(value):
        greenlets.append(weakref.ref(getcurrent()))
        return call((value, "a", 1))

    with pytest.raises(ValueError) as caught:
        map_batched(row, [1, -1])
    assert caught.value.__traceback__
    assert greenlets[0]() is None
