"""How much of a replica's GPUs is in use, as NVIDIA's driver counts it."""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import Any

import pynvml

_MARGIN = 0.15  # the share of each GPU kept free for running requests


def used_mb(pids: Collection[int]) -> int | None:
    """Return these processes' GPU memory, including CUDA's overhead, or None if none is listed."""
    with suppress(pynvml.NVMLError):
        running = [p for gpu in _gpus() for p in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
        if sizes := [p.usedGpuMemory for p in running if p.pid in pids and p.usedGpuMemory]:
            return sum(sizes) >> 20
    return None


def busy_percent() -> float | None:
    """Return the GPUs' mean utilization, which includes the work of other processes."""
    with suppress(pynvml.NVMLError):
        rates: list[Any] = list(map(pynvml.nvmlDeviceGetUtilizationRates, _gpus()))
        return sum(each.gpu for each in rates) / len(rates)
    return None


def has_spare(megabytes: float) -> bool:
    """Whether each GPU would keep a margin if this much more were used."""
    with suppress(pynvml.NVMLError):
        memories: list[Any] = list(map(pynvml.nvmlDeviceGetMemoryInfo, _gpus()))
        return all(each.free - megabytes * 2**20 > _MARGIN * each.total for each in memories)
    return True


@cache
def _gpus() -> list[Any]:
    pynvml.nvmlInit()
    return [
        pynvml.nvmlDeviceGetHandleByIndex(int(name))
        if name.isdigit()
        else pynvml.nvmlDeviceGetHandleByUUID(name)
        for name in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    ]
