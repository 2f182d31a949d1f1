"""Metrics that go both to Ray's exporter and to the ingress's `GET /metrics`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import prometheus_client
from ray.util import metrics

from ...handlers.metrics import Kind

# Not a registry, which refuses a name that a script uses with two sets of labels.
_ALL: list[Any] = []
prometheus_client.disable_created_metrics()

_CLASSES = {"counter": "Counter", "gauge": "Gauge", "histogram": "Histogram"}
_METHODS = {"counter": "inc", "gauge": "set", "histogram": "observe"}

Family = tuple[str, str, str, list[tuple[str, dict[str, str], float]]]  # name, text, kind, samples


class Series:
    def __init__(
        self,
        kind: Kind,
        name: str,
        text: str,
        labels: tuple[str, ...],
        bounds: Sequence[float] = (),
    ) -> None:
        self._method, self._labels = _METHODS[kind], labels
        for_ray, own = ({"boundaries": list(bounds)}, {"buckets": bounds}) if bounds else ({}, {})
        self._in_ray = getattr(metrics, _CLASSES[kind])(name, text, tag_keys=labels, **for_ray)
        self._own = getattr(prometheus_client, _CLASSES[kind])(
            name, text, labels, registry=None, **own
        )
        _ALL.append(self._own)

    def record(self, value: float, labels: dict[str, str]) -> None:
        getattr(self._in_ray, self._method)(value, labels)
        getattr(self._own.labels(*map(labels.get, self._labels)), self._method)(value)


def families() -> list[Family]:
    """This process's metrics, as plain data."""
    return [
        (each.name, each.documentation, each.type, [s[:3] for s in each.samples])
        for metric in _ALL
        for each in metric.collect()
    ]


def as_text(
    by_replica: Mapping[str, Iterable[Family]], is_shown: Callable[[str], bool] | None = None
) -> bytes:
    """`is_shown` picks series by their model's or endpoint's name."""
    merged: dict[str, prometheus_client.Metric] = {}
    for replica, found in by_replica.items():
        for name, text, kind, samples in found:
            if is_shown:
                samples = [each for each in samples if is_shown(_owner(each[1]))]
                if not samples:  # A script chooses its metrics' names, so those are hidden too.
                    continue
            family = merged.setdefault(name, prometheus_client.Metric(name, text, kind))
            if family.type == kind:  # Two scripts may use one name for different kinds.
                for sample, labels, value in samples:
                    family.add_sample(sample, {**labels, "replica": replica}, value)
    collector: Any = SimpleNamespace(collect=merged.values)
    return prometheus_client.generate_latest(collector)


def _owner(labels: Mapping[str, str]) -> str:
    """A script may set the label `endpoint`, but not `model`. A canary's is NAME@canary."""
    return (labels.get("model") or labels.get("endpoint", "")).partition("@")[0]
