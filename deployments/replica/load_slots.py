"""Limits how many archives load at once, without letting those that hang hold up the rest."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..requests.background import blocking, spawn
from . import sizing
from .pool import WorkerPool

# The limit protects memory, so a load whose memory has not grown for this long frees its slot.
STALLED_AFTER_S = 3.0
_GROWTH_MB = 1


class Load:
    def __init__(self) -> None:
        self.pool: WorkerPool | None = None
        self.has_room = False  # whether other archives have been unloaded to make room for it
        self.has_stalled = False

    def follow(self, pool: WorkerPool) -> None:
        self.pool = pool


class LoadSlots:
    def __init__(self, count: int, patience_s: float) -> None:
        """`patience_s` is the stall limit while a load is still downloading or installing."""
        self._free, self._patience_s = asyncio.Semaphore(count), patience_s
        self._active: set[Load] = set()

    @property
    def starting(self) -> int:
        """The number of loads for which room has been made, and which have not finished."""
        return sum(load.has_room for load in self._active)

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[Load]:
        await self._free.acquire()
        self._active.add(load := Load())
        watching = spawn(self._release_when_stalled(load))
        try:
            yield load
        finally:
            watching.cancel()
            self._release(load)

    def _release(self, load: Load) -> None:
        if load in self._active:
            self._active.remove(load)
            self._free.release()

    async def _release_when_stalled(self, load: Load) -> None:
        most_mb, grew_at, limit_s = 0.0, time.monotonic(), self._patience_s
        while time.monotonic() - grew_at < limit_s:
            await asyncio.sleep(STALLED_AFTER_S / 6)
            used_mb = await blocking(_resident_mb, load.pool.pids if load.pool else [])
            if used_mb > most_mb + _GROWTH_MB:
                most_mb, grew_at, limit_s = used_mb, time.monotonic(), STALLED_AFTER_S
        load.has_stalled = True
        self._release(load)


def _resident_mb(pids: list[int]) -> float:
    return sizing.resident_mb(sizing.with_descendants(pids))
