"""A request in flight, from its arrival until its reply is complete or no longer wanted."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Protocol

from starlette.requests import ClientDisconnect

from ...handlers import Request, RequestError, Response
from ...handlers.errors import Busy, ModelNotFound, TimedOut, TooLarge, Unavailable
from ...handlers.worker.protocol import Begun, Chunk, Message, Responded, StreamEnded, weight
from ..telemetry.outcomes import CALLER_LEFT, Observer, RequestOutcome
from .budget import Hold
from .streams import StreamBroken

# Chunks that the caller has read are acknowledged once their total `weight` reaches this, which is
# well within a stream's flow control window.
_ACKNOWLEDGED_WEIGHT = 1 << 17


@dataclass
class Delayed(Message):
    """The request was held up through no fault of its own, so its timeout starts again."""

    call: int


# A reply is made of the worker's own messages, which every hop passes on. It ends with a
# `Responded` that does not stream, with `StreamEnded`, or with an error of the server's.
Part = Begun | Delayed | Responded | Chunk | StreamEnded | RequestError

# The exceptions that a request's task gets when its caller disconnects.
LEAVING = asyncio.CancelledError, ClientDisconnect

Submit = Callable[["PendingRequest"], None]


class Withdrawn(ModelNotFound):
    """The request had not begun when its model was removed, or lost its last replica."""


class Uploader(Protocol):
    """An HTTP caller, whose body is read only once a model is known to have room for it."""

    timeout_s: float

    async def read_body(self, max_mb: float) -> bytes: ...


class NextHop(Protocol):
    """Where a request was sent: a replica's link in the ingress, or a worker in a replica."""

    def acknowledge(self, pending: "PendingRequest", weight: int) -> None: ...

    def release(self, pending: "PendingRequest", answered: bool) -> None: ...


