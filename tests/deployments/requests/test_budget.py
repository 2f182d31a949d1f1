from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.deployments.requests.budget import BLOCK, Budget, Hold
from rehost.handlers.errors import Unavailable

MB = 1 << 20


@given(st.lists(st.tuples(st.integers(0, 5), st.none() | st.integers(0, MB // 2))))
def test_bodies_never_pass_the_limit_and_all_is_given_back(steps):
    budget = Budget(1)
    holds = [Hold(budget) for _ in range(6)]
    for number, size in steps:
        with suppress(Unavailable):
            holds[number].release() if size is None else holds[number].take_for_body(size)
        assert budget.used == sum(hold.size for hold in holds) <= MB


def test_large_bodies_leave_room_for_small_ones():
    budget = Budget(4)
    Hold(budget).take_for_body(3 * MB)
    with pytest.raises(Unavailable, match="max_buffer_mb"):
        Hold(budget).take_for_body(BLOCK + 1)
    Hold(budget).take_for_body(BLOCK)


def test_only_callers_who_stalled_lose_their_room_and_only_as_many_as_needed():
    now, dropped = [0], []
    budget = Budget(4, lambda: now[0])
    for name in ("oldest", "old", "moving"):
        hold = Hold(budget)
        hold.take_for_body(MB)
        budget.waiting[hold] = lambda name=name: dropped.append(name)
        now[0] += 0.1
    now[0] = 10
    hold.moved(BLOCK)
    Hold(budget).take_for_body(MB)
    with pytest.raises(Unavailable):
        Hold(budget).take_for_body(2 * MB)
    assert dropped == ["oldest"]
