"""One request in flight, whatever happens to it and in whatever order."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.deployments.requests.budget import Budget, Hold
from rehost.deployments.requests.pending import PendingRequest, is_last, timed_out
from rehost.deployments.requests.streams import read_whole
from rehost.handlers import Request
from rehost.handlers.errors import TimedOut, TooLarge, Unavailable
from rehost.handlers.worker.protocol import Begun, Chunk, Responded, StreamEnded


def head(body=b"", streams=False):
    return Responded(0, 200, "text/plain", [], body, streams, {})


def replying(*parts):
    return lambda pending: [pending.put(part) for part in parts]


STEPS = {
    "begin": replying(Begun(0)),
    "answer": replying(head()),
    "stream": replying(head(streams=True), Chunk(0, b"x")),
    "end": replying(StreamEnded(0)),
    "delay": PendingRequest.restart_timeout,
    "fail": lambda pending: pending.fail(timed_out(1)),
    "leave": PendingRequest.abandon,
}


@given(st.lists(st.sampled_from(sorted(STEPS))))
def test_it_closes_once_frees_its_body_and_passes_nothing_on_after_the_last_part(steps):
    parts, closes = [], []
    pending = PendingRequest(Request(b"body"), forward=parts.append)
    pending.on_close = lambda _, answered: closes.append(answered)
    for step in [*steps, "leave"]:
        STEPS[step](pending)
    first_end = next(each for each in [*steps, "leave"] if each not in ("begin", "stream", "delay"))
    assert (closes, pending.request.body) == ([first_end in ("answer", "end")], b"")
    assert not any(map(is_last, parts[:-1]))


def test_it_can_be_sent_again_once_its_reply_is_complete():
    async def three_stages():
        pending = PendingRequest(Request(b"1"))
        stream = replying(Begun(0), head(b"a", True), Chunk(0, b"b"), StreamEnded(0))
        first = await read_whole(await pending.response(stream), 1)
        second = await pending.response(replying(Begun(0), head(b"c")))
        with pytest.raises(TimedOut):
            await pending.response(STEPS["fail"])
        return first.body, second.body, pending.answers, pending.begun

    assert asyncio.run(three_stages()) == (b"ab", b"c", 2, False)


def test_each_model_applies_its_own_limit_to_a_body_that_was_read():
    pending = PendingRequest(Request(bytes(2 << 20)))
    assert len(asyncio.run(pending.read_body(3, 60))) == 2 << 20
    with pytest.raises(TooLarge):
        asyncio.run(pending.read_body(1, 60))


def test_a_reply_that_finds_the_budget_full_is_refused():
    budget = Budget(1)
    Hold(budget).take_for_reply(2 << 20)
    with pytest.raises(Unavailable, match="max_buffer_mb"):
        asyncio.run(PendingRequest(Request(), Hold(budget)).response(replying(head(b"x"))))
