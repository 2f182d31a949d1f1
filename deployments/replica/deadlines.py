"""Enforces `timeout_s` in a replica, without counting delays that another request caused."""

import time
from collections.abc import Iterable

from ...handlers.errors import Unavailable
from ..requests.pending import PendingRequest, timed_out
from .pace import Pace
from .pool import WorkerPool
from .worker import Worker

_MAX_WAIT_BEHIND_STREAMS_S = 600


class Deadlines:
    def __init__(self, pool: WorkerPool, pace: Pace, timeout_s: float) -> None:
        self._pool, self._pace, self._timeout_s = pool, pace, timeout_s
        self.not_begun: set[PendingRequest] = set()
        # Past their deadline, but waiting behind a possible hang.
        self._overdue: set[PendingRequest] = set()

    def start(self, pending: PendingRequest) -> None:
        self.not_begun.add(pending)
        pending.set_timeout(self._timeout_s, self._passed)

    def remove(self, pending: PendingRequest) -> None:
        self.not_begun.discard(pending)
        self._overdue.discard(pending)

    def restart(self, begun: Iterable[PendingRequest] = ()) -> None:
        """Give a full timeout again to all that waited behind a crash, a hang or a long stream."""
        self._overdue.clear()
        self._pace.restart(time.monotonic())
        for pending in sorted([*self.not_begun, *begun], key=lambda each: each.number):
            pending.restart_timeout()

    def allow_for_retry(self, worker: Worker) -> None:
        """Restart the timeouts of requests in or behind a batch that is retried for a bad item."""
        # Limit the extension, since bad items may keep coming.
        since = time.monotonic() - 3 * self._timeout_s
        for pending in [*worker.unanswered, *self.not_begun]:
            if pending.begun or pending.arrived_at > since:
                pending.restart_timeout()

    def fail_overdue(self) -> None:
        """Time out the overdue requests.

        A worker has just finished one, so it was slow and not hung.
        """
        for pending in list(self._overdue):
            pending.fail(timed_out(self._timeout_s))

    def refuse_if_too_late(self, pending: PendingRequest) -> bool:
        """Fail a request that could not finish in time if it began now. Return whether it did."""
        now, left_s = time.monotonic(), pending.seconds_left
        # Most requests have hardly waited, and the first test spares them the estimate.
        if left_s > self._timeout_s * 0.9 or left_s >= self._pace.needed_s(now):
            return False
        self._pace.note_overload(now)
        pending.fail(Unavailable(overload_message(self._timeout_s)))
        return True

    def _passed(self, pending: PendingRequest) -> None:
        now = time.monotonic()
        if not pending.begun and self._pool.is_stuck:
            self._overdue.add(pending)
            pending.restart_timeout()
        elif self._waits_behind_streams(pending, now):
            pending.restart_timeout()
        else:
            if not pending.begun:
                self._pace.note_overload(now)
            pending.fail(timed_out(self._timeout_s))

    def _waits_behind_streams(self, pending: PendingRequest, now: float) -> bool:
        """Return whether the request waits behind a stream, which may outlast `timeout_s`."""
        if pending.status or now - pending.arrived_at > _MAX_WAIT_BEHIND_STREAMS_S:
            return False
        if isinstance(worker := pending.sent_to, Worker):
            return worker.streams and (worker.batched or not pending.begun)
        return all(worker.streams for worker in self._pool.ready.values())


def overload_message(timeout_s: float) -> str:
    return (
        f"The model is overloaded, and could not answer within timeout_s ({timeout_s:g} s). "
        "Try again shortly, or give it more workers or replicas."
    )
