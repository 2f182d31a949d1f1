"""Times a fast path against the stock model, since its gain depends on the processor."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from .lanes import on_one_thread
from .suitability import Unsuited

_TRIALS = 3


@torch.no_grad()
def gain(
    stock: Callable[[], object],
    fast: Callable[[], object],
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """How many times as quick `fast` is. The two take turns, and the best time of each counts."""

    def seconds(work: Callable[[], object]) -> float:
        started = clock()
        work()
        return clock() - started

    of_stock, of_fast = zip(*((seconds(stock), seconds(fast)) for _ in range(_TRIALS)))
    return min(of_stock) / min(of_fast)


def require_gain(stock: Callable[[], object], fast: Callable[[], object]) -> None:
    """Compares the CPU time of one thread, which other work on the machine hardly changes."""
    with on_one_thread():
        found = gain(stock, fast, time.thread_time)
    if found < 1:
        raise Unsuited(f"on this processor its fast path has {found:.2f} of the stock speed")
