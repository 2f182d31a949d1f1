"""Hands waiting requests to the workers that have room, in order of arrival."""

import asyncio
import itertools
import math
from collections import OrderedDict

from ...configs.model import Batch
from ..requests.pending import PendingRequest
from .deadlines import Deadlines
from .pace import Pace
from .pool import WorkerPool
from .worker import Worker

# The number of requests in a batch. The handler may split a batch by its own limit on rows.
_DEFAULT_BATCH_SIZE = 64
# A body this large is never sent ahead to a busy worker.
_MAX_BYTES_AHEAD = 1 << 16


class WorkerDispatcher:
    def __init__(
        self, pool: WorkerPool, pace: Pace, deadlines: Deadlines, batch: Batch, cores: int
    ) -> None:
        self._pool, self._pace, self._deadlines = pool, pace, deadlines
        self._batch, self._cores = batch, cores
        self._unassigned: OrderedDict[PendingRequest, None] = OrderedDict()
        self._formed_size = 0  # the size of the `@serve.batch` batch being sent, or 0
        self._is_due = False
        self._room_changed = asyncio.Event()

    @property
    def max_batch_size(self) -> int:
        return self._batch.max_size or int(min(_DEFAULT_BATCH_SIZE, self._pace.batch_limit))

    def add(self, pending: PendingRequest) -> None:
        self._unassigned[pending] = None
        self.dispatch_soon()

    async def send_batch(self, batch: list[PendingRequest]) -> None:
        """Give the whole batch to one worker, and return when any worker has room.

        The next batch is formed only then, so it is as full as it can be.
        """
        self._formed_size = len(batch)
        self._unassigned.update((pending, None) for pending in batch if not pending.closed)
        self.dispatch()
        while self._unassigned or not self._workers_with_room():
            self._room_changed.clear()
            await self._room_changed.wait()
        self._formed_size = 0

    def remove(self, pending: PendingRequest) -> None:
        self._unassigned.pop(pending, None)

    def put_back(self, requests: list[PendingRequest]) -> None:
        """Requeue requests that a worker did not begin, in their original order of arrival."""
        for pending in requests:
            pending.sent_to = None
        waiting = [*self._unassigned, *(each for each in requests if not each.closed)]
        self._unassigned = OrderedDict.fromkeys(sorted(waiting, key=lambda each: each.number))

    def dispatch_soon(self) -> None:
        """Dispatch after this turn of the event loop, so that a burst is shared out as a whole."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self.dispatch)

    def dispatch(self) -> None:
        self._is_due = False
        self._room_changed.set()
        if not (self._unassigned and (shares := self._take_shares())):
            return
        busy = sum(bool(each.requests) or each in shares for each in self._pool.ready.values())
        threads = max(self._cores // busy, 1) if self._pool.shares_cores else None
        for worker, requests in shares.items():
            worker.submit(requests, threads)
        self._pool.note_work()
        # A busy worker may have left part of its share, which another worker's free threads can
        # take.
        if self._unassigned and any(len(each.requests) < each.threads for each in shares):
            self.dispatch_soon()

    def _take_shares(self) -> dict[Worker, list[PendingRequest]]:
        if not (workers := self._workers_with_room()):
            return {}
        while self._unassigned and self._deadlines.refuse_if_too_late(next(iter(self._unassigned))):
            pass  # A refused request closes, which removes it.
        shares = {}
        for index, worker in enumerate(workers):
            count = min(self._room_of(worker), len(self._unassigned))
            stays_whole = worker.batched and (self._formed_size or self._batch.max_wait_ms)
            if not stays_whole:
                count = min(count, math.ceil(len(self._unassigned) / (len(workers) - index)))
            if count:
                shares[worker] = [self._unassigned.popitem(last=False)[0] for _ in range(count)]
        return shares

    def _workers_with_room(self) -> list[Worker]:
        """Return the workers with room, least loaded first.

        Ties go to the lowest seat, so that extra workers become idle and can be stopped.
        """
        seated = [worker for _, worker in sorted(self._pool.ready.items())]
        return sorted(filter(self._room_of, seated), key=lambda worker: len(worker.requests))

    def _room_of(self, worker: Worker) -> int:
        if worker.closed.is_set() or worker.is_leaving or worker.has_requests_to_skip:
            return 0
        if worker.batched:
            return max(self.max_batch_size, self._formed_size) if worker.wants_batch else 0
        free = worker.threads - len(worker.requests)
        # Send ahead only the worker's share, or a request might wait there while another worker
        # idles.
        share = len(self._unassigned) // len(self._pool.ready)
        ahead = min(worker.ahead.room(waiting=max(-free, 0)), share)
        upcoming = itertools.islice(self._unassigned, ahead + max(free, 0) if ahead else 0)
        if any(len(pending.request.body) >= _MAX_BYTES_AHEAD for pending in upcoming):
            ahead = 0
        return max(free, 0) + ahead
