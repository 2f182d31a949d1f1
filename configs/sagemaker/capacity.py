"""Turns instance counts and Application Auto Scaling's targets into a model's `replicas`."""

from collections.abc import Mapping, Sequence
from typing import Any

from .resources import Described

Bounds = Mapping[str, tuple[int, int]]
Policies = Mapping[str, Mapping[str, Any]]  # extra keys for `replicas`, by resource id


def bounds(scalable_targets: Sequence[Described]) -> Bounds:
    """Return the minimum and maximum capacity of each scalable target, by resource id.

    An id has the form endpoint/NAME/variant/NAME or inference-component/NAME.
    """
    return {
        each["ResourceId"]: (each["MinCapacity"], each["MaxCapacity"])
        for each in scalable_targets
        if each["ScalableDimension"].endswith(("InstanceCount", "CopyCount"))
    }


def variant_id(endpoint: str, variant: str) -> str:
    """Return the variant's resource id in Application Auto Scaling."""
    return f"endpoint/{endpoint}/variant/{variant}"


def replicas(
    count: int, bounds: tuple[int, int] | None, policy: Mapping[str, Any] | None = None
) -> int | dict[str, Any]:
    if not bounds or bounds[1] < 1:
        return count or {"min": 0, "max": 1}
    least, most = bounds
    initial = {"initial": count} if max(least, 1) < count <= most else {}
    return least if least == most else {"min": least, "max": most, **initial, **(policy or {})}
