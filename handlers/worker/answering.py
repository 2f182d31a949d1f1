"""Takes requests through a handler, so that each gets an answer and none harms another."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from greenlet import GreenletExit

from .. import secrets, timing
from ..batching.scheduler import Scheduler, give_way
from ..errors import MethodNotAllowed, NotFound, RequestError, as_request_error
from ..exiting import exit_on
from ..interface import OPENAI_PATHS, Handler, Response
from . import device, in_flight, protocol, redaction, repairs
from .protocol import (
    Begun,
    Broken,
    Chunk,
    Finished,
    Message,
    Raised,
    Responded,
    StreamEnded,
    Submit,
)

log = logging.getLogger("rehost")

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")
_SMALL_BODY = 1 << 16
_SET_BY_SERVER = {"content-length", "transfer-encoding", "connection", "content-type"}
_WHO_SPEAKS_OPENAI = (
    " Hugging Face models under the default hooks have it, and `app` and `command` models may."
)


class Call:
    """One request in this worker."""

    def __init__(self, submitted: Submit, send: Callable[..., None]) -> None:
        self.number, self.send = submitted.call, send
        self.request = submitted.as_request()
        self.stages = timing.Stages(submitted.queued_s)
        self.announced = self.begun = self.cancelled = self.failed = False
        self.error: str | None = None
        self.afterwards: Sequence[Callable[[], object]] = ()
        # Total `protocol.weight` of chunks; only one thread writes each counter.
        self._sent = self._taken = 0
        self._news: threading.Event | None = None

    def cancel(self) -> None:
        self.cancelled = True
        self.note_taken(0)

    def note_taken(self, weight: int) -> None:
        self._taken += weight
        if self._news:
            self._news.set()

    def send_chunk(self, chunk: bytes) -> None:
        """Send a chunk, and wait while the reader is `STREAM_WINDOW` or more behind.

        In a batched worker, other requests run during the wait.
        """
        news = self._news = self._news or threading.Event()
        self._sent += protocol.weight(chunk)
        self.send(Chunk(self.number, chunk))
        if not give_way(self._may_go_on):
            while not self._may_go_on():
                news.wait()
                news.clear()

    def _may_go_on(self) -> bool:
        return self.cancelled or self._sent - self._taken < protocol.STREAM_WINDOW


class Batches:
    """Answers batches on one thread. A tabular batch's responses share a write."""

    def __init__(
        self, handler: Handler, on_room: Callable[[], None], on_pause: Callable[[], None]
    ) -> None:
        self._handler, self._on_room = handler, on_room
        self._scheduler = Scheduler(on_room=self._ask_for_more, on_pause=on_pause)
        self._to_follow_up: deque[Call] = deque()

    def add(self, calls: Sequence[Call]) -> None:
        # Decoding a large body may kill the worker. The requests behind it must not be marked as
        # begun yet, so that they can go to another worker.
        are_small = all(len(call.request.body) < _SMALL_BODY for call in calls)
        together = list(calls) if self._handler.is_tabular and are_small else []
        self._scheduler.add(
            (partial(self._run, call, together), partial(_is_wanted, call)) for call in calls
        )

    def wake(self) -> None:
        self._scheduler.wake()

    def run(self) -> None:
        self._scheduler.run()
        while self._to_follow_up:
            _follow_up(self._to_follow_up.popleft())

    def _run(self, call: Call, together: list[Call]) -> None:
        if together:
            _announce(together)
            together.clear()
        _respond(self._handler, call)
        if call.afterwards:
            self._to_follow_up.append(call)

    def _ask_for_more(self) -> None:
        # Callbacks that follow a response run only when the scheduler is idle, so let it drain.
        if not self._to_follow_up:
            self._on_room()


def answer(handler: Handler, call: Call) -> None:
    _respond(handler, call)
    if call.afterwards:
        _follow_up(call)


def _is_wanted(call: Call) -> bool:
    # A cancelled call that has not begun must still run, to say that it is finished.
    return not (call.cancelled and call.begun)


