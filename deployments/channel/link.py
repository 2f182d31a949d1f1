"""The ingress's end of the channel to one replica."""

import asyncio
import itertools
import time
from typing import Any, Protocol

from ...handlers.errors import Busy
from ...handlers.worker.protocol import Cancel, Message, Submit, Taken
from ..requests.pending import PendingRequest
from . import messages
from .connection import SILENT_AFTER, Connection
from .messages import Address, Answer, Draining, Load, Question

# After a refusal the replica is sent more only as it answers, for this long.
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
        self._calls: dict[int, PendingRequest] = {}
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._greeted = asyncio.Event()
        self._others = 0
        self._full_at, self._full_until = 0, 0.0
        self._is_retired = False
        self.address = self.refusal = ""
        self.used_at = 0.0

    @property
    def load(self) -> int:
        return len(self._calls) + self._others

    @property
    def is_open(self) -> bool:
        return not (self._is_retired or self.closed.is_set())

    @property
    def is_full(self) -> bool:
        return len(self._calls) >= self._full_at and time.monotonic() < self._full_until

    async def connect(self, address: Address) -> None:
        """Raises `OSError`. No request goes out before a replica has accepted the secret."""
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
            self._transport.abort()  # Closing would wait for the replica to read what is unsent.
        else:
            super().beat()

    def note_timeout(self) -> None:
        """The replica let a deadline pass, so it counts as silent until it is heard from."""
        self._unanswered_beats = max(self._unanswered_beats, SILENT_AFTER)

    def submit(self, pending: PendingRequest) -> int:
        number, request = next(self._numbers), pending.request
        self._calls[number], self.used_at = pending, time.monotonic()
        pending.on_taken = lambda weight: self.send(Taken(number, weight))
        self.send(
            Submit(
                number,
                request.id,
                request.method,
                request.path,
                request.query,
                request.headers,
                request.body,
            )
        )
        return number

    def forget(self, number: int, cancel: bool) -> None:
        if self._calls.pop(number, None) and cancel:
            self.send(Cancel(number))
        self._close_if_done()

    async def ask(self, topic: str, *arguments: Any) -> Any:
        """None if the replica does not say."""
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
        """It takes no more requests, and closes once those that it has are answered."""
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
            case _:
                self._pass_on(getattr(message, "call", -1), message)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for answer in self._questions.values():
            if not answer.done():
                answer.set_result(None)
        calls, self._calls = self._calls, {}
        self._owner.on_lost(list(calls.values()))

    def _pass_on(self, number: int, message: Message) -> None:
        if pending := self._calls.get(number):
            part = messages.to_outcome(message)
            if isinstance(part, Busy):
                self.forget(number, cancel=False)
                self.refusal = part.message
                self._full_at, self._full_until = len(self._calls), time.monotonic() + _FULL_S
                self._owner.on_refused(pending, part)
            else:
                pending.put(part)

    def _close_if_done(self) -> None:
        if self._is_retired and not self._calls:
            self.close()
