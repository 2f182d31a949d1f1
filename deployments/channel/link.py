"""The ingress's end of the channel to one replica."""

import asyncio
import itertools
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from ...handlers.errors import Busy
from ...handlers.worker.protocol import (
    Begun,
    Cancel,
    Chunk,
    Message,
    Responded,
    StreamEnded,
    Submit,
    Taken,
)
from ..requests.background import spawn
from ..requests.pending import Delayed, Part, PendingRequest
from .connection import SILENT_AFTER, Connection
from .messages import Address, Answer, Draining, Failed, Load, Question

# After a refusal, for this long the replica gets a new request only when it has answered one.
_FULL_S = 0.1
_CONNECTING_S, _ANSWER_S = 5, 3
# A replica that Serve has taken out of service is lost after this many unanswered heartbeats.
_LOST_AFTER = 10


class Owner(Protocol):
    def on_refused(self, pending: PendingRequest, error: Busy) -> None: ...

    def on_lost(self, unanswered: list[PendingRequest]) -> None: ...


class Link(Connection):
    def __init__(self, owner: Owner) -> None:
        super().__init__()
        self._owner = owner
        self._numbers = itertools.count()
        self._requests: dict[int, PendingRequest] = {}
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._greeted = asyncio.Event()
        self._others = 0
        self._full_at, self._full_until = 0, 0.0
        self._is_retired = False
        self._closing: asyncio.Task[None] | None = None
        self.address = self.refusal = ""
        self.used_at = 0.0
        self.has_news = False  # whether a request has ended since the replica last reported
        self.before_close: Callable[[Link], Coroutine[Any, Any, None]] | None = None

    @property
    def load(self) -> int:
        return len(self._requests) + self._others

    @property
    def is_open(self) -> bool:
        return not (self._is_retired or self.closed.is_set())

    @property
    def is_full(self) -> bool:
        return len(self._requests) >= self._full_at and time.monotonic() < self._full_until

    async def connect(self, address: Address) -> None:
        """Connect, and wait until the replica accepts the secret. Raises `OSError` on failure."""
        self.address = repr(address)
        try:
            async with asyncio.timeout(_CONNECTING_S):
                await self._loop.create_connection(lambda: self, address.host, address.port)
                self._transport.write(address.secret.encode())
                await self._greeted.wait()
        except BaseException:
            self.close()
            raise
        self.beat()

    def beat(self) -> None:
        if self._is_retired and self._unanswered_beats >= _LOST_AFTER and self._transport:
            self._transport.abort()  # `close` would wait for the replica to read the unsent data.
        else:
            super().beat()

    def note_timeout(self) -> None:
        """The replica let a deadline pass, so it counts as silent until it is heard from."""
        self._unanswered_beats = max(self._unanswered_beats, SILENT_AFTER)

    def submit(self, pending: PendingRequest) -> None:
        pending.sent_to, pending.number = self, next(self._numbers)
        self._requests[pending.number], self.used_at = pending, time.monotonic()
        # Whole microseconds are quicker to write as JSON.
        waited_s = int((self.used_at - pending.started_at) * 1e6) / 1e6
        self.send(Submit.of(pending.number, pending.request, waited_s, pending.key, pending.called))

    def acknowledge(self, pending: PendingRequest, weight: int) -> None:
        self.send(Taken(pending.number, weight))

    def release(self, pending: PendingRequest, answered: bool) -> None:
        if self._requests.pop(pending.number, None) and not answered:
            self.send(Cancel(pending.number, pending.is_recorded_elsewhere))
        self.has_news = True
        self._close_if_done()

    async def ask(self, topic: str, *arguments: Any) -> Any:
        """Return the replica's answer, or None if it gives none in time."""
        number = next(self._numbers)
        answer = self._questions[number] = self._loop.create_future()
        self.send(Question(number, topic, list(arguments)))
        try:
            return await asyncio.wait_for(answer, _ANSWER_S)
        except TimeoutError:
            return None
        finally:
            del self._questions[number]

    def retire(self) -> None:
        """Send no more requests, and close once those already sent are answered."""
        self._is_retired = True
        self._close_if_done()

    def on_message(self, message: Message) -> None:
        match message:
            case Load():
                self._others = message.others
                self._greeted.set()
            case Draining():
                self.retire()
            case Answer():
                answer = self._questions.get(message.call)
                if answer and not answer.done():
                    answer.set_result(message.value)
            case Failed():
                self._pass_on(message.call, message.as_error())
            case Begun() | Delayed() | Responded() | Chunk() | StreamEnded():
                self._pass_on(message.call, message)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for answer in self._questions.values():
            if not answer.done():
                answer.set_result(None)
        calls, self._requests = self._requests, {}
        self._owner.on_lost(list(calls.values()))

    def _pass_on(self, number: int, part: Part) -> None:
        if not (pending := self._requests.get(number)):
            return
        if isinstance(part, Busy):
            self.release(pending, answered=True)
            self.refusal = part.message
            self._full_at, self._full_until = len(self._requests), time.monotonic() + _FULL_S
            self._owner.on_refused(pending, part)
        else:
            pending.put(part)

    def _close_if_done(self) -> None:
        if not self._is_retired or self._requests:
            return
        if self.before_close and not (self.closed.is_set() or self.is_silent):
            last, self.before_close = self.before_close, None
            self._closing = spawn(last(self))
            self._closing.add_done_callback(lambda _: self.close())
        elif not self._closing:
            self.close()
