"""Translates `compute`, `autoscaling` and `server_side_batching` into rehost's settings."""

from __future__ import annotations

from typing import Any

from .section import Section

_REPLICA_KEYS = ("min_replicas", "max_replicas", "init_replicas")
_DEFAULT_CPU = 0.2


def _sets_replicas(section: Section) -> bool:
    return any(key in section for key in _REPLICA_KEYS)


def settings(
    compute: Section, autoscaling: Section, processes: int, threads: int
) -> dict[str, Any]:
    if compute.get("inf", int):
        raise compute.error("inf", "asks for Inferentia, which rehost cannot run")
    cpus, memory, gpus = (compute.quantity(key) for key in ("cpu", "mem", "gpu"))
    replicas: Any = 1
    if (
        _sets_replicas(compute)
        or _sets_replicas(autoscaling)
        or "target_replica_concurrency" in autoscaling
    ):
        counts = compute if _sets_replicas(compute) else autoscaling
        replicas = _autoscaling(counts, autoscaling, processes * threads)
        # Without a reservation, nothing would stop a hundred replicas from landing on one node.
        cpus = cpus or (_DEFAULT_CPU if replicas["max"] > replicas["min"] else None)
    found = {
        "cpus": cpus,
        "memory_mb": memory and memory / 2**20,
        "gpus": gpus,
        "replicas": replicas,
        "workers": processes,
        "max_queue": autoscaling.count("max_replica_concurrency"),
    }
    return {key: value for key, value in found.items() if value}


def batch(batching: Section) -> dict[str, Any]:
    size = batching.require("max_batch_size", int)
    if not 2 <= size <= 1024:
        raise batching.error("max_batch_size", "must be between 2 and 1024")
    interval = batching.seconds("batch_interval")
    if interval is None:
        interval = batching.get("batch_interval_seconds", float)
    if interval is None:
        raise batching.error("batch_interval", "is required")
    return {"max_size": size, "max_wait_ms": interval * 1000}


def _autoscaling(counts: Section, section: Section, concurrency: int) -> dict[str, Any]:
    least = counts.count("min_replicas", 0)
    least = 1 if least is None else least
    most = counts.count("max_replicas") or 100
    initial = counts.count("init_replicas", 0) or least or 1
    if not least <= initial <= most:
        raise counts.error("", "needs min_replicas <= init_replicas <= max_replicas")
    target = section.get("target_replica_concurrency", float)
    up, down = (section.seconds(f"{way}scale_stabilization_period") for way in ("up", "down"))
    return {
        "min": least,
        "max": most,
        "initial": initial,
        "target": target or concurrency,
        "window_s": section.seconds("window") or 60,
        "upscale_delay_s": 60 if up is None else up,
        "downscale_delay_s": 300 if down is None else down,
    }
