"""`context.metrics`, whose values become Ray's metrics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from ...metrics import Kind, Metrics
from .partial import Partial


@dataclass
class CachedMetric(Partial):
    metrics: Metrics
    metric_name: str
    unit: str
    dimension_names: Sequence[str]
    metric_type: Any

    def add_or_update(
        self, value: float, dimension_values: Sequence[Any] = (), request_id: str = ""
    ) -> None:
        tags = dict(zip(self.dimension_names, map(str, dimension_values)))
        self.metrics.record(_kind(self.metric_type), self.metric_name, value, tags)

    def update(self, value: float, request_id: str = "", dimensions: Sequence[Any] = ()) -> None:
        self.dimension_names = [each.name for each in dimensions]
        self.add_or_update(value, [each.value for each in dimensions])


class MetricsStore(Partial):
    def __init__(self, metrics: Metrics, model_name: str) -> None:
        self._metrics, self.model_name = metrics, model_name
        # Handlers set this for a log format that rehost does not write.
        self.request_ids: Any = None
        self._cached: dict[str, CachedMetric] = {}

    def add_metric_to_cache(
        self,
        metric_name: str,
        unit: str = "",
        dimension_names: Sequence[str] = (),
        metric_type: Any = "counter",
    ) -> CachedMetric:
        made = CachedMetric(self._metrics, metric_name, unit, list(dimension_names), metric_type)
        self._cached[f"{_kind(metric_type)}:{metric_name}"] = made
        return made

    def get_metric(self, metric_name: str, metric_type: Any = "counter") -> CachedMetric:
        """Return a metric, creating it if needed: it may be one from the old metrics.yaml."""
        known = self._cached.get(f"{_kind(metric_type)}:{metric_name}")
        return known or self.add_metric_to_cache(metric_name, metric_type=metric_type)

    def cache_keys(self) -> list[str]:
        return list(self._cached)

    def set_request_ids(self, request_ids: Any) -> None:
        self.request_ids = request_ids

    def _add(self, kind: Kind, name: str, value: Any, *rest: Any, **options: Any) -> None:
        dimensions = options.get("dimensions") or next((r for r in rest if isinstance(r, list)), [])
        tags = {str(each.name): str(each.value) for each in dimensions}
        # Multi Model Server's add_error takes the error's text, which counts as one error.
        count = 1 if isinstance(value, str) else value
        self._metrics.record(_kind(options.get("metric_type", kind)), name, count, tags)

    add_counter = add_error = partialmethod(_add, "counter")
    add_time = partialmethod(_add, "histogram")
    add_metric = add_size = add_percent = partialmethod(_add, "gauge")


def _kind(metric_type: Any) -> Any:
    return str(getattr(metric_type, "value", metric_type)).lower()
