"""Prometheus metrics, exported by Ray."""

import asyncio
import logging
import re
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ray.util import metrics

from ..handlers.metrics import Kind, Metrics
from ..handlers.timing import Stages

log = logging.getLogger("rehost")

_SECONDS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
_FLUSH_S = 0.25
# An observation costs about as much as a small model's request, so a busy model is sampled.
_TIMINGS_PER_FLUSH = 25
MAX_USER_SERIES = 1000


class RequestCounts:
    """Requests by model and status, added up here and handed to Ray a few times a second."""

    def __init__(self) -> None:
        self._counter = metrics.Counter(
            "rehost_requests", "Answered requests.", ("model", "status")
        )
        self._counts: Counter[tuple[str, int]] = Counter()

    def add(self, model: str, status: int) -> None:
        if not self._counts:
            asyncio.get_running_loop().call_later(_FLUSH_S, self._flush)
        self._counts[model, status] += 1

    def _flush(self) -> None:
        for (model, status), count in self._counts.items():
            self._counter.inc(count, {"model": model, "status": str(status)})
        self._counts.clear()


class ModelMetrics:
    def __init__(self, model: str) -> None:
        self._model, self._tags = model, {"model": model}
        self._requests = RequestCounts()
        self._stages = metrics.Histogram(
            "rehost_stage_seconds", "Time in each stage of a request.", _SECONDS, ("model", "stage")
        )
        self._batches = metrics.Histogram(
            "rehost_batch_size",
            "Requests collected together.",
            [1, 2, 4, 8, 16, 32, 64],
            ("model",),
        )
        self._queue = metrics.Gauge(
            "rehost_queue_depth", "Requests waiting or running.", ("model",)
        )
        self._load = metrics.Gauge("rehost_load_seconds", "Time that loading took.", ("model",))
        self._timings: list[Stages] = []

    def answered(self, status: int, stages: Stages | None = None) -> None:
        self._requests.add(self._model, status)
        if stages:
            if not self._timings:
                asyncio.get_running_loop().call_later(_FLUSH_S, self._flush)
            self._timings.append(stages)

    def batch(self, size: int) -> None:
        self._batches.observe(size, self._tags)

    def gauges(self, queue_depth: int, load_seconds: float) -> None:
        self._queue.set(queue_depth, self._tags)
        self._load.set(load_seconds, self._tags)

    def _flush(self) -> None:
        timings, self._timings = self._timings, []
        for stages in timings[:: -(-len(timings) // _TIMINGS_PER_FLUSH)]:
            for stage, seconds in stages.seconds.items():
                self._stages.observe(seconds, {"model": self._model, "stage": stage})


class UserMetrics(Metrics):
    """Figures from a model's own code, under a bound on how many series it may create."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._metrics: dict[tuple[Any, ...], Any] = {}
        self._series: set[tuple[Any, ...]] = set()
        self._lock = threading.Lock()
        self._warned = False

    def record(self, kind: Kind, name: str, value: float, tags: Mapping[str, str]) -> None:
        labels = {_identifier(key): str(tag)[:200] for key, tag in tags.items()} | {
            "model": self._model
        }
        key = (kind, f"user_{_identifier(name)}", tuple(sorted(labels)))
        with self._lock:
            if not self._admits((key, *sorted(labels.items()))):
                return
            if key not in self._metrics:
                self._metrics[key] = _create(*key)
        metric = self._metrics[key]
        if kind == "counter" and value > 0:
            metric.inc(float(value), labels)
        elif kind != "counter":
            (metric.set if kind == "gauge" else metric.observe)(float(value), labels)

    def _admits(self, series: tuple[Any, ...]) -> bool:
        if len(self._series) < MAX_USER_SERIES:
            self._series.add(series)
        elif series not in self._series and not self._warned:
            self._warned = True
            log.warning(
                "The model has %d metric series; further ones are dropped.", MAX_USER_SERIES
            )
        return series in self._series


def _create(kind: Kind, name: str, labels: tuple[str, ...]) -> Any:
    if kind == "histogram":
        bounds = [step * 10.0**power for power in range(-2, 6) for step in (1, 2.5, 5)]
        return metrics.Histogram(name, boundaries=bounds, tag_keys=labels)
    return (metrics.Counter if kind == "counter" else metrics.Gauge)(name, tag_keys=labels)


def _identifier(text: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", str(text), flags=re.ASCII)[:100]
