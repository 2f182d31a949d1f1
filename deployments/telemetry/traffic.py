"""A model's request rate, errors and latency over the last minute, for people to read."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

WINDOW_S = 60
_LATENCIES_A_SECOND = 20


@dataclass
class _Second:
    at: int
    requests: int = 0
    errors: int = 0
    latencies: list[float] = field(default_factory=list)


class Traffic:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._since = clock, clock()
        self._seconds: deque[_Second] = deque(maxlen=WINDOW_S)

    def count(self, status: int, count: int) -> None:
        second = self._current()
        second.requests += count
        if status >= 500:
            second.errors += count

    def time(self, seconds: float) -> None:
        latencies = self._current().latencies
        if len(latencies) < _LATENCIES_A_SECOND:
            latencies.append(seconds)

    def report(self) -> dict[str, Any]:
        now = self._clock()
        recent = [second for second in self._seconds if second.at > now - WINDOW_S]
        return {
            "rate": sum(each.requests for each in recent)
            / min(max(now - self._since, 1), WINDOW_S),
            "errors": sum(each.errors for each in recent),
            "latencies": [latency for each in recent for latency in each.latencies],
        }

    def _current(self) -> _Second:
        now = int(self._clock())
        if not self._seconds or self._seconds[-1].at != now:
            self._seconds.append(_Second(now))
        return self._seconds[-1]


def summary(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of all of a model's replicas."""
    latencies = sorted(latency for report in reports for latency in report["latencies"])

    def quantile_ms(share: float) -> float | None:
        return round(latencies[int(len(latencies) * share)] * 1000, 2) if latencies else None

    return {
        "requestsPerSecond": round(sum(report["rate"] for report in reports), 2),
        "errors": sum(report["errors"] for report in reports),
        "medianMs": quantile_ms(0.5),
        "p99Ms": quantile_ms(0.99),
    }
