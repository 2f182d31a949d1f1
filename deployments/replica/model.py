"""A running model: its queue and its workers. Serving, `check --load` and jobs all use this."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from ...handlers import secrets
from ...handlers.planning import packages, planner
from ...handlers.planning.planner import Fetched
from ...handlers.worker.placement import Placement
from ...sources import cache
from ..telemetry.outcomes import Observer
from . import gpu_memory, sizing
from .batching import Batcher
from .launcher import Launcher
from .parents import Parents
from .pool import WorkerPool
from .queue import RequestQueue

log = logging.getLogger("rehost")

_MAX_FAILED_LOADS = 3


class RunningModel:
    def __init__(
        self, model: Fetched, placement: Placement, launcher: Launcher, observer: Observer
    ) -> None:
        self.args = model.args
        self.pool = WorkerPool(launcher, model.args, placement)
        self.queue = RequestQueue(self.pool, model.args, placement.threads, observer)
        self.load_seconds = 0.0
        self._launcher, self._placement = launcher, placement
        self.description: dict[str, Any] = {}

    @classmethod
    async def start(
        cls,
        model: Fetched,
        placement: Placement,
        observer: Observer | None = None,
        batcher: Batcher | None = None,
        parents: Parents | None = None,
        on_pool: Callable[[WorkerPool], None] = lambda _: None,
    ) -> Self:
        """Load the model.

        Raises `LoadError` if that fails. Without `batcher`, a batch is whatever is waiting when a
        worker becomes free. `on_pool` is given the pool before its workers load.
        """
        started, plan = time.monotonic(), model.plan
        planner.hide_secrets(model.args)
        log.info("Contract %s, because %s.", plan.contract, plan.reason)
        for warning in plan.warnings:
            log.warning("%s", warning)
        environment = await asyncio.to_thread(packages.prepare, model)
        # Under `auto` each request says how many of the cores it may use.
        workers = model.args.workers
        threads = placement.threads if workers == "auto" else max(placement.threads // workers, 1)
        launcher = await asyncio.to_thread(
            cache.with_room, partial(Launcher, model, placement, threads, environment, parents)
        )
        running = cls(model, placement, launcher, observer or Observer())
        on_pool(running.pool)
        try:
            ready = await running.pool.start()
        except BaseException:
            await running.close()
            raise
        if ready.batched and batcher:
            running.queue.form_batches_with(batcher)
        libraries = await asyncio.to_thread(packages.describe, model, environment)
        running.description = ready.description | libraries
        if not parents:
            facts = running.description.items()
            shown = [f"{key}: {value}" for key, value in facts if not key.startswith("contract")]
            log.info("Loaded with %s", "; ".join(shown))
        if plan.warnings:
            running.description["warnings"] = list(map(secrets.for_caller, plan.warnings))
        running.load_seconds = time.monotonic() - started
        return running

    @property
    def is_down(self) -> bool:
        return self.pool.is_down

    @property
    def lasting_fault(self) -> str | None:
        """Why workers keep failing to load, which may be the fault of this node."""
        is_lasting = self.is_down and self.pool.failed_loads >= _MAX_FAILED_LOADS
        return self.pool.last_fault if is_lasting else None

    @property
    def max_workers(self) -> int:
        return self.pool.most

    @property
    def workers(self) -> int:
        return len(self.pool.ready)

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers and of their parent."""
        return list(filter(None, [self._launcher.parent_pid, *self.pool.pids]))

    async def describe(self, *other_pids: int) -> dict[str, Any]:
        """Describe the model. Its memory covers `pids`, their descendants, and `other_pids`."""
        pool, workers = self.pool, [worker for _, worker in sorted(self.pool.ready.items())]
        roots = self.pids
        total, each = await asyncio.to_thread(
            lambda: (
                sizing.memory_mb({*sizing.with_descendants(roots), *other_pids}),
                [sizing.memory_mb([worker.process.pid]) for worker in workers],
            )
        )
        found = {
            **self.description,
            **{key: value for worker in workers for key, value in worker.description.items()},
            "workers": len(workers),
            "maxWorkers": pool.most,
            "workerProcesses": [
                {
                    "pid": worker.process.pid,
                    "requests": len(worker.requests),
                    "memoryMb": round(mb),
                    "startedAt": worker.started_at,
                }
                for worker, mb in zip(workers, each, strict=True)
            ],
            "workerRestarts": pool.restarts,
            "memoryMb": round(total),
            "requests": self.queue.depth,
            "loadSeconds": round(self.load_seconds, 1),
            "lastError": self.queue.last_error or pool.last_fault,
        }
        if self._placement.gpu:
            pids = sizing.with_descendants(roots)
            if on_gpu := await asyncio.to_thread(gpu_memory.used_mb, pids):
                found["gpuMemoryMb"] = on_gpu
        could_grow = not (pool.is_auto or self._placement.gpu)
        if could_grow and (advice := pool.demand.advice(time.monotonic())):
            found["advice"] = advice
        if pool.failed_loads:
            found["failedLoads"] = pool.failed_loads
        if pool.is_down:
            found["status"] = "failed"
        return found

    async def close(self) -> None:
        await self.pool.close()
