"""The Prometheus metrics of rehost's own figures, and of a model's own code."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from ...handlers.metrics import Kind, Metrics
from .series import Series

log = logging.getLogger("rehost")

MAX_USER_SERIES = 1000

_SECONDS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]
_SIZES = [1, 2, 4, 8, 16, 32, 64]
_MODEL = "model", "revision"
# By name: the kind, the help text, the labels and a histogram's bounds.
_OWN: dict[str, Any] = {
    "requests": ("counter", "Requests that have ended.", (*_MODEL, "status")),
    "request_seconds": ("histogram", "The whole time of a request.", _MODEL, _SECONDS),
    "stage_seconds": ("histogram", "Time in each stage.", (*_MODEL, "stage"), _SECONDS),
    "batch_size": ("histogram", "Requests in a batch.", _MODEL, _SIZES),
    "worker_restarts": ("counter", "Workers that were lost and replaced.", _MODEL),
    "queue_depth": ("gauge", "Requests waiting or running.", ("model",)),
    "load_seconds": ("gauge", "Time that loading took.", ("model",)),
    "workers": ("gauge", "Workers that are ready.", ("model",)),
    "memory_bytes": ("gauge", "Memory of a replica and its workers.", ("model",)),
    "gpu_memory_bytes": ("gauge", "GPU memory of a replica's workers.", ("model",)),
    "gpu_utilization_ratio": ("gauge", "Use of a replica's GPUs, by any process.", ("model",)),
    "endpoint_request_seconds": ("histogram", "A request's whole time.", ("endpoint",), _SECONDS),
    "unknown_name_requests": ("counter", "Requests for a name that does not exist.", ()),
}
# By a gauge's name in the figures: its metric, and the factor to that metric's unit.
_GAUGES = {
    "queueDepth": ("queue_depth", 1),
    "loadSeconds": ("load_seconds", 1),
    "workers": ("workers", 1),
    "memoryMb": ("memory_bytes", 2**20),
    "gpuMemoryMb": ("gpu_memory_bytes", 2**20),
    "gpuPercent": ("gpu_utilization_ratio", 0.01),
}


@cache
def own(name: str) -> Series:
    kind, *rest = _OWN[name]
    return Series(kind, f"rehost_{name}", *rest)


class Exporter:
    """Exports the figures of a model or an endpoint as metrics."""

    def __init__(self, name: str, kind: str = "model") -> None:
        self.name, self._kind = name, kind

    def export(
        self,
        revision: int | None,
        statuses: Mapping[int, int],
        seconds: Sequence[float],
        by_stage: Mapping[str, Sequence[float]],
        batch_sizes: Sequence[int],
    ) -> None:
        if self._kind == "endpoint":  # `Counts` exports an endpoint's request counts, by variant.
            own("endpoint_request_seconds").observe(seconds, {"endpoint": self.name})
            return
        labels = self._labels(revision)
        for status, count in statuses.items():
            own("requests").record(count, labels | {"status": str(status)})
        own("request_seconds").observe(seconds, labels)
        own("batch_size").observe(batch_sizes, labels)
        for stage, each in by_stage.items():
            own("stage_seconds").observe(each, labels | {"stage": stage})

    def restarted(self, revision: int | None) -> None:
        own("worker_restarts").record(1, self._labels(revision))

    def gauges(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            metric, factor = _GAUGES[name]
            own(metric).record(value * factor, {"model": self.name})

    def _labels(self, revision: int | None) -> dict[str, str]:
        return {"model": self.name, "revision": str(revision or "")}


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
    """Make a valid label name. Names that rehost or Prometheus reserve get a prefix."""
    name = _identifier(text)
    return f"user_{name}" if name in ("replica", "le") or name.startswith("__") else name
