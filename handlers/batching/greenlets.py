"""A greenlet in which compiled code can safely take a backtrace."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, starmap
from typing import Any

from greenlet import greenlet

# torch records 64 frames of the C stack in each error that it raises.
_FRAMES = 80


class PaddedGreenlet(greenlet):
    """Runs its function on top of many frames of the C stack that are its own.

    Beyond a greenlet's own frames lie those of the code that started it, which are overwritten once
    the greenlet has paused. A backtrace that reads them crashes the process.
    """

    def __init__(self, run: Callable[..., object]) -> None:
        super().__init__(partial(_run_padded, run))


def _run_padded(run: Callable[..., object], *values: Any) -> object:
    calling: Iterator[object] = starmap(run, [values])
    # Every switch copies the frames, and those of `islice` are small. A deep nest of `filter` would
    # not do: CPython frees it in deferred parts, which is unsafe across a switch.
    for _ in range(_FRAMES):
        calling = islice(calling, 1)
    return next(calling)
