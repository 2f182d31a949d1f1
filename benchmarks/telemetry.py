"""What the figures, the request log and the console cost."""

import argparse
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from rehost.deployments.telemetry import views
from rehost.deployments.telemetry.figures import STAGES, Figures
from rehost.deployments.telemetry.history import (
    DAY_S,
    FINEST_S,
    KEPT_EVENTS,
    KEPT_S,
    KEPT_UNKNOWN_NAMES,
    History,
)
from rehost.deployments.telemetry.reports import Report, ReportBatch, UnknownName

from . import load
from .servers import Server, Setting
from .workloads import ECHO

CALLERS, CALLS = 64, 20_000


def busy_step(draw: random.Random, seconds: int) -> list[object]:
    """Of a model with 20 requests a second, whose latencies spread widely, and that has errors."""
    figures = Figures()
    figures.add_latencies(draw.lognormvariate(-4, 1) for _ in range(20 * seconds))
    figures.statuses.update({200: 19 * seconds, 400: seconds // 2, 500: 2, 503: draw.randrange(9)})
    gauges = "batches", "batched", "ready", "replicas", "wantedReplicas", "queue", "memoryMb"
    figures.sums.update({each: draw.randrange(10**6) for each in (*STAGES, *gauges, "workers")})
    return figures.as_data()


def fill(history: History, names: list[str], now: int) -> None:
    """Feeds each part of the day in the finest step that is kept of it."""
    draw, at = random.Random(0), now - DAY_S
    samples = {step: [busy_step(draw, step) for _ in range(20)] for step in KEPT_S}
    while at <= now:
        step = min(each for each, kept_s in KEPT_S.items() if now - at <= kept_s)
        reports = [Report("model", name, 1, at, draw.choice(samples[step])) for name in names]
        history.add(ReportBatch("day", at, reports), at)
        history.add_reading({}, at)
        at += step
    # Source code compresses about as a traceback does.
    text = Path(views.__file__).read_text()[:1500]
    for name in names:
        events = [
            {"status": status, "requestId": os.urandom(12).hex(), "error": text[:300]}
            | ({"traceback": text} if status == 500 else {})
            for status in (200, 400, 500) * KEPT_EVENTS
        ]
        history.add(ReportBatch(name, 0, [Report("model", name, 1, now, None, events)]), now)
    unknown = [UnknownName(f"u{n}", 1, now, None, None) for n in range(KEPT_UNKNOWN_NAMES)]
    history.add(ReportBatch("unknown", 0, [], unknown), now)


def median_ms(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def a_day(models: int) -> None:
    names, now = [f"model-{number}" for number in range(models)], int(time.time())
    keys = [("model", name) for name in names]
    before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as folder:
        fill(history := History(Path(folder, "history")), names, now)
        for window_s in KEPT_S.values():
            of_all = median_ms(lambda span=window_s: views.overview(history, keys, span, now))
            of_one = median_ms(lambda span=window_s: views.graphs(history, keys[0], span, now))
            print(f"{window_s // 60} min: the overview {of_all:.0f} ms, one model {of_one:.0f} ms")
        reading = {(key, 1): Figures.of_data(busy_step(random.Random(), FINEST_S)) for key in keys}
        print(f"Adding a step: {median_ms(lambda: history.add_reading(reading, now)):.0f} ms")
        on_disk = sum(each.stat().st_size for each in Path(folder).iterdir())
    grown_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb
    print(f"A day: {on_disk / 1e6:.0f} MB of file, and {grown_kb / 1e3:.0f} MB of memory")


def echo(without: Path, rounds: int) -> None:
    """The two servers take turns, and the one that waits is suspended."""
    rates: dict[str, list[float]] = {"with": [], "without": []}
    with ExitStack() as stack:
        servers = {}
        for label, prefix in ("with", Path(sys.prefix)), ("without", without):
            server = stack.enter_context(Server("rehost", ECHO, Setting(), prefix=prefix))
            load.run(server.port, server.calls(CALLS), CALLERS)
            server.suspend()
            servers[label] = server
        for turn in range(rounds):
            for label, server in list(servers.items())[:: 1 if turn % 2 else -1]:
                server.resume()
                load.run(server.port, server.calls(CALLS // 4), CALLERS)
                outcomes, seconds = load.run(server.port, server.calls(CALLS), CALLERS)
                server.suspend()
                if any(each.status != 200 for each in outcomes):
                    raise RuntimeError("A request failed.")
                rates[label].append(CALLS / seconds)
    ratios = [own / other for own, other in zip(*rates.values(), strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    print(*(f"{statistics.median(each):.0f} a second {label}" for label, each in rates.items()))
    print(f"The ratio of a round: {middle:.3f}, with quartiles of {low:.3f} and {high:.3f}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.telemetry", description=__doc__)
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--against", type=Path, help="Compare an echo with this environment's.")
    given = parser.parse_args()
    if given.against:
        echo(given.against, given.rounds)
    else:
        a_day(given.models)
    return 0


if __name__ == "__main__":
    sys.exit(main())
