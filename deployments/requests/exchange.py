"""Submits a request, and turns the parts that come back into a response."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from ...handlers import Request, RequestError, Response
from ...handlers.errors import Unavailable
from ...handlers.worker.protocol import weight
from .budget import Hold
from .pending import Began, Delayed, End, Head, Outcome, PendingRequest

Submit = Callable[[PendingRequest], None]


class StreamBroken(Exception):
    """A response failed after its status was sent. Raising it cuts the connection."""

    def __init__(self, end: End) -> None:
        super().__init__(end.error)
        self.timed_out = end.timed_out


class Exchange:
    """With a `hold`, it gives back the request's bytes, and takes those of the response."""

    def __init__(self, request: Request, hold: Hold | None = None) -> None:
        self._pending, self._hold = PendingRequest(request, self._receive), hold
        self._parts: deque[Outcome] = deque()
        self._arrival: asyncio.Future[None] | None = None

    @property
    def has_begun(self) -> bool:
        return self._pending.begun

    async def response(self, submit: Submit) -> Response:
        """Raises `RequestError` where the server answers in place of the model."""
        try:
            submit(self._pending)
            first = await self._next()
        except BaseException:
            self.abandon()
            raise
        if isinstance(first, RequestError):
            raise first
        if isinstance(first, Response):
            return first
        assert isinstance(first, Head)
        response = first.response
        response.body, response.chunks = b"", self._chunks(response.body)
        return response

    def abandon(self) -> None:
        self._pending.abandon()

    def _receive(self, part: Outcome) -> None:
        try:
            self._account(part)
        except Unavailable as error:
            part = End(error.message) if isinstance(part, bytes) else error
            self.abandon()
        if not isinstance(part, Began | Delayed):
            self._parts.append(part)
            if self._arrival and not self._arrival.done():
                self._arrival.set_result(None)

    async def _next(self) -> Outcome:
        """An `asyncio.Queue` for each request would cost a quick model a hundredth of its rate."""
        if not self._parts:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        return self._parts.popleft()

    def _account(self, part: Outcome) -> None:
        if self._hold is None:
            return
        if isinstance(part, Began):
            self._hold.release()
        elif isinstance(part, bytes):
            self._hold.take_for_reply(weight(part))
        elif isinstance(part, Response | Head):
            self._hold.take_for_reply(len((part.response if isinstance(part, Head) else part).body))

    async def _chunks(self, start: bytes) -> AsyncIterator[bytes]:
        try:
            if start:
                yield start
            while isinstance(part := await self._next(), bytes):
                if part:
                    yield part
                self._pending.taken(weight(part))
                if self._hold:
                    self._hold.release(weight(part))
            if isinstance(part, End) and part.error:
                raise StreamBroken(part)
        finally:
            self.abandon()
