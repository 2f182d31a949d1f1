"""The replica's side of one worker: submit, cancel, and the events that come back."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ...handlers import Request
from ...handlers.errors import RequestError, summary
from ...handlers.jobs import Job
from ...handlers.worker import protocol
from ...handlers.worker.placement import Placement
from ...handlers.worker.protocol import Message
from ..requests.pending import PendingRequest
from .ahead import TAKEN_BACK_AFTER_S, SendAhead
from .hangs import HangWatch
from .launcher import WorkerProcess

log = logging.getLogger("rehost")

# A placeholder for a request that was taken back, until the worker reports that it skipped it.
_TAKEN_BACK = PendingRequest(Request(b""))
_TAKEN_BACK.abandon()


class Worker(asyncio.Protocol):
    def __init__(
        self,
        process: WorkerProcess,
        placement: Placement,
        timeout_s: float,
        on_event: Callable[["Worker", Message, PendingRequest | None], None],
    ) -> None:
        self.process, self._placement, self._on_event = process, placement, on_event
        self.requests: dict[int, PendingRequest] = {}  # by number, until the worker has finished
        self.loaded: asyncio.Future[protocol.Ready | protocol.LoadFailed | None] = asyncio.Future()
        self.closed = asyncio.Event()
        self.fault: str | None = None  # why the worker was abandoned, as a phrase that follows "it"
        self.answered, self.started_at = 0, round(time.time())
        self.work_s = 0.0  # the total time spent on answered requests
        self.idle_since = time.monotonic()
        self.batched, self.threads = False, 1
        self.ahead = SendAhead()
        self.is_leaving = False
        self.stop_s = 0.0
        self.description: dict[str, Any] = {}  # set only if the description changes after the load
        self._timeout_s = timeout_s
        self._hangs = HangWatch(timeout_s, batched=False)
        self._decoder = protocol.Decoder()
        self._batches_sent = self._batches_with_room = 0
        self._transport: Any = None
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def wants_batch(self) -> bool:
        return not self.requests or self._batches_with_room == self._batches_sent

    @property
    def has_requests_to_skip(self) -> bool:
        """Whether the worker has yet to skip requests that were taken back.

        Those are always its latest requests. It gets no new ones until then, since the old ones
        would use the new ones' permits.
        """
        return bool(self.requests) and next(reversed(self.requests.values())) is _TAKEN_BACK

    @property
    def is_stuck(self) -> bool:
        """Whether the worker is held up by work that nobody waits for, which may be a hang."""
        running = [each for each in self.requests.values() if each.begun]
        unwanted = sum(each.closed for each in running)
        return bool(self.requests) and (not running or unwanted >= self.threads)

    @property
    def streams(self) -> bool:
        return any(each.unread is not None and not each.closed for each in self.requests.values())

    @property
    def unanswered(self) -> list[PendingRequest]:
        return [each for each in self.requests.values() if each.begun and not each.status]

    def submit(self, requests: Sequence[PendingRequest], threads: int | None) -> None:
        now, messages = time.monotonic(), []
        for pending in requests:
            self.requests[pending.number] = pending
            pending.sent_to, pending.sent_at = self, now
            pending.batch_size = len(requests) if self.batched else 1
            self._hangs.submitted(pending.number, now)
            messages.append(
                protocol.Submit.of(
                    pending.number,
                    pending.request,
                    queued_s=now - pending.arrived_at,
                    threads=threads,
                    ends_batch=pending is requests[-1],
                )
            )
        self._batches_sent += 1
        if not self.batched:
            self.process.permits.give(len(requests))
        self._send(*messages)

    def release(self, pending: PendingRequest, answered: bool) -> None:
        if not answered:
            pending.unread = None
            self._send(protocol.Cancel(pending.number))

    def acknowledge(self, pending: PendingRequest, weight: int) -> None:
        if pending.unread is not None:
            pending.unread -= weight
        self._send(protocol.Taken(pending.number, weight))

    def take_back_if_late(self, now: float) -> list[PendingRequest]:
        """Take back and return the requests that were sent ahead and have waited too long."""
        waiting, taken = list(self.requests.values())[self.threads :], []
        if self.batched or self.has_requests_to_skip or not waiting:
            return []
        is_late = now - waiting[0].sent_at > TAKEN_BACK_AFTER_S
        while is_late and waiting and self.process.permits.take():
            taken.append(pending := waiting.pop())
            # The worker still owes a `Finished` for each, and is hung if that does not come.
            self.requests[pending.number] = _TAKEN_BACK
        return taken

    def stop(self) -> None:
        self._send(protocol.Stop())

    def give_up(self, fault: str | None = None) -> None:
        """Stop using the worker. The pool, which waits for `closed`, then ends the process."""
        self.fault = self.fault or fault
        self.closed.set()
        if not self.loaded.done():
            self.loaded.set_result(None)
        if self._transport:
            self._transport.pause_reading()

    def disconnect(self) -> None:
        """Read the last messages and close the connection. Call this once the process has ended."""
        self._read_the_rest()
        (self._transport.abort if self._transport else self.process.connection.close)()

    def give_up_if_hung(self, now: float) -> None:
        for number, pending in self.requests.items():
            if (pending.unread or 0) >= protocol.STREAM_WINDOW:  # The stream waits for its reader.
                self._hangs.progressed(number, now)
        if self._hangs.is_hung(now):
            self.give_up(f"made no progress for timeout_s ({self._timeout_s:g} s), and was killed")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._read_the_rest()
        self._transport = None
        self.give_up()

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        for message in self._decoder.feed(data):
            number = getattr(message, "call", -1)
            if pending := self.requests.get(number):
                self._note_progress(message, number, pending, now)
            else:
                self._note_worker_event(message, now)
            self._on_event(self, message, pending)

    def _read_the_rest(self) -> None:
        """Read the last answers and `Begun`s, which a pause or a failed write leaves unread."""
        with suppress(OSError):
            while self._transport and (data := self.process.connection.recv(1 << 16)):
                self.data_received(data)

    def _note_progress(
        self, message: Message, number: int, pending: PendingRequest, now: float
    ) -> None:
        if isinstance(message, protocol.Finished):
            del self.requests[number]
            self._hangs.finished(number, now)
            self.idle_since = now
            return
        self._hangs.progressed(number, now)
        if isinstance(message, protocol.Begun):
            # Set this even on a closed request, for `is_stuck`.
            pending.begun, pending.begun_at = True, now
        elif isinstance(message, protocol.Chunk) and pending.unread is not None:
            pending.unread += protocol.weight(message.body)
        elif isinstance(message, protocol.Responded):
            if message.streams and not pending.closed:
                pending.unread = 0
            self.answered += 1
            work_s = sum(message.seconds.values()) - message.seconds["queue"]
            self.work_s += work_s / pending.batch_size
            self.ahead.answered(None if message.streams else work_s)

    def _note_worker_event(self, message: Message, now: float) -> None:
        match message:
            case protocol.Progress():
                self._hangs.progressed(None, now)
            case protocol.Retrying():
                self._hangs.progressed(None, now)
                for pending in self.unanswered:
                    pending.begun_at = now
            case protocol.Room():
                self._batches_with_room = message.batches
            case protocol.Metric():
                self._record(message)
            case protocol.Described():
                self.description = message.description
            case protocol.JobQuestion():
                task = asyncio.create_task(self._answer(message))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            case protocol.Broken():
                self.give_up(f"ended because {message.reason}")
            case protocol.Ready() | protocol.LoadFailed() if not self.loaded.done():
                if isinstance(message, protocol.Ready):
                    self.batched, self.threads = message.batched, message.threads
                    self.stop_s = message.stop_s
                    self._hangs = HangWatch(self._timeout_s, message.batched)
                    self.idle_since = now
                self.loaded.set_result(message)

    def _record(self, metric: protocol.Metric) -> None:
        try:
            self._placement.metrics.record(metric.kind, metric.name, metric.value, metric.tags)
        except Exception as error:
            log.warning("The metric %r cannot be recorded: %s", metric.name, summary(error))

    async def _answer(self, asked: protocol.JobQuestion) -> None:
        argument = Job(**asked.argument) if asked.method == "start" else asked.argument
        answer = protocol.JobAnswer(asked.question)
        try:
            status = await asyncio.to_thread(getattr(self._placement.jobs, asked.method), argument)
            answer.status = status and asdict(status)
        except Exception as error:
            answer.error = error.message if isinstance(error, RequestError) else summary(error)
        self._send(answer)

    def _send(self, *messages: Message) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.writelines(protocol.encode(messages))
