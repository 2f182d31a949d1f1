import asyncio

import pytest
from rehost.deployments import frames
from rehost.handlers import Response
from rehost.handlers.answering import End, Head


@pytest.fixture(autouse=True)
def _endless_patience(monkeypatch):
    monkeypatch.setattr(frames, "patience", lambda *_: 3600)


async def first_frame(outbox, early, late):
    """The late parts come once the least linger is over."""
    for each in early:
        outbox.put(*each)
    frame = asyncio.ensure_future(anext(outbox.frames()))
    await asyncio.wait([frame], timeout=0.2)
    for each in late:
        outbox.put(*each)
    return await frame


def test_a_slow_models_replies_wait_for_each_other_but_not_past_the_last():
    one, two = (0, Response(b"one")), (1, Response(b"two"))
    assert asyncio.run(first_frame(frames.Outbox(2), [one], [two])) == [one, two]


def test_the_pieces_of_a_stream_do_not_wait_for_its_end():
    start = [(0, Head(Response())), (0, b"first")]
    assert asyncio.run(first_frame(frames.Outbox(1), start, [(0, End())])) == start
