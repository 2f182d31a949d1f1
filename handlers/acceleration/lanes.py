"""Two lanes for batched calls. A lane is a thread that runs a batch on half of the cores.

Threads that share one matrix product synchronize after every step, so all of them stall when
another process of the server takes a core from one. With two lanes, only one lane stalls.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache

import torch

# With fewer tokens than this, half a batch spends most of its time reading the weights.
_MIN_TOKENS = 64


class CpuLanes:
    def __init__(self) -> None:
        self._threads = torch.get_num_threads()

    def halves(self, tokens: Sequence[int]) -> Sequence[Sequence[int]]:
        halves: list[list[int]] = [[], []]
        loads = [0, 0]
        for index in sorted(range(len(tokens)), key=tokens.__getitem__, reverse=True):
            lighter = loads.index(min(loads))
            halves[lighter].append(index)
            loads[lighter] += tokens[index]
        is_even = min(loads) >= max(_MIN_TOKENS, max(loads) / 2)
        # While other workers are busy, this one has only some of the cores.
        has_cores = self._threads % 2 == 0 and torch.get_num_threads() == self._threads
        return halves if is_even and has_cores else []

    def in_use(self) -> AbstractContextManager[None]:
        """Limits the calling thread to one core, since its idle math threads would spin."""
        return on_one_thread()

    def submit(self, work: Callable[[], None]) -> Future[None]:
        return _pool(self._threads).submit(work)


@contextmanager
def on_one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@lru_cache(maxsize=None)
def _pool(threads: int) -> ThreadPoolExecutor:
    both_started = threading.Barrier(2)

    def start(_: int) -> None:
        torch.get_num_threads()  # A thread's first use of torch would undo the next line.
        torch.set_num_threads(threads // 2)
        both_started.wait()

    pool = ThreadPoolExecutor(2, thread_name_prefix="lane")
    list(pool.map(start, range(2)))
    torch.set_num_threads(threads)  # The last number set is the one that new threads get.
    return pool


os.register_at_fork(after_in_child=_pool.cache_clear)  # Threads do not survive a fork.
