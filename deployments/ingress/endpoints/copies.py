"""Copies a request and its answer for capture and the shadow, within a separate memory budget."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Protocol

from ....handlers import Request, Response
from ....handlers.errors import Unavailable
from ...requests.background import spawn
from ...requests.budget import Budget, Hold

BUDGET_MB = 64
MAX_BODY_MB = 6  # as on SageMaker
_OVERHEAD = 4096  # bytes added to each copy's size, to limit the number of tiny copies


class Consumer(Protocol):
    """A capture or a shadow, which wants copies of `percent` of the requests."""

    percent: float

    async def consume(self, copy: "Copy") -> None: ...

    def skip(self) -> None: ...


class Copy:
    response: Response
    variant: str

    def __init__(self, request: Request, consumers: Sequence[Consumer], budget: Budget) -> None:
        self.request, self.time = replace(request, headers=dict(request.headers)), time.time()
        self._consumers, self._hold = consumers, Hold(budget)
        self._reserve(_OVERHEAD + len(request.body), len(request.body))

    def drop(self) -> None:
        self._hold.release()
        self._consumers, self.request.body = (), b""

    def add_response(self, response: Response, variant: str) -> None:
        """Gives the copy to its consumers once the whole answer is on its way to the caller."""
        self.response, self.variant = replace(response, chunks=None), variant
        self._reserve(len(response.body), len(response.body))
        if isinstance(response.chunks, AsyncIterator):
            response.chunks = self._recorded(response.chunks)
            task = asyncio.current_task()  # The request's task may end before it reads a chunk.
            assert task
            task.add_done_callback(lambda _: self.drop() if self._is_streaming else None)
            self._is_streaming = True
        else:
            spawn(self._deliver())

    async def _recorded(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        body = bytearray(self.response.body)
        async for chunk in chunks:
            yield chunk
            self._reserve(len(chunk), len(body) + len(chunk))
            if self._consumers:
                body += chunk
        self.response.body, self._is_streaming = bytes(body), False
        spawn(self._deliver())

    def _reserve(self, size: int, body_size: int) -> None:
        try:
            if self._consumers and body_size <= MAX_BODY_MB * 2**20:
                self._hold.take_for_body(size)
                return
        except Unavailable:
            pass
        for each in self._consumers:
            each.skip()
        self.drop()

    async def _deliver(self) -> None:
        try:
            await asyncio.gather(*[each.consume(self) for each in self._consumers])
        finally:
            self.drop()
