"""One HTTP caller, with a time limit and a memory budget for its upload and its download."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from starlette import responses
from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from ...handlers import Request, Response
from ...handlers.errors import TooSlow
from ..requests.budget import BLOCK, Budget, Hold
from ..requests.pending import PendingRequest, too_large
from ..requests.rights import Rights
from ..telemetry import tracing
from ..telemetry.outcomes import CALLER_LEFT
from . import browsers, web

# The HTTP server buffers all that it is handed, so a large reply is handed over in slices.
_SLICE = 4 * BLOCK
# HTTP forbids a body with these statuses. If a script sent one, the server would disconnect.
_WITHOUT_BODY = (204, 205, 304)

Result = TypeVar("Result")


class Caller:
    timeout_s = 60.0  # the limit for each block that the caller sends or reads
    rights = Rights()  # The ingress replaces this with the key's rights before routing.
    aws_region: str | None = None  # the region in the request's AWS signature
    _span: Any = None
    _status = CALLER_LEFT
    _may_show_page = False

    def __init__(self, incoming: web.HttpRequest, head: Request, budget: Budget) -> None:
        self._incoming, self._budget, self._hold = incoming, budget, Hold(budget)
        self._declared = head.headers.get("content-length", "")
        self.pending = PendingRequest(head, self._hold, self)  # A route may still change `head`.
        task = asyncio.current_task()  # The request's task also sends the reply.
        assert task
        task.add_done_callback(self._leave)

    def calls(self, name: str | None, route: str) -> None:
        """Notes that the request is for a model or an endpoint, and starts its trace."""
        self.pending.called = name
        self._may_show_page = "text/html" in self.pending.request.headers.get("accept", "")
        if tracing.is_on():
            known = {"rehost.called": name, "rehost.key": self.pending.key}
            self._span = tracing.start(self.pending.request, route, known)

    async def read_body(self, max_mb: float) -> bytes:
        self._budget.fit_bodies_of(max_mb)
        if self._declared.isdecimal() and int(self._declared) > max_mb * 2**20:
            raise too_large(max_mb)
        return await self._wait_for_caller(self._read, max_mb)

    def reply(self, response: Response, request_id: str) -> responses.Response:
        if self._may_show_page:
            response.headers.append(browsers.SANDBOX)
        headers, self._status = web.raw_headers(response, request_id), response.status
        if response.status in _WITHOUT_BODY:
            result = responses.Response(b"", response.status)
        elif isinstance(response.chunks, AsyncIterator):
            result = _Paced(response.chunks, response.status, self)
        elif len(response.body) > _SLICE:
            result = _Paced(_slices(response.body), response.status, self)
            headers.append((b"content-length", b"%d" % len(response.body)))
        else:
            result = responses.Response(response.body, response.status)
        result.raw_headers += headers
        return result

    async def send(self, send: Send, message: Message) -> None:
        await self._wait_for_caller(send, message)

    async def _read(self, max_mb: float) -> bytes:
        pieces, hold = [], self._hold
        try:
            while (message := await self._incoming.receive())["type"] == "http.request":
                piece = message.get("body", b"")
                if hold.size + len(piece) > max_mb * 2**20:
                    raise too_large(max_mb)
                hold.take_for_body(len(piece))
                hold.moved(len(piece))
                pieces.append(piece)
                if not message.get("more_body"):
                    return b"".join(filter(None, pieces))
            raise ClientDisconnect
        finally:
            pieces.clear()  # An error's traceback would otherwise keep the body in memory.

    async def _wait_for_caller(self, move: Callable[[Any], Awaitable[Result]], what: Any) -> Result:
        """Await an upload or a send. Each block that is transferred restarts the time limit."""
        hold, waiting = self._hold, self._budget.waiting

        def drop() -> None:
            if not limit.expired():
                limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                self._budget.wait_for(hold, self.timeout_s, drop)
                return await move(what)
        except TimeoutError:
            if hold not in waiting:
                raise TooSlow("The caller stalled, and its memory was needed for others.") from None
            raise TooSlow(
                f"The caller moved less than {BLOCK >> 10} KB in timeout_s ({self.timeout_s:g} s)."
            ) from None
        finally:
            waiting.pop(hold, None)

    def _leave(self, _: object) -> None:
        self._hold.release()
        self.pending.abandon()
        if self._span:
            tracing.end(self._span, self.pending.ended_as or self._status)
        del self.pending  # Break the reference cycle, to free both without the garbage collector.


class _Paced(responses.StreamingResponse):
    def __init__(self, chunks: AsyncIterator[bytes], status: int, caller: Caller) -> None:
        super().__init__(chunks, status)
        self._caller = caller

    async def stream_response(self, send: Send) -> None:
        await super().stream_response(lambda message: self._caller.send(send, message))


async def _slices(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _SLICE):
        yield body[start : start + _SLICE]
