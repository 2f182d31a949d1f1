"""Measures a replica's queue depth, workers, memory and GPU use."""

import asyncio
import math
import os
import time

from ..requests.background import spawn
from ..telemetry import logs
from . import gpu_memory, sizing
from .model import RunningModel
from .multi_model import MultiModel

# Counting a large process's pages takes tens of milliseconds.
_MEMORY_EVERY_S = 30


class Gauges:
    def __init__(self, model: RunningModel | MultiModel, has_gpu: bool) -> None:
        self._model, self._has_gpu = model, has_gpu
        self._measured: dict[str, float] = {}
        self._pids: list[int] = []
        self._memory_at = -math.inf
        self._measuring = spawn(self._measure())

    def read(self) -> dict[str, float]:
        """Return the gauges.

        Memory and GPU values come from the last measurement, so this never waits.
        """
        model = self._model
        is_due = self._has_gpu or time.monotonic() - self._memory_at > _MEMORY_EVERY_S
        if is_due and self._measuring.done():
            self._measuring = spawn(self._measure())
        return {
            "queueDepth": model.queue.depth,
            "loadSeconds": model.load_seconds,
            "workers": model.workers,
            **self._measured,
        }

    async def _measure(self) -> None:
        try:
            self._measured = await asyncio.to_thread(self._usage, self._model.pids)
        except Exception as error:
            logs.telemetry_failed("Memory cannot be measured", error)

    def _usage(self, roots: list[int]) -> dict[str, float]:
        found = dict(self._measured)
        if time.monotonic() - self._memory_at > _MEMORY_EVERY_S:
            self._memory_at, self._pids = time.monotonic(), list(sizing.with_descendants(roots))
            found["memoryMb"] = round(sizing.memory_mb({*self._pids, os.getpid()}))
        if self._has_gpu:
            used = {
                "gpuMemoryMb": gpu_memory.used_mb(self._pids),
                "gpuPercent": gpu_memory.busy_percent(),
            }
            found |= {name: value for name, value in used.items() if value is not None}
        return found
