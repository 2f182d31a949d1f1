"""Whether a replica could use more workers, and whether its node has room for them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import sub
from pathlib import Path
from typing import BinaryIO

import psutil

from ...sources import cache

Slot = BinaryIO  # a locked file, which holds the slot until it is closed

_WINDOW, _ENOUGH = 5, 4  # samples, and how many of them must find requests waiting
_ADVICE_S = 60
# A worker keeps up if it takes less than this per request, and is busy for less than this share of
# the time. Requests then wait only in bursts, and another worker would slow them.
_QUICK_S, _BUSY_SHARE = 0.001, 0.75
# Below this time per request, the server's own overhead can fill the cores that a worker leaves.
# Another worker then helps only if the node has this many idle cores.
_SHORT_S, _IDLE_CORES = 0.003, 0.5
# All the models of a node share the slots. More than one slot per core lets two busy models grow.
_SLOTS_PER_CORE = 2
_MARGIN = 0.15
_CGROUP, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each cgroup controller (unnamed in v2): the file with the limit, and the statistics that count
# memory that cannot be reclaimed.
_CGROUP_MEMORY = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


class Demand:
    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._waited: deque[bool] = deque(maxlen=_WINDOW)
        self._totals: deque[tuple[float, ...]] = deque(maxlen=_WINDOW)
        self._is_enough = False
        # When requests last waited beside idle cores, and the cores in use then.
        self._last_waste: tuple[float, float] | None = None

    @property
    def is_sustained(self) -> bool:
        return sum(self._waited) >= _ENOUGH and self._waited[-1] and not self._is_enough

    def sample(
        self, requests_wait: bool, pids: Sequence[int], work_s: float, answers: int, now: float
    ) -> None:
        """`work_s` and `answers` are the workers' totals."""
        self._waited.append(requests_wait)
        if not any(self._waited):
            self._totals.clear()
        if not requests_wait:
            return
        could_grow = len(pids) < self._cores
        measured = (_cpu_seconds(pids), psutil.cpu_times().idle) if could_grow else (0, 0)
        self._totals.append((now, *measured, work_s, answers))
        span_s, cpu_s, idle_s, worked_s, count = map(sub, self._totals[-1], self._totals[0])
        if not span_s:
            return
        used = max(cpu_s, 0) / span_s
        keeps_up = worked_s < min(count * _QUICK_S, span_s * len(pids) * _BUSY_SHARE)
        lacks_a_core = worked_s < count * _SHORT_S and idle_s < span_s * _IDLE_CORES
        self._is_enough = keeps_up or lacks_a_core
        # Math threads that fill the cores leave nothing for another worker.
        if self.is_sustained and could_grow and used < self._cores - 0.9:
            self._last_waste = now, used

    def advice(self, now: float) -> str | None:
        if not self._last_waste or now - self._last_waste[0] > _ADVICE_S:
            return None
        return (
            f"Requests wait beside idle cores: the model uses {self._last_waste[1]:.1f} of "
            f"{self._cores}. Set `workers: auto`."
        )


def take_slot(pids: Sequence[int], limit_mb: float | None) -> Slot | None:
    """Reserve a slot on this node for one more worker. Return None if memory or slots run out."""
    held = memory_mb(pids)
    needed = held / max(len(pids), 1)
    if 2 * needed > _free_memory_mb() or (limit_mb and held + needed > limit_mb):
        return None
    folder = cache.folder("slots")
    for number in range(_SLOTS_PER_CORE * len(os.sched_getaffinity(0))):
        slot = (folder / str(number)).open("ab")
        if cache.try_lock(slot.fileno()):
            return slot
        slot.close()
    return None


def memory_mb(pids: Iterable[int]) -> float:
    """Return the total PSS, which counts a page once however many of the processes share it."""
    return _sum_mb(pids, lambda process: process.memory_full_info().pss)


def own_memory_mb(pids: Iterable[int]) -> float:
    """The memory that ending these processes would free."""
    return _sum_mb(pids, lambda process: process.memory_full_info().uss)


def resident_mb(pids: Iterable[int]) -> float:
    return _sum_mb(pids, lambda process: process.memory_info().rss)


def has_spare(megabytes: float) -> bool:
    """Return whether the node keeps a margin if this much more memory is used.

    Ray kills replicas when 95% of a node's memory is in use.
    """
    return _free_memory_mb() - megabytes > _MARGIN * _total_memory_mb()


def with_descendants(pids: Iterable[int]) -> set[int]:
    found = set(pids)
    for pid in list(found):
        with suppress(psutil.Error):
            found.update(child.pid for child in psutil.Process(pid).children(recursive=True))
    return found


def _sum_mb(pids: Iterable[int], size: Callable[[psutil.Process], int]) -> float:
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += size(psutil.Process(pid))
    return total / 2**20


def _cpu_seconds(pids: Sequence[int]) -> float:
    total = 0.0
    for pid in pids:
        with suppress(psutil.Error):
            total += sum(psutil.Process(pid).cpu_times()[:4])
    return total


def _free_memory_mb() -> float:
    left = [limit - taken for limit, taken in _cgroup_limits()]
    return min([psutil.virtual_memory().available, *left]) / 2**20


def _total_memory_mb() -> float:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())]) / 2**20


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit and the use, in bytes, of this process's cgroup and of each one above it."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_MEMORY:
            continue
        (limit_file, counts), own = _CGROUP_MEMORY[controller], Path(path.lstrip("/"))
        for folder in (_CGROUP / controller / each for each in (own, *own.parents)):
            # The cgroup is hidden in a container, or has no limit.
            with suppress(OSError, ValueError):
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                taken = sum(int(usage.get(name, 0)) for name in counts)
                yield int((folder / limit_file).read_text()), taken
