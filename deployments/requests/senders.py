"""Whoever a request is sent for: an HTTP caller, or the server itself with a body in hand."""

from collections.abc import AsyncIterator
from typing import Protocol

from ...handlers import Request, RequestError, Response
from ...handlers.errors import TimedOut, TooLarge
from .pending import PendingRequest, StreamBroken, Submit


class Sender(Protocol):
    timeout_s: float

    async def read_body(self, max_mb: float) -> bytes: ...

    async def exchange(self, request: Request, submit: Submit) -> Response: ...


class Relay:
    """With a `caller`, the exchange counts against its memory, and ends when it leaves."""

    timeout_s = 60.0

    def __init__(self, body: bytes, caller: Sender | None = None) -> None:
        self._body, self._caller = body, caller
        self._exchange: PendingRequest | None = None

    @property
    def has_begun(self) -> bool:
        """Whether a model's code got the last request. Known only without a caller."""
        return bool(self._exchange and self._exchange.begun)

    async def read_body(self, max_mb: float) -> bytes:
        body, self._body = self._body, b""
        if len(body) > max_mb * 2**20:
            raise too_large(max_mb)
        return body

    async def exchange(self, request: Request, submit: Submit) -> Response:
        if self._caller:
            self._caller.timeout_s = self.timeout_s
            return await self._caller.exchange(request, submit)
        self._exchange = PendingRequest(request)
        return await self._exchange.response(submit)

    def close(self) -> None:
        if self._exchange:
            self._exchange.abandon()


async def whole(response: Response, max_mb: float) -> Response:
    """The response with any chunks in its body."""
    if isinstance(response.chunks, AsyncIterator):
        body = bytearray(response.body)
        try:
            async for chunk in response.chunks:
                body += chunk
                if len(body) > max_mb * 2**20:
                    raise RequestError(f"The model's streamed answer passed {max_mb:g} MB.")
        except StreamBroken as broken:
            raise (TimedOut if broken.timed_out else RequestError)(str(broken)) from None
        response.body, response.chunks = bytes(body), None
    return response


def too_large(max_mb: float) -> TooLarge:
    return TooLarge(f"The body is larger than max_body_mb ({max_mb:g} MB). Send less, or raise it.")
