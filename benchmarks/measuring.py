"""One timed run against one server, with every answer checked."""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import psutil

from . import dialects, load
from .servers import Server
from .workloads import Row

TOLERANCE = 1e-4
# A virtual machine's host can take half of the cores for a minute, from whichever server is up.
_MOST_STOLEN, _TRIES = 0.04, 4
# A transformer's second worker loads slowly beside a busy first. A quick model may never get one.
_GROWING_S, _GROWING_QUICK_S = 25, 8


class WrongAnswer(Exception):
    pass


def same(found: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        return isinstance(found, dict) and same(sorted(found.items()), sorted(expected.items()))
    if isinstance(expected, list | tuple):
        return len(found) == len(expected) and all(map(same, found, expected))
    return abs(found - expected) <= TOLERANCE if isinstance(expected, float) else found == expected


def measure(server: Server, row: Row, share: float = 1) -> dict[str, float]:
    """The first run that the host left in peace, or else the least disturbed."""
    runs = [_run(server, row, share)]
    while runs[-1]["stolen"] > _MOST_STOLEN and len(runs) < _TRIES:
        runs.append(_run(server, row, share))
    return min(runs, key=lambda run: run["stolen"])


def _stolen_s() -> float:
    return getattr(psutil.cpu_times(), "steal", 0) / (psutil.cpu_count() or 1)


def _run(server: Server, row: Row, share: float) -> dict[str, float]:
    calls = server.calls(max(int(row.requests * share), row.callers), row.variant)
    before = _stolen_s()
    outcomes, seconds = load.run(server.port, calls, row.callers)
    stolen = (_stolen_s() - before) / seconds
    answers = row.workload.answers
    for index, outcome in enumerate(outcomes):
        if outcome.status != 200 or not same(
            dialects.answer(server.name, row.variant, row.workload, outcome.body),
            answers[index % len(answers)],
        ):
            raise WrongAnswer(
                f"{server.name} answered {index} wrongly: {outcome.status} {outcome.body[:300]}"
            )
    latencies = sorted(outcome.seconds * 1000 for outcome in outcomes)
    return {
        "per_s": len(calls) / seconds,
        "median_ms": statistics.median(latencies),
        "p99_ms": latencies[int(len(latencies) * 0.99)],
        "stolen": stolen,
    }


def warm_up(server: Server, row: Row, least_s: float = 2) -> None:
    """Long enough for Java to compile its hot paths, and for `workers: auto` to add its workers."""
    started = time.monotonic()
    calls = itertools.cycle(server.calls(row.requests, row.variant))

    def wanted_s() -> float:
        if row.callers > 1 and server.may_add_workers(row.variant):
            return _GROWING_S if row.workload.hub_model else _GROWING_QUICK_S
        return least_s

    def until_warm() -> Iterator[load.Call]:
        """One unbroken load, since bursts bring on no worker."""
        while (now := time.monotonic()) - started < wanted_s():
            while time.monotonic() < now + 1:
                yield next(calls)

    load.run(server.port, until_warm(), row.callers)
    if row.callers > 1:
        server.note_workers(row.variant)
