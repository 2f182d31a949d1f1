"""The replies to one coalesced call travel back as they are ready, in frames of bounded size."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace

from ..handlers import Response
from ..handlers.answering import End, Head, Part

# gRPC between replicas takes 4 MiB unless the cluster is configured otherwise.
MAX_MESSAGE_BYTES = 3 << 20
# A frame costs more than a quick model's request, so one reply waits this long for the others.
_LINGER_S = 0.002
_MOST_PATIENCE_S = 0.1

Frame = list[tuple[int, Part]]  # each part, with its request's place in the call


def patience(latency_s: float, least_s: float) -> float:
    """How long a message waits for company. Each costs milliseconds of the model's own cores."""
    return min(max(latency_s / 10, least_s), _MOST_PATIENCE_S)


class Outbox:
    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._began = time.monotonic()
        self._parts: Frame = []
        self._streams = False
        self._some, self._all = asyncio.Event(), asyncio.Event()

    def put(self, index: int, part: Part) -> None:
        self._parts.append((index, part))
        self._streams = self._streams or isinstance(part, Head)
        self._some.set()
        if isinstance(part, Response | End):
            self._expected -= 1
            if not self._expected:
                self._all.set()

    async def frames(self) -> AsyncIterator[Frame]:
        while self._expected or self._parts:
            await self._some.wait()
            if self._expected:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._linger_s()):
                        await self._all.wait()
            parts, self._parts = self._parts, []
            self._some.clear()
            for frame in _bounded(parts):
                yield frame

    def _linger_s(self) -> float:
        # A stream's caller watches for each piece.
        return _LINGER_S if self._streams else patience(time.monotonic() - self._began, _LINGER_S)


def _bounded(parts: Frame) -> Iterator[Frame]:
    frame: Frame = []
    size = 0
    for index, whole in parts:
        for part in _pieces(whole):
            if frame and size + _size(part) > MAX_MESSAGE_BYTES:
                yield frame
                frame, size = [], 0
            frame.append((index, part))
            size += _size(part)
    yield frame


def _pieces(part: Part) -> Iterator[Part]:
    if _size(part) <= MAX_MESSAGE_BYTES or isinstance(part, Head | End):
        yield part
    elif isinstance(part, bytes):
        yield from (
            part[at : at + MAX_MESSAGE_BYTES] for at in range(0, len(part), MAX_MESSAGE_BYTES)
        )
    else:
        headers = [*part.headers, ("content-length", str(len(part.body)))]
        yield Head(replace(part, body=b"", headers=headers))
        yield from _pieces(part.body)
        yield End()


def _size(part: Part) -> int:
    if isinstance(part, Head):
        return _size(part.response)
    if isinstance(part, Response):
        return len(part.body) + sum(len(name) + len(value) for name, value in part.headers)
    return len(part) if isinstance(part, bytes) else 0
