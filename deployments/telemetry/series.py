"""Metrics that go both to Ray's exporter and to the ingress's `GET /metrics`."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import prometheus_client
from prometheus_client.utils import floatToGoString
from ray.util import metrics

from ...handlers.metrics import Kind

# This is not a Prometheus registry, which would refuse a name that has two sets of labels.
_ALL: list["Series"] = []
_FOR_RAY = {"counter": "inc", "gauge": "set"}
# An observation costs Ray about as much as a small model's request, so Ray gets only a sample.
_SAMPLES_FOR_RAY = 10

Sample = tuple[str, dict[str, str], float]
Family = tuple[str, str, str, list[Sample]]  # name, help text, kind, samples


class Series:
    def __init__(
        self,
        kind: Kind,
        name: str,
        text: str,
        labels: tuple[str, ...],
        bounds: Sequence[float] = (),
    ) -> None:
        self._kind, self._text, self._labels, self._bounds = kind, text, labels, bounds
        self._name = name.removesuffix("_total") if kind == "counter" else name
        options = {"boundaries": list(bounds)} if bounds else {}
        self._in_ray = getattr(metrics, kind.title())(name, text, tag_keys=labels, **options)
        # By the labels' values. A histogram's list has the count up to each bound, and the sum.
        self._values: dict[tuple[str, ...], list[float]] = {}
        _ALL.append(self)

    def record(self, value: float, labels: dict[str, str]) -> None:
        if self._kind == "histogram":
            self.observe([value], labels)
            return
        getattr(self._in_ray, _FOR_RAY[self._kind])(value, labels)
        held = self._held(labels, 1)
        held[0] = value + (held[0] if self._kind == "counter" else 0)

    def observe(self, values: Sequence[float], labels: dict[str, str]) -> None:
        """Add many observations at once, which is much cheaper than adding them one by one."""
        if not values:
            return
        held, ordered = self._held(labels, len(self._bounds) + 2), sorted(values)
        for index, bound in enumerate((*self._bounds, math.inf)):
            held[index] += bisect_right(ordered, bound)
        held[-1] += sum(ordered)
        for value in values[:: math.ceil(len(values) / _SAMPLES_FOR_RAY)]:
            self._in_ray.observe(value, labels)

    def family(self) -> Family:
        name, samples = self._name, []
        for key, held in self._values.items():
            labels = dict(zip(self._labels, key, strict=True))
            if self._kind == "histogram":
                bounds = map(floatToGoString, (*self._bounds, math.inf))
                buckets = zip(bounds, held, strict=False)
                samples += [(f"{name}_bucket", labels | {"le": le}, n) for le, n in buckets]
                samples += [(f"{name}_count", labels, held[-2]), (f"{name}_sum", labels, held[-1])]
            else:
                samples.append((name + "_total" * (self._kind == "counter"), labels, held[0]))
        return name, self._text, self._kind, samples

    def _held(self, labels: dict[str, str], size: int) -> list[float]:
        return self._values.setdefault(tuple(labels[each] for each in self._labels), [0.0] * size)


def families() -> list[Family]:
    """This process's metrics, as plain data."""
    return [each.family() for each in _ALL]


def as_text(
    by_replica: Mapping[str, Iterable[Family]], is_shown: Callable[[str], bool] | None = None
) -> bytes:
    """Render the metrics in Prometheus's text format.

    The server's own metrics are under the replica "". `is_shown` picks series by their model or
    endpoint.
    """
    merged: dict[str, prometheus_client.Metric] = {}
    for replica, found in by_replica.items():
        own = {"replica": replica} if replica else {}
        for name, text, kind, samples in found:
            if is_shown:
                samples = [each for each in samples if is_shown(_owner(each[1]))]
                if not samples:  # A script chooses its metrics' names, so those are hidden too.
                    continue
            family = merged.setdefault(name, prometheus_client.Metric(name, text, kind))
            if family.type == kind:  # Two scripts may use one name for different kinds.
                for sample, labels, value in samples:
                    family.add_sample(sample, labels | own, value)
    collector: Any = SimpleNamespace(collect=merged.values)
    return prometheus_client.generate_latest(collector)


def _owner(labels: Mapping[str, str]) -> str:
    """Return the model or endpoint that a series belongs to, without any @canary suffix.

    `model` takes precedence, since a script can set the label `endpoint` but not `model`.
    """
    return (labels.get("model") or labels.get("endpoint", "")).partition("@")[0]
