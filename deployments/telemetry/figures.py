"""The statistics of one revision over a span of time. Any two `Figures` can be added together."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

# A latency is counted in a bucket, whose upper bound is 7% above that of the one before.
_BUCKETS_PER_DOUBLING = 10
_SHORTEST_S = 1e-4

STAGES = "ingress", "queue", "decode", "model", "encode", "stream"
STATES = "failed", "loading", "ready", "idle"  # the worst first
# The gauges that a replica samples. Their sums are divided by the number of samples.
REPLICA_GAUGES = "queueDepth", "workers", "memoryMb", "gpuMemoryMb", "gpuPercent"


@dataclass
class Figures:
    statuses: Counter[int] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)  # by bucket
    # Microseconds by stage, other counts, and the sums of the readings of gauges and states.
    sums: Counter[str] = field(default_factory=Counter)

    def __bool__(self) -> bool:
        return bool(self.statuses or self.sums)

    @property
    def requests(self) -> int:
        return self.statuses.total()

    @property
    def errors(self) -> int:
        return sum(count for status, count in self.statuses.items() if status >= 500)

    def add(self, other: "Figures") -> None:
        self.statuses.update(other.statuses)
        self.latencies.update(other.latencies)
        self.sums.update(other.sums)

    def add_latencies(self, seconds: Iterable[float]) -> None:
        self.latencies.update(
            math.ceil(math.log2(each / _SHORTEST_S) * _BUCKETS_PER_DOUBLING)
            if each > _SHORTEST_S
            else 0
            for each in seconds
        )

    def latency_s(self, share: float) -> float | None:
        """Return the latency at this quantile, or None if no request was timed."""
        left = share * self.latencies.total()
        for bucket, count in sorted(self.latencies.items()):
            if (left := left - count) <= 0:
                return _SHORTEST_S * 2 ** (bucket / _BUCKETS_PER_DOUBLING)
        return None

    def as_data(self) -> list[Any]:
        """Convert to JSON data. Latencies become the first bucket's number and a list of counts."""
        first, last = min(self.latencies, default=0), max(self.latencies, default=-1)
        counts = [self.latencies[bucket] for bucket in range(first, last + 1)]
        return [list(self.statuses.items()), first, counts, dict(self.sums)]

    @classmethod
    def of_data(cls, data: list[Any]) -> Self:
        statuses, first, counts, sums = data
        latencies = {bucket: count for bucket, count in enumerate(counts, first) if count}
        return cls(Counter(dict(statuses)), Counter(latencies), Counter(sums))

    def traffic(self, seconds: float) -> dict[str, Any]:
        """Summarize the requests for the API. `seconds` is the length of the span."""
        shares = {"medianMs": 0.5, "p90Ms": 0.9, "p99Ms": 0.99}
        latencies = {name: self.latency_s(share) for name, share in shares.items()}
        return {
            "requests": self.requests,
            "requestsPerSecond": round(self.requests / seconds, 3),
            "errors": self.errors,
            "statuses": {str(status): count for status, count in sorted(self.statuses.items())},
            **{name: each and round(each * 1000, 2) for name, each in latencies.items()},
        }

    def details(self, readings: int) -> dict[str, Any]:
        """Means, and the worst state. `readings` is how often the gauges were read in the span."""
        sums, timed = self.sums, self.latencies.total()
        gauges = ("replicas", "wantedReplicas", *REPLICA_GAUGES)
        return {
            "stageMs": {k: round(sums[k] / timed / 1000, 3) for k in STAGES if timed and sums[k]},
            "batchSize": round(sums["batched"] / sums["batches"], 2) if sums["batches"] else None,
            "workerRestarts": sums["restarts"],
            "state": next((each for each in STATES if sums[each]), None),
            **{k: round(sums[k] / readings, 2) if readings and k in sums else None for k in gauges},
        }


def total(parts: Iterable[Figures]) -> Figures:
    found = Figures()
    for each in parts:
        found.add(each)
    return found
