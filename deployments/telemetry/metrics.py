"""What rehost and a model's own code measure."""

import asyncio
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ...handlers.metrics import Kind, Metrics, QueueMetrics
from .series import Series
from .traffic import Traffic

log = logging.getLogger("rehost")

_SECONDS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
_SIZES = [1, 2, 4, 8, 16, 32, 64]
_FLUSH_S = 0.25
# An observation costs about as much as a small model's request, so a busy model is sampled.
_SAMPLES_PER_FLUSH = 10
MAX_USER_SERIES = 1000


class RequestCounts:
    """Requests by model and status, added up here and passed on a few times a second."""

    def __init__(self, forward: Callable[[str, int, int], bool] | None = None) -> None:
        """`forward` may take a count, and says whether it did."""
        self._forward = forward
        self._series = Series(
            "counter", "rehost_requests", "Answered requests.", ("model", "status")
        )
        self._counts: Counter[tuple[str, int]] = Counter()

    def add(self, model: str, status: int, count: int = 1) -> None:
        if not self._counts:
            asyncio.get_running_loop().call_later(_FLUSH_S, self.flush)
        self._counts[model, status] += count

    def flush(self) -> None:
        for (model, status), count in self._counts.items():
            if not (self._forward and self._forward(model, status, count)):
                self._series.record(count, {"model": model, "status": str(status)})
        self._counts.clear()


class ModelMetrics(QueueMetrics):
    def __init__(self, model: str) -> None:
        self._model, self._tags = model, {"model": model}
        self.traffic = Traffic()
        self._requests = RequestCounts()
        self._stages = Series(
            "histogram",
            "rehost_stage_seconds",
            "Time in each stage of a request.",
            ("model", "stage"),
            _SECONDS,
        )
        self._batches = Series(
            "histogram", "rehost_batch_size", "Requests in a batch.", ("model",), _SIZES
        )
        self._queue = Series(
            "gauge", "rehost_queue_depth", "Requests waiting or running.", ("model",)
        )
        self._load = Series("gauge", "rehost_load_seconds", "Time that loading took.", ("model",))
        self._timings: list[dict[str, float]] = []
        self._sizes: list[int] = []

    def answered(self, status: int, seconds: dict[str, float] | None = None) -> None:
        self.count(status, 1)
        if seconds:
            self._flush_later()
            self._timings.append(seconds)

    def count(self, status: int, count: int) -> None:
        self._requests.add(self._model, status, count)
        self.traffic.count(status, count)

    def batch(self, size: int) -> None:
        self._flush_later()
        self._sizes.append(size)

    def gauges(self, queue_depth: int, load_seconds: float) -> None:
        self._queue.record(queue_depth, self._tags)
        self._load.record(load_seconds, self._tags)

    def flush(self) -> None:
        self._requests.flush()
        timings, self._timings = self._timings, []
        sizes, self._sizes = self._sizes, []
        for size in _sample(sizes):
            self._batches.record(size, self._tags)
        for stages in _sample(timings):
            self.traffic.time(sum(stages.values()))
            for stage, seconds in stages.items():
                self._stages.record(seconds, {"model": self._model, "stage": stage})

    def _flush_later(self) -> None:
        if not (self._timings or self._sizes):
            asyncio.get_running_loop().call_later(_FLUSH_S, self.flush)


def _sample(values: list[Any]) -> list[Any]:
    return values[:: math.ceil(len(values) / _SAMPLES_PER_FLUSH) or 1]


class UserMetrics(Metrics):
    """Figures from a model's own code, under a bound on how many series it may create."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._metrics: dict[tuple[Any, ...], Series] = {}
        self._series: set[tuple[Any, ...]] = set()
        self._warned = False

    def record(self, kind: Kind, name: str, value: float, tags: Mapping[str, str]) -> None:
        labels = {_label(key): str(tag)[:200] for key, tag in tags.items()} | {"model": self._model}
        key = (kind, f"user_{_identifier(name)}", tuple(sorted(labels)))
        if not self._admits((key, *sorted(labels.items()))):
            return
        if key not in self._metrics:
            self._metrics[key] = _create(*key)
        if kind != "counter" or value > 0:
            self._metrics[key].record(float(value), labels)

    def _admits(self, series: tuple[Any, ...]) -> bool:
        if len(self._series) < MAX_USER_SERIES:
            self._series.add(series)
        elif series not in self._series and not self._warned:
            self._warned = True
            log.warning(
                "The model has %d metric series; further ones are dropped.", MAX_USER_SERIES
            )
        return series in self._series


def _create(kind: Kind, name: str, labels: tuple[str, ...]) -> Series:
    bounds = [step * 10.0**power for power in range(-2, 6) for step in (1, 2.5, 5)]
    return Series(
        kind, name, "From the model's code.", labels, bounds if kind == "histogram" else ()
    )


def _identifier(text: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", str(text), flags=re.ASCII)[:100]


def _label(text: str) -> str:
    """Those that rehost or Prometheus sets get a prefix."""
    name = _identifier(text)
    return f"user_{name}" if name in ("replica", "le") or name.startswith("__") else name