class PendingRequest:
    """The one object that stands for a request in this process.

    Its reply arrives through `put`, and is read with `response`. A replica passes `forward` to
    send the reply on to the ingress instead. The body and the unread reply count against `hold`.
    """

    # Returns whether another variant or route could take the request now. Set during routing.
    has_alternative: Callable[[], bool] = staticmethod(lambda: False)

    # The following attributes are for the request's telemetry.
    key: str | None = None  # the name of the caller's key
    called: str | None = None  # the name that the caller used
    ingress_s: float | None = None  # how long it waited in the ingress, if it came from there
    error: str | None = None
    traceback: str | None = None
    ended_as: int | None = None  # the status to record if a stream did not end normally
    _streamed_at: float | None = None
    is_recorded_elsewhere = False  # True if the ingress records it, after a timeout or for a retry
    lacked_room = False  # whether this process had no memory for the reply

    def __init__(
        self,
        request: Request,
        hold: Hold | None = None,
        caller: Uploader | None = None,
        forward: Callable[[Part], None] | None = None,
    ) -> None:
        self.request, self.hold, self._caller, self._forward = request, hold, caller, forward
        self.has_body = caller is None
        self.answers = 0  # how many models have answered, such as a pipeline's stages
        self.status: int | None = None
        self.begun = self.closed = False
        # The callback's second argument is whether the model answered.
        self.on_close: Callable[[PendingRequest, bool], None] | None = None
        self.sent_to: NextHop | None = None
        self.number = 0  # the request's id at the next hop
        # When it began to wait, including for its archive to load.
        self.started_at = time.monotonic()
        self.arrived_at = self.sent_at = self.begun_at = 0.0
        self.refusals = self.losses = 0  # how many replicas refused it, or were lost with it
        self.batch_size = 1
        self.stage_seconds: dict[str, float] | None = None
        self.unread: int | None = None  # the weight of streamed chunks that are not acknowledged
        self._parts: deque[Part] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._unacknowledged = 0
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timeout: tuple[float, Submit] | None = None

    async def read_body(self, max_mb: float, timeout_s: float) -> bytes:
        """Return the body. An HTTP caller has `timeout_s` for each block that it sends or reads."""
        if self._caller:
            self._caller.timeout_s = timeout_s
            if not self.has_body:
                self.request.body, self.has_body = await self._caller.read_body(max_mb), True
        if len(self.request.body) > max_mb * 2**20:
            raise too_large(max_mb)
        return self.request.body

    async def response(self, submit: Submit) -> Response:
        """Submit and wait. Raises `RequestError` if the server answers in the model's place.

        Once the reply is complete, this may be called again: for a pipeline's next stage, or for
        another model if the first was removed or lost.
        """
        self.status, self.begun, self.closed = None, False, False
        self.refusals, self._unacknowledged, self.started_at = 0, 0, time.monotonic()
        self.is_recorded_elsewhere = self.lacked_room = False
        try:
            submit(self)
            head = await self._next_part()
        except BaseException:
            self.abandon()
            raise
        if isinstance(head, RequestError):
            raise head
        assert isinstance(head, Responded)
        self.answers, self.losses = self.answers + 1, 0
        headers = [(name, value) for name, value in head.headers]
        response = Response(head.body, head.content_type, head.status, headers)
        if head.streams:
            response.body, response.chunks = b"", self._chunks(head.body)
        return response

    def put(self, part: Part, *, answered: bool = True) -> None:
        """Take the next part of the reply. Parts that come after the close are ignored."""
        if self.closed:
            return
        if isinstance(part, Begun):
            self.begun, self.request.body = True, b""
            if self.hold:
                self.hold.release()
        elif isinstance(part, Responded):
            self.status = part.status
            if part.streams:
                self._streamed_at, self.ended_as = time.monotonic(), CALLER_LEFT
        elif isinstance(part, RequestError):
            self.status, self.error = part.status, part.message
            self.is_recorded_elsewhere |= isinstance(part, Busy) and bool(self._forward)
        elif isinstance(part, StreamEnded):
            self.ended_as = (504 if part.timed_out else 500) if part.error else None
            self.error = self.error or part.error
        (self._forward or self._keep)(part)
        if is_last(part):
            self._close(answered, keeps_body=isinstance(part, ModelNotFound))
        elif self._timeout and not isinstance(part, Begun):
            self.set_timeout(*self._timeout)

    def fail(self, error: RequestError) -> None:
        if self.status is None:
            self.put(error, answered=False)
        else:
            end = StreamEnded(self.number, error.message, isinstance(error, TimedOut))
            self.put(end, answered=False)

    def abandon(self) -> None:
        self._close(answered=False)

    def acknowledge(self, weight: int) -> None:
        """Note that the caller has read chunks of this weight, so the stream may go on."""
        self._unacknowledged += weight
        if self._unacknowledged >= _ACKNOWLEDGED_WEIGHT and self.sent_to:
            self.sent_to.acknowledge(self, self._unacknowledged)
            self._unacknowledged = 0
            if self._timeout:
                self.set_timeout(*self._timeout)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def set_timeout(self, seconds: float, on_timeout: Submit) -> None:
        """Call `on_timeout` when no part of the reply comes for that long."""
        if self._timer:
            self._timer.cancel()
        self._timeout, self._deadline = (seconds, on_timeout), time.monotonic() + seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, on_timeout, self)

    def restart_timeout(self) -> None:
        """Restart the timeout here, and in the ingress if the request came from there."""
        self.put(Delayed(self.number))

    def record(self, observer: Observer) -> None:
        """Report the request's outcome and stage timings to a replica's observer."""
        if self.is_recorded_elsewhere:
            return
        now, status = time.monotonic(), self.ended_as or self.status or CALLER_LEFT
        stages = {} if self.ingress_s is None else {"ingress": self.ingress_s}
        if self.stage_seconds:
            stages |= self.stage_seconds
            stages["queue"] += self.arrived_at - self.started_at
        elif self.begun:
            stages |= {"queue": self.begun_at - self.started_at, "model": now - self.begun_at}
        else:
            stages["queue"] = now - self.started_at
        if self._streamed_at:
            stages["stream"] = now - self._streamed_at
        seconds = now - self.started_at + (self.ingress_s or 0)
        observer.ended(self.outcome(status, seconds, stages, self.error))

    def outcome(
        self, status: int, seconds: float, stages: dict[str, float], error: str | None = None
    ) -> RequestOutcome:
        return RequestOutcome(
            self.request, status, seconds, stages, self.key, self.called, error, self.traceback
        )

    def _keep(self, part: Part) -> None:
        if isinstance(part, Begun | Delayed):
            return
        try:
            if self.hold and isinstance(part, Responded):
                self.hold.take_for_reply(len(part.body))
            elif self.hold and isinstance(part, Chunk):
                self.hold.take_for_reply(weight(part.body))
        except Unavailable as error:
            part = StreamEnded(self.number, error.message) if isinstance(part, Chunk) else error
            self.lacked_room = True
            self.abandon()
        self._parts.append(part)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def _next_part(self) -> Part:
        # An `asyncio.Queue` for each request would cost a quick model 1% of its throughput.
        if not self._parts:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        return self._parts.popleft()

    async def _chunks(self, start: bytes) -> AsyncIterator[bytes]:
        try:
            if start:
                yield start
            while isinstance(part := await self._next_part(), Chunk):
                if part.body:
                    yield part.body
                self.acknowledge(weight(part.body))
                if self.hold:
                    self.hold.release(weight(part.body))
            if isinstance(part, StreamEnded) and part.error:
                raise StreamBroken(part.error, part.timed_out)
        finally:
            self.abandon()

    def _close(self, answered: bool, keeps_body: bool = False) -> None:
        """The body is freed at once, unless the request may still go to another model."""
        if self.closed:
            return
        self.closed = True
        if not keeps_body:
            self.request.body = b""
        if self._timer:
            self._timer.cancel()
        on_close, sent_to = self.on_close, self.sent_to
        self.on_close = self.sent_to = self._timer = self._timeout = None
        if on_close:
            on_close(self, answered)
        if sent_to:
            sent_to.release(self, answered)


def is_last(part: Part) -> bool:
    if isinstance(part, Responded):
        return not part.streams
    return isinstance(part, StreamEnded | RequestError)


def timed_out(timeout_s: float) -> TimedOut:
    return TimedOut(f"The model did not answer within timeout_s ({timeout_s:g} s).")


def too_large(max_mb: float) -> TooLarge:
    return TooLarge(f"The body is larger than max_body_mb ({max_mb:g} MB). Send less, or raise it.")


def queue_full(max_queue: int) -> Busy:
    return Busy(
        f"The model already has max_queue ({max_queue}) requests waiting. Try again shortly, "
        "or give it more replicas."
    )
