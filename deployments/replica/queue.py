"""A replica's request queue. It owns the deadlines, and hands requests to workers with room."""

import asyncio
import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

from ...configs import ModelArgs
from ...handlers import RequestError, Response
from ...handlers.errors import Busy, Unavailable
from ...handlers.metrics import QueueMetrics
from ...handlers.worker import protocol
from ..requests.pending import Began, Delayed, End, Head, PendingRequest, queue_full, timed_out
from .pace import Pace
from .pool import WorkerPool
from .worker import Call, Worker

# Requests in a batch. The handler splits them further, by its own cap in rows.
DEFAULT_BATCH_SIZE = 64
_MAX_BYTES_AHEAD = 1 << 16
_MAX_WAIT_BEHIND_STREAMS_S = 600

Batcher = Callable[..., Any]  # `serve.batch`


class RequestQueue:
    def __init__(
        self, pool: WorkerPool, args: ModelArgs, cores: int, metrics: QueueMetrics
    ) -> None:
        self._pool, self._args, self._cores, self._metrics = pool, args, cores, metrics
        self._loop = asyncio.get_running_loop()
        self.admitted = 0
        self._batch_size = args.batch.max_size or DEFAULT_BATCH_SIZE
        self._pace = Pace(args.timeout_s)
        self._open: set[Call] = set()
        self._not_begun: set[Call] = set()
        self._unassigned: OrderedDict[Call, None] = OrderedDict()  # in order of arrival
        self._overdue: set[Call] = set()  # past their deadline, behind what may be a hang
        self._dispatch_due = False
        self._room = asyncio.Event()
        self._collect: Callable[[Call], Any] | None = None
        self.last_error: str | None = None
        self.on_depth: Callable[[], None] | None = None  # called when that changes
        pool.listener = self

    @property
    def depth(self) -> int:
        return len(self._open)

    @property
    def waiting(self) -> int:
        return len(self._not_begun)

    def form_batches_with(self, batcher: Batcher) -> None:
        @batcher(
            max_batch_size=self._batch_size,
            batch_wait_timeout_s=self._args.batch.max_wait_ms / 1000,
        )
        async def collect(calls: list[Call]) -> list[None]:
            self._metrics.batch(len(calls))
            self._unassigned.update((call, None) for call in calls if not call.pending.closed)
            self._dispatch()
            # The next batch is formed only when a worker can take it, and so is as full as can be.
            while self._unassigned or not self._workers_with_room():
                self._room.clear()
                await self._room.wait()
            return [None] * len(calls)

        self._collect = collect

    def refuse_if_unable(self) -> None:
        if self._pool.is_down:
            raise self._outage()
        running = sum(worker.threads for worker in self._pool.ready.values()) or 1
        if len(self._open) >= self._args.max_queue + running:
            raise queue_full(self._args.max_queue)
        if self._not_begun and not self._pace.admits(len(self._open) + 1, time.monotonic()):
            raise Busy(self._overload)

    def submit(self, pending: PendingRequest) -> None:
        try:
            self.refuse_if_unable()
        except Unavailable as error:
            self._metrics.answered(error.status)
            pending.fail(error)
        else:
            self.admit(pending)

    def admit(self, pending: PendingRequest) -> None:
        self.admitted += 1
        call = Call(self.admitted, pending)
        if not self._open:
            self._pace.restart(call.arrived_at)
        self._open.add(call)
        if self.on_depth:
            self.on_depth()
        self._not_begun.add(call)
        pending.on_close = partial(self._closed, call)
        pending.set_timeout(self._args.timeout_s, partial(self._deadline_passed, call))
        if self._collect:
            # Its first step queues the call. The rest would need a task, only to wait for None.
            with closing(self._collect(call)) as collecting:
                collecting.send(None)
        else:
            self._unassigned[call] = None
            self._dispatch_soon()

    def on_event(self, worker: Worker, event: protocol.Message, call: Call | None) -> None:
        match event:
            case protocol.Begun() if call:
                self._not_begun.discard(call)
                call.pending.put(Began())
            case protocol.Responded() if call:
                call.seconds = event.seconds
                if event.status < 400:  # A refusal says nothing of the work.
                    self._pace.answered(time.monotonic() - call.begun_at, call.batch)
                if event.streams:
                    call.pending.on_taken = partial(worker.taken, call)
                call.pending.put(Head(_response(event)) if event.streams else _response(event))
            case protocol.Chunk() if call:
                call.pending.put(event.body)
            case protocol.StreamEnded() if call:
                call.pending.put(End(event.error))
                if call.arrived_at < time.monotonic() - self._args.timeout_s:
                    self._restart_deadlines(worker.unanswered)
            case protocol.Finished() if call:
                self._finished(call, event.error)
            case protocol.Room():
                self._dispatch_soon()
            case protocol.Retrying():
                self._allow_for_retry(worker)

    def on_ready(self, replaces_another: bool) -> None:
        if replaces_another:
            self._restart_deadlines()
        self._dispatch()

    def on_taken_back(self, calls: list[Call]) -> None:
        self._put_back(calls)
        self._dispatch_soon()

    def on_lost(self, calls: list[Call], cause: str) -> None:
        """Only what had begun fails: any of those may be the cause, so none is tried again."""
        self.last_error = None
        self._put_back([call for call in calls if not call.begun])
        for call in calls:
            if call.begun:
                call.worker = None
                message = f"The model's process ended before it answered: {cause}."
                call.pending.fail(RequestError(f"{message} The request was not tried again.", 502))
        self._restart_deadlines()
        self._dispatch()

    def on_down(self) -> None:
        self.last_error = None
        for call in list(self._open):
            # The ingress sends a Busy request elsewhere, which one that has begun must not be.
            outage = self._outage()
            call.pending.fail(RequestError(outage.message, 502) if call.begun else outage)

    def _put_back(self, calls: list[Call]) -> None:
        """Each gets its place in the order of arrival again."""
        for call in calls:
            call.worker = None
        waiting = [*self._unassigned, *(call for call in calls if not call.pending.closed)]
        self._unassigned = OrderedDict.fromkeys(sorted(waiting, key=lambda call: call.number))

    def _finished(self, call: Call, error: str | None) -> None:
        call.worker = None
        if call.begun:
            self._pace.finished(time.monotonic())
        self.last_error = error or self.last_error
        if not call.pending.closed:
            call.pending.fail(RequestError("The model gave no answer. Its log has the cause."))
        # The worker was slow, not hung, so these are simply late.
        for overdue in list(self._overdue):
            overdue.pending.fail(timed_out(self._args.timeout_s))
        self._dispatch_soon()

    def _deadline_passed(self, call: Call) -> None:
        now = time.monotonic()
        if not call.begun and self._pool.is_stuck:
            self._overdue.add(call)
            call.pending.put(Delayed())
        elif self._waits_behind_streams(call, now):
            call.pending.put(Delayed())
        else:
            if not call.begun:
                self._pace.note_overload(now)
            call.pending.fail(timed_out(self._args.timeout_s))

    def _waits_behind_streams(self, call: Call, now: float) -> bool:
        """A stream may outlast `timeout_s`, and so may the wait for its worker."""
        if call.pending.status or now - call.arrived_at > _MAX_WAIT_BEHIND_STREAMS_S:
            return False
        if call.worker:
            return call.worker.streams and (call.worker.batched or not call.begun)
        return all(worker.streams for worker in self._pool.ready.values())

    def _allow_for_retry(self, worker: Worker) -> None:
        """Finding a bad item takes time, which those in its batch and behind it get back."""
        since = time.monotonic() - 3 * self._args.timeout_s  # Bad items may keep coming.
        for call in [*worker.unanswered, *self._not_begun]:
            if call.begun or call.arrived_at > since:
                call.pending.put(Delayed())

    def _restart_deadlines(self, begun: Iterable[Call] = ()) -> None:
        """The time that one request cost is not held against those that waited behind it."""
        self._overdue.clear()
        self._pace.restart(time.monotonic())
        for call in sorted([*self._not_begun, *begun], key=lambda call: call.number):
            call.pending.put(Delayed())

    def _closed(self, call: Call, answered: bool) -> None:
        self._open.discard(call)
        self._not_begun.discard(call)
        self._overdue.discard(call)
        self._unassigned.pop(call, None)
        self._metrics.answered(call.pending.status or 499, call.seconds if answered else None)
        if self.on_depth:
            self.on_depth()
        if call.worker and not answered:
            call.worker.cancel(call)

    def _dispatch_soon(self) -> None:
        """After the others that arrived with it, so that a burst is shared out as a whole."""
        if not self._dispatch_due:
            self._dispatch_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        self._room.set()
        if not self._unassigned:
            return
        workers, shares = self._workers_with_room(), {}
        if workers:
            self._refuse_the_late()
        for index, worker in enumerate(workers):
            count = min(self._room_of(worker), len(self._unassigned))
            # A batch that was waited for stays whole, as the user asked.
            if not (worker.batched and self._args.batch.max_wait_ms):
                count = min(count, math.ceil(len(self._unassigned) / (len(workers) - index)))
            if count:
                shares[worker] = [self._unassigned.popitem(last=False)[0] for _ in range(count)]
        if not shares:
            return
        busy = sum(bool(worker.calls) or worker in shares for worker in self._pool.ready.values())
        threads = max(self._cores // busy, 1) if self._pool.shares_cores else None
        for worker, calls in shares.items():
            worker.submit(calls, threads)
        self._pool.note_work()
        # A busy worker may have passed up its share, which another's free threads can take.
        if self._unassigned and any(len(worker.calls) < worker.threads for worker in shares):
            self._dispatch_soon()

    def _refuse_the_late(self) -> None:
        now = time.monotonic()
        while self._unassigned:
            oldest = next(iter(self._unassigned))
            waited_s = self._args.timeout_s - oldest.pending.seconds_left
            if waited_s < self._args.timeout_s * 0.1:  # The usual case, without the estimate.
                return
            if oldest.pending.seconds_left >= self._pace.needed_s(now):
                return
            self._pace.note_overload(now)
            oldest.pending.fail(Unavailable(self._overload))

    def _workers_with_room(self) -> list[Worker]:
        """The least loaded first, and among equals the lowest seat, so that the rest fall idle."""
        seated = [worker for _, worker in sorted(self._pool.ready.items())]
        return sorted(filter(self._room_of, seated), key=lambda worker: len(worker.calls))

    def _room_of(self, worker: Worker) -> int:
        if worker.closed.is_set() or worker.is_leaving or worker.has_calls_to_skip:
            return 0
        if worker.batched:
            size = self._args.batch.max_size or min(self._batch_size, self._pace.batch_limit)
            return int(size) if worker.wants_batch else 0
        free = worker.threads - len(worker.calls)
        # Only its share, or one might wait there while another worker is idle.
        share = len(self._unassigned) // len(self._pool.ready)
        ahead = min(worker.ahead.room(waiting=max(-free, 0)), share)
        upcoming = itertools.islice(self._unassigned, ahead + max(free, 0) if ahead else 0)
        if any(len(call.pending.request.body) >= _MAX_BYTES_AHEAD for call in upcoming):
            ahead = 0
        return max(free, 0) + ahead

    @property
    def _overload(self) -> str:
        return (
            f"The model is overloaded, and could not answer within timeout_s "
            f"({self._args.timeout_s:g} s). Try again shortly, or give it more workers or replicas."
        )

    def _outage(self) -> Busy:
        return Busy(f"The model has no worker. {self._pool.last_fault}")


def _response(event: protocol.Responded) -> Response:
    timing = ", ".join([f"{stage};dur={s * 1000:.2f}" for stage, s in event.seconds.items()])
    headers = [*event.headers, ("server-timing", timing)]
    return Response(event.body, event.content_type, event.status, headers)
