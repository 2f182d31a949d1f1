"""The answer that one request is owed, from its arrival until it is complete or unwanted."""

import asyncio
from collections.abc import Callable

from ..handlers import Request, RequestError, Response
from ..handlers.answering import End, Head, Part
from ..handlers.errors import TimedOut, Unavailable


class Reply:
    """Passes parts on until the reply is closed, and ignores any that come later."""

    def __init__(self, request: Request, deliver: Callable[[Part], None]) -> None:
        self.request = request
        self.status: int | None = None
        self.closed = False
        # Told whether the work is done. If not, nobody waits for it any more.
        self.on_close: Callable[[bool], None] = lambda done: None
        self._deliver = deliver
        self._timer: asyncio.TimerHandle | None = None
        self._limit: tuple[float, Callable[[], RequestError]] | None = None

    def put(self, part: Part, *, done: bool = True) -> None:
        if self.closed:
            return
        if isinstance(part, Response | Head):
            self.status = part.status if isinstance(part, Response) else part.response.status
        self._deliver(part)
        if isinstance(part, Response | End):
            self._close(done)
        elif self._limit:
            self.expire(*self._limit)

    def fail(self, error: RequestError) -> None:
        if self.status is None:
            self.put(refusal(error, self.request.id), done=False)
        else:
            self.put(End(error.message, isinstance(error, TimedOut)), done=False)

    def abandon(self) -> None:
        if not self.closed:
            self._close(False)

    def expire(self, seconds: float, error: Callable[[], RequestError]) -> None:
        """Fails the reply when no part of it comes for that long."""
        if self._timer:
            self._timer.cancel()
        self._limit = seconds, error
        self._timer = asyncio.get_running_loop().call_later(seconds, lambda: self.fail(error()))

    def _close(self, done: bool) -> None:
        self.closed = True
        if self._timer:
            self._timer.cancel()
        on_close, self.on_close = self.on_close, lambda done: None
        self._timer = self._limit = None  # Breaks the cycles that would keep the body in memory.
        on_close(done)


def refusal(error: RequestError, request_id: str) -> Response:
    """An error of the server's own, which has one shape for every contract and both ways in."""
    response = Response.of_error(error, request_id)
    response.refusal = error.kind
    if error.status == 401:
        response.headers.append(("www-authenticate", "Bearer"))
    return response


def timed_out(timeout_s: float) -> TimedOut:
    return TimedOut(f"The model did not answer within timeout_s ({timeout_s:g} s).")


def queue_full(max_queue: int) -> RequestError:
    return Unavailable(
        f"The model already has max_queue ({max_queue}) requests waiting. Try again shortly, "
        "or give it more replicas."
    )
