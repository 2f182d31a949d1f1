"""A replica's request queue.

It admits requests, and passes on the workers' events for them. `deadlines` times each admitted
request, `batching` groups them, and `dispatch` picks their worker.
"""

import time
from collections.abc import Callable

from ...configs import ModelArgs
from ...handlers import RequestError
from ...handlers.errors import Busy, Unavailable
from ...handlers.worker import protocol
from ..requests.pending import PendingRequest, queue_full
from ..telemetry.outcomes import Observer
from .batching import Batcher, Batching
from .deadlines import Deadlines, overload_message
from .dispatch import WorkerDispatcher
from .pace import Pace
from .pool import WorkerPool
from .worker import Worker


class RequestQueue:
    def __init__(self, pool: WorkerPool, args: ModelArgs, cores: int, observer: Observer) -> None:
        self._pool, self._args, self._observer = pool, args, observer
        self._pace = Pace(args.timeout_s)
        self._deadlines = Deadlines(pool, self._pace, args.timeout_s)
        self._dispatcher = WorkerDispatcher(pool, self._pace, self._deadlines, args.batch, cores)
        self._batching: Batching | None = None
        self._open: set[PendingRequest] = set()
        self.admitted = 0
        self.last_error: str | None = None
        self.on_depth: Callable[[], None] | None = None  # called when `depth` changes
        pool.listener = self

    @property
    def depth(self) -> int:
        return len(self._open)

    @property
    def waiting(self) -> int:
        return len(self._deadlines.not_begun)

    def form_batches_with(self, batcher: Batcher) -> None:
        wait_s = self._args.batch.max_wait_ms / 1000
        self._batching = Batching(batcher, self._dispatcher, wait_s, self._observer)

    def refuse_if_unable(self) -> None:
        if self._pool.is_down:
            raise self._outage()
        running = sum(worker.threads for worker in self._pool.ready.values()) or 1
        if len(self._open) >= self._args.max_queue + running:
            raise queue_full(self._args.max_queue)
        if self.waiting and not self._pace.admits(len(self._open) + 1, time.monotonic()):
            raise Busy(overload_message(self._args.timeout_s))

    def submit(self, pending: PendingRequest) -> None:
        try:
            self.refuse_if_unable()
        except Unavailable as error:
            pending.fail(error)
            pending.record(self._observer)
        else:
            self.admit(pending)

    def admit(self, pending: PendingRequest) -> None:
        self.admitted += 1
        pending.number, pending.arrived_at = self.admitted, time.monotonic()
        pending.on_close = self._closed
        if not self._open:
            self._pace.restart(pending.arrived_at)
        self._open.add(pending)
        self._observer.admitted(len(self._open))
        if self.on_depth:
            self.on_depth()
        self._deadlines.start(pending)
        (self._batching or self._dispatcher).add(pending)

    def on_event(
        self, worker: Worker, event: protocol.Message, pending: PendingRequest | None
    ) -> None:
        match event:
            case protocol.Begun() if pending:
                self._deadlines.not_begun.discard(pending)
                pending.put(event)
            case protocol.Raised() if pending:
                pending.error, pending.traceback = event.error, event.traceback
                if pending.closed and event.traceback:
                    self._observer.failed_unheard(pending.request.id, event.traceback)
            case protocol.Responded() if pending:
                self._responded(pending, event)
            case protocol.Chunk() if pending:
                pending.put(event)
            case protocol.StreamEnded() if pending:
                pending.put(event)
                if pending.arrived_at < time.monotonic() - self._args.timeout_s:
                    self._deadlines.restart(worker.unanswered)
            case protocol.Finished() if pending:
                self._finished(pending, event.error)
            case protocol.Room():
                self._dispatcher.dispatch_soon()
            case protocol.Retrying():
                self._deadlines.allow_for_retry(worker)

    def on_ready(self, replaces_another: bool) -> None:
        if replaces_another:
            self._deadlines.restart()
        self._dispatcher.dispatch()

    def on_taken_back(self, requests: list[PendingRequest]) -> None:
        self._dispatcher.put_back(requests)
        self._dispatcher.dispatch_soon()

    def on_lost(self, requests: list[PendingRequest], cause: str) -> None:
        """Fail the requests that had begun, since any may be the cause. The rest go elsewhere."""
        self.last_error = None
        self._observer.worker_lost()
        self._dispatcher.put_back([each for each in requests if not each.begun])
        for pending in requests:
            if pending.begun:
                pending.sent_to = None
                message = f"The model's process ended before it answered: {cause}."
                pending.fail(RequestError(f"{message} The request was not tried again.", 502))
        self._deadlines.restart()
        self._dispatcher.dispatch()

    def on_down(self) -> None:
        self.last_error = None
        for pending in list(self._open):
            # The ingress sends a Busy request elsewhere, which must not happen once it has begun.
            outage = self._outage()
            pending.fail(RequestError(outage.message, 502) if pending.begun else outage)

    def _responded(self, pending: PendingRequest, event: protocol.Responded) -> None:
        if event.status < 400:  # A refusal says nothing about how long the work takes.
            self._pace.answered(time.monotonic() - pending.begun_at, pending.batch_size)
            if self._batching:
                self._batching.apply_size_limit()
        timing = ", ".join([f"{stage};dur={s * 1000:.2f}" for stage, s in event.seconds.items()])
        event.headers.append(("server-timing", timing))
        # The ingress does not need the timings.
        pending.stage_seconds, event.seconds = event.seconds, {}
        pending.put(event)

    def _finished(self, pending: PendingRequest, error: str | None) -> None:
        pending.sent_to = None
        if pending.begun:
            self._pace.finished(time.monotonic())
        self.last_error = error or self.last_error
        if not pending.closed:
            pending.fail(RequestError("The model gave no answer. Its log has the cause."))
        self._deadlines.fail_overdue()
        self._dispatcher.dispatch_soon()

    def _closed(self, pending: PendingRequest, answered: bool) -> None:
        self._open.discard(pending)
        self._deadlines.remove(pending)
        self._dispatcher.remove(pending)
        if self._batching:
            self._batching.remove(pending)
        pending.record(self._observer)
        if self.on_depth:
            self.on_depth()

    def _outage(self) -> Busy:
        return Busy(f"The model has no worker. {self._pool.last_fault}")
