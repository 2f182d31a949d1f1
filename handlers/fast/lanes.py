"""Runs the two halves of a batch side by side, each on half of the cores.

Threads that share one matrix product wait for each other after every step, and so all stall when
the server's other processes take a core from one.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

# A half with fewer tokens spends its time reading the weights.
_LEAST_TOKENS = 96


def in_halves(
    run: Callable[[list[Item]], list[Result]], items: list[Item], tokens: Sequence[int]
) -> list[Result]:
    halves: tuple[list[int], list[int]] = [], []
    loads = [0, 0]
    for index in sorted(range(len(items)), key=tokens.__getitem__, reverse=True):
        lighter = loads.index(min(loads))
        halves[lighter].append(index)
        loads[lighter] += tokens[index]
    threads = torch.get_num_threads()
    if threads % 2 or min(loads) < max(_LEAST_TOKENS, 0.8 * max(loads)):
        return run(items)
    outcomes = _lanes(threads).map(run, [[items[index] for index in half] for half in halves])
    results = dict(zip(sum(halves, []), sum(outcomes, []), strict=True))
    return [results[index] for index in range(len(items))]


@cache
def _lanes(threads: int) -> ThreadPoolExecutor:
    both_started = threading.Barrier(2)

    def start(_: int) -> None:
        torch.get_num_threads()  # A thread's first use of torch would undo the next line.
        torch.set_num_threads(threads // 2)
        both_started.wait()

    pool = ThreadPoolExecutor(2, thread_name_prefix="lane")
    list(pool.map(start, range(2)))
    torch.set_num_threads(threads)  # The last number set is the one that new threads get.
    return pool
