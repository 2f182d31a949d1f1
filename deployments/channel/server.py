"""A replica's end of the channel. It accepts only peers that send its secret."""

import asyncio
import hmac
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from ...handlers import RequestError
from ...handlers.errors import Busy, Unavailable, summary
from ...handlers.worker.protocol import Cancel, Message, Submit, Taken
from ..requests.budget import Budget, Hold
from ..requests.pending import Part, PendingRequest, is_last
from .connection import Connection
from .messages import Address, Answer, BacklogShare, Draining, Failed, Heartbeat, Load, Question

log = logging.getLogger("rehost")

_GREETING_S = 5
_LOAD_EVERY_S = 0.05
# How long to wait after `Draining` for requests that were already on their way.
_LATE_ARRIVALS_S = 2
# How long a replica expects a lost ingress to come back. The ingress may have been deleted.
_INGRESS_RETURNS_S = 600

Topics = Mapping[str, Callable[..., Awaitable[Any]]]


class Queue(Protocol):
    on_depth: Callable[[], None] | None

    @property
    def depth(self) -> int: ...

    def refuse_if_unable(self) -> None: ...

    def admit(self, pending: PendingRequest) -> None: ...


class ChannelServer:
    def __init__(self, queue: Queue, budget: Budget, topics: Topics) -> None:
        self.queue, self.budget, self.topics = queue, budget, topics
        self.secret = secrets.token_hex(16)
        self.peers: set[_Peer] = set()
        self._loop = asyncio.get_running_loop()
        self._load_is_due = False
        self.ingress_seen_at = -math.inf
        self.is_draining = False
        queue.on_depth = self._tell_load_soon

    @property
    def backlog(self) -> float:
        """The number of requests that wait in the ingress, for autoscaling.

        While no ingress responds, callers may be waiting unseen. The value is then a small
        fraction, which keeps the model from scaling to zero.
        """
        is_cut_off = all(peer.is_silent for peer in self.peers)
        is_expected = time.monotonic() - self.ingress_seen_at < _INGRESS_RETURNS_S
        return sum(peer.backlog for peer in self.peers) or 0.01 * (is_cut_off and is_expected)

    async def listen(self, host: str) -> Address:
        self._server = await self._loop.create_server(lambda: _Peer(self), host, 0)
        return Address(host, self._server.sockets[0].getsockname()[1], self.secret)

    async def drain(self) -> None:
        """Stop accepting connections, and return once every request on the channel is answered."""
        self.is_draining = True
        self._server.close()
        await asyncio.gather(*[peer.drain() for peer in self.peers])

    def _tell_load_soon(self) -> None:
        if not self._load_is_due:
            self._load_is_due = True
            self._loop.call_later(_LOAD_EVERY_S, self._tell_load)

    def _tell_load(self) -> None:
        self._load_is_due = False
        for peer in self.peers:
            peer.tell_load()


class _Peer(Connection):
    def __init__(self, server: ChannelServer) -> None:
        super().__init__()
        self._server = server
        self.backlog = 0.0
        self._offered = b""
        self._requests: dict[int, PendingRequest] = {}
        self._others: int | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._greeting_timer = self._loop.call_later(_GREETING_S, self.close)

    def tell_load(self) -> None:
        others = self._server.queue.depth - len(self._requests)
        if others != self._others:
            self._others = others
            self.send(Load(others))

    async def drain(self) -> None:
        """Wait for the ingress to close the connection.

        If it does not, close it once it is idle.
        """
        self.send(Draining())
        while not self.closed.is_set():
            # Closing right after the last reply could reset the connection before the reply is
            # read.
            was_idle = not self._requests
            with suppress(TimeoutError):
                await asyncio.wait_for(self.closed.wait(), _LATE_ARRIVALS_S)
            if was_idle and not self._requests:
                self.close()

    def data_received(self, data: bytes) -> None:
        secret = self._server.secret.encode()
        if missing := len(secret) - len(self._offered):
            self._offered, data = self._offered + data[:missing], data[missing:]
            # `drain` would not wait for the requests of a peer that joins after it began.
            if hmac.compare_digest(self._offered, secret) and not self._server.is_draining:
                self._greeting_timer.cancel()
                self._server.peers.add(self)
                self.tell_load()
                self.beat()
            elif len(self._offered) == len(secret):
                self.close()
        if self in self._server.peers:
            super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._server.peers.discard(self)
        for number in list(self._requests):
            self._forget(number).abandon()

    def on_message(self, message: Message) -> None:
        match message:
            case Submit():
                self._submit(message)
            case Cancel() if message.call in self._requests:
                pending = self._forget(message.call)
                pending.is_recorded_elsewhere = message.is_recorded
                pending.abandon()
            case Taken() if message.call in self._requests:
                self._requests[message.call].acknowledge(message.weight)
            case Heartbeat():
                self._server.ingress_seen_at = time.monotonic()
            case BacklogShare():
                self.backlog = message.share
            case Question():
                task = self._loop.create_task(self._answer(message))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def _submit(self, sent: Submit) -> None:
        hold = Hold(self._server.budget)
        try:
            self._server.queue.refuse_if_unable()
            hold.take_for_body(len(sent.body))
        except Unavailable as error:
            self.send(Failed.of(sent.call, Busy(error.message)))
            return
        pending = PendingRequest(sent.as_request(), hold, forward=partial(self._forward, sent.call))
        pending.key, pending.called, pending.ingress_s = sent.key, sent.called, sent.queued_s
        self._requests[sent.call] = pending
        self._server.queue.admit(pending)

    def _forward(self, number: int, part: Part) -> None:
        if isinstance(part, RequestError):
            self.send(Failed.of(number, part))
        else:
            part.call = number  # The ingress and the worker know the request by different numbers.
            self.send(part)
        if is_last(part):
            self._forget(number)

    def _forget(self, number: int) -> PendingRequest:
        pending = self._requests.pop(number)
        if pending.hold:
            pending.hold.release()
        return pending

    async def _answer(self, question: Question) -> None:
        value = None
        try:
            value = await self._server.topics[question.topic](*question.arguments)
        except Exception as error:
            log.warning("The ingress cannot be told the %s: %s", question.topic, summary(error))
        self.send(Answer(question.call, value))
