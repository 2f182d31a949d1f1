"""Takes requests through a handler, so that each gets an answer and none harms another."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from greenlet import GreenletExit

from . import secrets, timing
from .errors import MethodNotAllowed, NotFound, RequestError, as_request_error
from .interface import Handler, Request, Response
from .joining import Runner

log = logging.getLogger("rehost")

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")
_SET_BY_SERVER = {"content-length", "transfer-encoding", "connection", "content-type"}


@dataclass(slots=True)
class Head:
    """Starts a reply whose body follows in pieces."""

    response: Response


@dataclass(slots=True)
class End:
    """Ends a reply that came in pieces."""

    error: str | None = None
    timed_out: bool = False


# A reply is one `Response`, or a `Head`, any number of `bytes` and an `End`.
Part = Response | Head | bytes | End


@dataclass(slots=True, eq=False)
class Call:
    request: Request
    emit: Callable[[Part], object]
    abandoned: bool = False
    stages: timing.Stages = field(default_factory=timing.Stages)
    started: float | None = None  # when the handler last made progress, while it has the request
    error: BaseException | None = None
    afterwards: Sequence[Callable[[], object]] = ()


class Batches:
    """Answers batches on the model's thread. Each reply is emitted as soon as it is ready."""

    def __init__(self, handler: Handler, on_room: Callable[[], object] = tuple) -> None:
        self._handler, self._on_room = handler, on_room
        self._runner = Runner(on_room=self._ask_for_more)
        self._to_follow_up: deque[Call] = deque()

    def add(self, calls: Sequence[Call]) -> None:
        self._runner.add((partial(self._send, call), partial(_is_wanted, call)) for call in calls)

    def run(self) -> None:
        try:
            self._runner.run()
            while self._to_follow_up:
                _follow_up(self._to_follow_up.popleft())
        finally:
            self._on_room()

    def _send(self, call: Call) -> None:
        try:
            _send(self._handler, call)
        finally:
            if call.afterwards:
                self._to_follow_up.append(call)

    def _ask_for_more(self) -> None:
        # Work after a reply waits until no request is paused, so that moment must come.
        if not self._to_follow_up:
            self._on_room()


def answer(handler: Handler, call: Call) -> None:
    _send(handler, call)
    _follow_up(call)


def _send(handler: Handler, call: Call) -> None:
    # Set before the test below, so that whoever abandons the call sees that it may be running.
    call.started = time.monotonic()
    try:
        if call.abandoned:
            return
        call.stages.start()
        response = _respond(handler, call)
        chunks, response.chunks = response.chunks, None
        call.afterwards, response.afterwards = response.afterwards, ()
        response.headers.append(("server-timing", call.stages.finish()))
        if chunks is None:
            call.emit(response)
        else:
            call.emit(Head(response))
            call.emit(_send_chunks(chunks, call))
    finally:
        call.started = None


def _send_chunks(chunks: Iterator[bytes], call: Call) -> End:
    try:
        for chunk in chunks:
            if call.abandoned:
                break
            call.started = time.monotonic()
            call.emit(chunk)
    except GreenletExit:
        raise
    except BaseException as error:
        return End(_reported(error, call).message)
    return End()


def _follow_up(call: Call) -> None:
    for step in call.afterwards:
        call.started = time.monotonic()
        try:
            step()
        except BaseException:
            log.exception("The work after request %s failed.", call.request.id)
    call.started, call.afterwards = None, ()


def _is_wanted(call: Call) -> bool:
    return not call.abandoned


def _respond(handler: Handler, call: Call) -> Response:
    request = call.request
    try:
        if not handler.serves(request.method, request.path):
            if any(handler.serves(method, request.path) for method in ("POST", "GET")):
                raise MethodNotAllowed(f"This model does not take {request.method} here. Use POST.")
            raise NotFound(f"This model has no route {request.path!r}.")
        return _sendable(handler.handle(request))
    except GreenletExit:
        raise
    except BaseException as error:  # A script's `sys.exit()` fails its request, not the thread.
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
    # Plain values, since the ingress cannot unpickle a script's own kind of them, such as an enum.
    response.status = int(response.status)
    response.content_type = response.content_type and str.__str__(response.content_type)
    response.headers = [
        (str.__str__(name), str.__str__(value))
        for name, value in response.headers
        if name.lower() not in _SET_BY_SERVER
    ]
    return response


def _reported(error: BaseException, call: Call) -> RequestError:
    failure = as_request_error(error)
    failure.message = secrets.for_caller(failure.message)
    if failure.status >= 500:
        call.error = error
        log.error("Request %s failed: %r", call.request.id, failure.message, exc_info=error)
    else:
        # The cause is there when user code raised it.
        log.info(
            "Request %s refused: %r", call.request.id, failure.message, exc_info=error.__cause__
        )
    return failure
