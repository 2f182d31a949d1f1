"""Keeps a replica's workers running: it replaces those that end, and adds more on demand."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ...configs import LoadError, ModelArgs
from ...handlers import secrets
from ...handlers.errors import reason
from ...handlers.worker import protocol
from ...handlers.worker.placement import Placement
from ...sources import cache
from ..requests.pending import PendingRequest
from .launcher import Launcher, died_loading, ending
from .sizing import Demand, Slot, take_slot
from .worker import Worker

log = logging.getLogger("rehost")

TICK_S = 0.1
IDLE_S = 30  # An added worker is stopped after being idle this long.
_STEADY_S = 30  # A worker that lived this long did not fail at its start.
_MAX_PAUSE_S = 30
# If the only worker's restart is delayed this long, requests are refused instead of queued.
_REFUSING_PAUSE_S = 4


class Listener(Protocol):
    @property
    def waiting(self) -> int:
        """How many requests have not begun."""
        ...

    def on_event(
        self, worker: Worker, event: protocol.Message, pending: PendingRequest | None
    ) -> None: ...

    def on_ready(self, replaces_another: bool) -> None: ...

    def on_taken_back(self, requests: list[PendingRequest]) -> None: ...

    def on_lost(self, requests: list[PendingRequest], cause: str) -> None: ...

    def on_down(self) -> None: ...


def pause_s(failures: int) -> float:
    """Return the restart backoff: none after one bad request, and long for a broken model."""
    return 0 if failures < 3 else min(2 ** min(failures - 5, 10), _MAX_PAUSE_S)


class WorkerPool:
    """Keeps each worker in a numbered seat.

    The first seats are permanent, and `workers: auto` adds and removes the others.
    """

    listener: Listener

    def __init__(self, launcher: Launcher, args: ModelArgs, placement: Placement) -> None:
        self._launcher, self._args, self._placement = launcher, args, placement
        self.is_auto = args.workers == "auto"
        # Whether cores are divided by load, instead of in fixed shares.
        self.shares_cores = self.is_auto
        self._permanent = 1 if args.workers == "auto" else args.workers
        self.most = placement.threads if self.is_auto else self._permanent
        self.ready: dict[int, Worker] = {}  # by seat
        self.demand = Demand(placement.threads)
        self.restarts = self.failed_loads = 0
        self.last_fault: str | None = None
        self._seats: dict[int, asyncio.Task[None]] = {}
        self._failing: set[int] = set()  # seats that no worker will fill soon
        self._all_workers: set[Worker] = set()
        self._grow_after = 0.0
        self._busy = asyncio.Event()
        self._ticker: asyncio.Task[None] | None = None

    @property
    def is_down(self) -> bool:
        return not self.ready and len(self._failing) == self._permanent

    @property
    def is_stuck(self) -> bool:
        """Whether no worker can take a request until one finishes unwanted work or is replaced."""
        return all(worker.is_stuck for worker in self.ready.values())

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._all_workers]

    async def start(self) -> protocol.Ready:
        """Raises `LoadError` unless every permanent worker loads."""
        # One worker loads first, so that what its script downloads is there for the others.
        first = await self._load()
        others = [asyncio.create_task(self._load()) for _ in range(self._permanent - 1)]
        try:
            loaded = [first, *await asyncio.gather(*others)]
        finally:
            for task in others:
                task.cancel()
        for seat, (worker, _) in enumerate(loaded):
            self.ready[seat] = worker
            self._seats[seat] = asyncio.create_task(self._keep_filled(seat, worker))
        self._ticker = asyncio.create_task(self._tick())
        return first[1]

    def resize(self, workers: int) -> None:
        """Set a fixed number of workers. Surplus workers first answer their requests."""
        self.is_auto, self.shares_cores = False, True
        self._permanent = self.most = workers
        self._failing &= set(range(workers))
        for seat in range(workers):
            if seat not in self._seats:
                self._seats[seat] = asyncio.create_task(self._keep_filled(seat, None))
        self._busy.set()

    def note_work(self) -> None:
        self._busy.set()

    async def close(self) -> None:
        for task in filter(None, [self._ticker, *self._seats.values()]):
            task.cancel()
        self._ticker = None
        await asyncio.gather(*self._seats.values(), return_exceptions=True)
        self.ready.clear()
        await asyncio.gather(*map(self._stop, list(self._all_workers)))
        await self._launcher.close()

    async def _load(self) -> tuple[Worker, protocol.Ready]:
        removed: set[Path] = set()
        while True:
            try:
                return await self._load_once()
            except (LoadError, OSError) as error:
                await asyncio.to_thread(cache.make_room_after, error, removed)

    async def _load_once(self) -> tuple[Worker, protocol.Ready]:
        worker, limit_s = None, self._args.load_timeout_s
        try:
            async with asyncio.timeout(limit_s):
                process = await self._launcher.start()
                worker = Worker(
                    process, self._placement, self._args.timeout_s, self.listener.on_event
                )
                self._all_workers.add(worker)
                loop = asyncio.get_running_loop()
                await loop.create_unix_connection(lambda: worker, sock=process.connection)
                outcome = await worker.loaded
        except TimeoutError:
            if worker:
                await self._end(worker)
            raise LoadError(
                f"Loading took longer than load_timeout_s ({limit_s:g} s). Raise it."
            ) from None
        if isinstance(outcome, protocol.Ready):
            return worker, outcome
        code = await self._end(worker)
        raise LoadError(outcome.reason) if outcome else died_loading(code, process.output)

    async def _end(self, worker: Worker) -> int | None:
        if worker not in self._all_workers:
            return None
        self._all_workers.remove(worker)
        code = await self._launcher.end(worker.process)
        worker.disconnect()
        return code

    async def _stop(self, worker: Worker) -> None:
        worker.stop()
        with suppress(TimeoutError):
            await asyncio.wait_for(worker.closed.wait(), worker.stop_s)
        await self._end(worker)

    async def _until_lost(self, seat: int, worker: Worker) -> None:
        await worker.closed.wait()
        was_serving = self.ready.pop(seat, None)
        code = await self._end(worker)
        if was_serving:
            cause = f"it {worker.fault or ending(code)}"
            self._report(f"A worker was lost: {cause}.")
            self.restarts += 1
            self.listener.on_lost(list(worker.requests.values()), cause)

    async def _keep_filled(self, seat: int, worker: Worker | None) -> None:
        failures = 0
        while True:
            if worker is None:
                if seat >= self._permanent:
                    del self._seats[seat]
                    return
                is_replacement = bool(failures)
                worker, failures = await self._replacement(seat, failures)
                if worker is None:
                    continue
                self._failing.discard(seat)
                self.ready[seat] = worker
                self.listener.on_ready(replaces_another=is_replacement)
                self._busy.set()
            since = time.monotonic()
            await self._until_lost(seat, worker)
            # A worker that served others before one request ended it is not failing.
            crashed_on_request = worker.answered and any(
                each.begun for each in worker.requests.values()
            )
            failures = (
                1 if crashed_on_request or time.monotonic() - since > _STEADY_S else failures + 1
            )
            if self._placement.job:  # Do not restart a job's worker. The job reassigns its batch.
                self._fail(seat)
                return
            worker = None

    async def _replacement(self, seat: int, failures: int) -> tuple[Worker | None, int]:
        """Load a worker with backoff, and return it with the number of failures in a row.

        The worker is None if the seat is no longer wanted.
        """
        cause = self.last_fault
        while seat < self._permanent:
            if pause := pause_s(failures):
                self._report(f"{cause} After {failures} failures in a row, it waits {pause:g} s.")
                if pause >= _REFUSING_PAUSE_S:
                    self._fail(seat)
                await asyncio.sleep(pause)
            try:
                worker, _ = await self._load()
            except Exception as error:
                cause = f"A worker cannot be restarted: {reason(error).rstrip('.')}."
                self._report(cause)
                self._fail(seat)
                self.failed_loads += 1
                failures = max(failures + 1, 4)
            else:
                self.failed_loads = 0
                return worker, failures
        return None, 0

    def _fail(self, seat: int) -> None:
        if seat < self._permanent:
            self._failing.add(seat)
        if self.is_down:
            self.listener.on_down()

    def _report(self, fault: str) -> None:
        log.error("%s", fault)
        self.last_fault = secrets.for_caller(fault)

    async def _tick(self) -> None:
        while await self._busy.wait():
            await asyncio.sleep(TICK_S)
            now, workers = time.monotonic(), list(self.ready.values())
            for worker in workers:
                worker.give_up_if_hung(now)
                if requests := worker.take_back_if_late(now):
                    self.listener.on_taken_back(requests)
            all_busy = bool(workers) and all(worker.requests for worker in workers)
            waiting = self.listener.waiting if all_busy else 0
            pids, answers = [w.process.pid for w in workers], sum(w.answered for w in workers)
            self.demand.sample(bool(waiting), pids, sum(w.work_s for w in workers), answers, now)
            self._shrink(now)
            if self.is_auto:
                self._grow(waiting, now)
            if len(self._seats) == self._permanent and not any(w.requests for w in workers):
                self._busy.clear()

    def _shrink(self, now: float) -> None:
        for seat, worker in list(self.ready.items()):
            is_idle = not worker.requests and (now - worker.idle_since > IDLE_S or not self.is_auto)
            # A worker leaves only once another is ready to take its place.
            worker.is_leaving = seat >= self.most and min(self.ready) < self.most
            if is_idle and (worker.is_leaving or (self.is_auto and seat >= self._permanent)):
                del self.ready[seat]
                worker.stop()
                asyncio.get_running_loop().call_later(worker.stop_s, worker.give_up)
                log.info("An idle worker is given back, which leaves %d.", len(self.ready))

    def _grow(self, waiting: int, now: float) -> None:
        if not self.demand.is_sustained or now < self._grow_after:
            return
        # The pool at most doubles at a time, since loading takes cores too.
        wanted = min(self.most, len(self.ready) + min(len(self.ready), waiting))
        free = [seat for seat in range(self.most) if seat not in self._seats]
        for seat in free[: max(wanted - len(self._seats), 0)]:
            slot = take_slot(self.pids, self._args.memory_mb)
            if slot is None:
                self._grow_after = now + 1
                return
            self._seats[seat] = asyncio.create_task(self._add(seat, slot))

    async def _add(self, seat: int, slot: Slot) -> None:
        try:
            with slot:
                self.ready[seat], _ = await self._load()
                log.info("Requests are waiting, so there are now %d workers.", len(self.ready))
                self.listener.on_ready(replaces_another=False)
                await self._until_lost(seat, self.ready[seat])
        except Exception as error:
            self._report(f"A further worker cannot be loaded: {reason(error)}")
            self._grow_after = time.monotonic() + _MAX_PAUSE_S
        finally:
            del self._seats[seat]
            # A resize has made this seat permanent meanwhile.
            if seat < self._permanent and self._ticker:
                self.resize(self._permanent)
            if self.is_down:
                self.listener.on_down()