def _announce(calls: Sequence[Call]) -> None:
    for call in calls:
        call.announced = True
    calls[0].send(*(Begun(call.number) for call in calls))


def _respond(handler: Handler, call: Call) -> None:
    last: list[Message] = []  # These share one write with `Finished`.
    in_flight.requests[id(call)] = call.request
    try:
        if call.cancelled:
            return
        call.begun = True
        if not call.announced:
            _announce([call])
        call.stages.start()
        response = _handle(handler, call)
        call.afterwards, call.failed = response.afterwards, response.status >= 400
        head = Responded(
            call.number,
            response.status,
            response.content_type,
            response.headers,
            response.body,
            streams=isinstance(response.chunks, Iterable),
            seconds=call.stages.finish(),
        )
        if isinstance(response.chunks, Iterable):
            call.send(head)
            last.append(_stream(response.chunks, call))
        else:
            last.append(head)
    finally:
        del in_flight.requests[id(call)]
        call.send(*last, *([] if call.afterwards else _closing(call)))


def _closing(call: Call) -> list[Message]:
    messages: list[Message] = [Finished(call.number, call.error)]
    # The script may have caught or reworded CUDA's error, so the device itself is asked.
    if call.failed and (fault := device.lasting_fault()):
        messages.append(Broken(fault))
    return messages


def _stream(chunks: Iterable[bytes], call: Call) -> StreamEnded:
    try:
        for chunk in chunks:
            for start in range(0, len(chunk) or 1, protocol.MAX_CHUNK):
                call.send_chunk(chunk[start : start + protocol.MAX_CHUNK])
                if call.cancelled:
                    return StreamEnded(call.number)
    except GreenletExit:
        raise
    except BaseException as error:
        return StreamEnded(call.number, _reported(error, call).message)
    return StreamEnded(call.number)


def _follow_up(call: Call) -> None:
    for step in call.afterwards:
        try:
            step()
        except BaseException as error:
            cause = redaction.traceback_of(error, call.request)
            log.error("The work after request %s failed.\n%s", call.request.id, cause)
    call.send(*_closing(call))


def _handle(handler: Handler, call: Call) -> Response:
    request, worker_pid = call.request, os.getpid()
    try:
        if not handler.serves(request.method, request.path):
            if any(handler.serves(method, request.path) for method in ("POST", "GET")):
                raise MethodNotAllowed(f"This model does not take {request.method} here. Use POST.")
            hint = _WHO_SPEAKS_OPENAI if request.path in OPENAI_PATHS else ""
            raise NotFound(f"This model has no route {request.path!r}.{hint}")
        return _sendable(handler.handle(request))
    except GreenletExit:
        raise
    except BaseException as error:  # A script's `sys.exit()` fails its request, not the worker.
        if os.getpid() != worker_pid:  # The script forked, and its child must not go on to serve.
            exit_on(error)
        return handler.error_response(_reported(error, call), request)


def _sendable(response: Response) -> Response:
    """Refuses a status or header from user code that would corrupt the reply."""
    if not 200 <= response.status <= 599:
        raise RequestError(
            f"The model set the status {response.status}, which HTTP does not allow."
        )
    for name, value in [("content-type", response.content_type or ""), *response.headers]:
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise RequestError(f"The model set the header {name!r} with characters HTTP forbids.")
    response.headers = [pair for pair in response.headers if pair[0].lower() not in _SET_BY_SERVER]
    response.status = int(response.status)
    return response


def _reported(error: BaseException, call: Call) -> RequestError:
    failure = as_request_error(error)
    failure.message = secrets.for_caller(failure.message) + repairs.advice(error.__cause__ or error)
    call.failed = True
    text = redaction.without_bodies(failure.message, error)
    if failure.status >= 500:
        call.error = text
    # A 4xx error has a `__cause__` if user code raised it.
    raised = error if failure.status >= 500 else error.__cause__
    call.send(Raised(call.number, text, raised and redaction.traceback_of(raised)))
    return failure
