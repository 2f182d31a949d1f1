"""A request that is owed an answer, from its arrival until that is complete or unwanted."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...handlers import Request, RequestError, Response
from ...handlers.errors import Busy, TimedOut

# Taken chunks are reported once they weigh this much, which is well within a stream's window.
_REPORTED_WEIGHT = 1 << 17


@dataclass(slots=True)
class Head:
    """Starts a response whose body follows in chunks."""

    response: Response


@dataclass(slots=True)
class End:
    """Ends a response that came in chunks."""

    error: str | None = None
    timed_out: bool = False


class Began:
    """The model's code has the request, which can no longer go elsewhere."""


class Delayed:
    """The request was held up through no fault of its own, and its timeout starts again."""


# A request gets one `Response`; or a `Head`, any number of `bytes` and an `End`; or the server's
# own error, which stays structured until a protocol gives it a shape.
Outcome = Response | Head | bytes | End | RequestError | Began | Delayed


class PendingRequest:
    """Passes on each part of the response until it is closed, and ignores any that come later."""

    def __init__(self, request: Request, deliver: Callable[[Outcome], None]) -> None:
        self.request = request
        self.status: int | None = None
        self.begun = self.closed = False
        # Its argument tells whether the answer came. If not, the work should be dropped.
        self.on_close: Callable[[bool], None] | None = None
        self.on_taken: Callable[[int], None] | None = None
        self._deliver = deliver
        self._unreported = 0
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timeout: tuple[float, Callable[[], None]] | None = None

    def put(self, part: Outcome, *, answered: bool = True) -> None:
        if self.closed:
            return
        if isinstance(part, Began):
            self.begun, self.request.body = True, b""
        elif isinstance(part, Response | RequestError):
            self.status = part.status
        elif isinstance(part, Head):
            self.status = part.response.status
        self._deliver(part)
        if isinstance(part, Response | RequestError | End):
            self._close(answered)
        elif self._timeout and not isinstance(part, Began):
            self.set_timeout(*self._timeout)

    def taken(self, weight: int) -> None:
        """The caller has read chunks of this weight."""
        self._unreported += weight
        if self._unreported >= _REPORTED_WEIGHT and self.on_taken:
            self.on_taken(self._unreported)
            self._unreported = 0
            if self._timeout:
                self.set_timeout(*self._timeout)

    def fail(self, error: RequestError) -> None:
        if self.status is None:
            self.put(error, answered=False)
        else:
            self.put(End(error.message, isinstance(error, TimedOut)), answered=False)

    def abandon(self) -> None:
        self._close(answered=False)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def set_timeout(self, seconds: float, on_timeout: Callable[[], None]) -> None:
        """Calls `on_timeout` when no part of the response comes for that long."""
        if self._timer:
            self._timer.cancel()
        self._timeout, self._deadline = (seconds, on_timeout), time.monotonic() + seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, on_timeout)

    def _close(self, answered: bool) -> None:
        if self.closed:  # Delivering a part may have closed it.
            return
        self.closed, self.request.body = True, b""
        if self._timer:
            self._timer.cancel()
        on_close = self.on_close
        # These refer back to this object, and the cycles would keep the body in memory.
        self.on_close = self.on_taken = self._timer = self._timeout = None
        if on_close:
            on_close(answered)


def timed_out(timeout_s: float) -> TimedOut:
    return TimedOut(f"The model did not answer within timeout_s ({timeout_s:g} s).")


def queue_full(max_queue: int) -> Busy:
    return Busy(
        f"The model already has max_queue ({max_queue}) requests waiting. Try again shortly, "
        "or give it more replicas."
    )
