"""A transform's scoring actors, and the cluster resources that they request."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ....configs import LoadError, ModelArgs
from ....configs.transform import Transform
from ....handlers import secrets
from ....handlers.planning.plan import Plan
from ...cluster import resources
from ...telemetry import logs
from .. import worker
from ..pool import WorkerPool
from .journal import Forwarder
from .scoring import Piece, Scorer

log = logging.getLogger("rehost")

_NAME = "transform"
_POLL_S, _WARN_AFTER_S = 0.2, 10
_HOSTED_NICENESS = 5  # On a busy core, a served model then gets about three times a job's share.


@dataclass(frozen=True)
class HostedRun:
    """Marks a job of the hosting API. It shares the cluster with served models, which go first."""

    driver: Any  # the actor whose `note` takes the lines that the workers log
    check: Callable[[], None]  # called several times a second, and raises to end the job


class Workers:
    def __init__(
        self, plans: Sequence[Plan], job: Transform, count: int, hosted_run: HostedRun | None
    ) -> None:
        self._plans, self._job, self._count, self._hosted_run = plans, job, count, hosted_run
        self._states: dict[str, int] = {}

    def run(self, work: Callable[[WorkerPool], Coroutine[Any, Any, None]]) -> None:
        """Run `work` with a pool of actors, which are killed afterwards. Raises `LoadError`."""
        load_args: list[Any] = [self._plans, self._job]
        if self._hosted_run:
            threads = math.ceil(_resources(self._plans, self._count)["num_cpus"])
            load_args += [self._hosted_run.driver, threads]
        pool = WorkerPool(_ScoringActor, self._options, load_args, self._set_states)
        try:
            with closing(pool):
                asyncio.run(self._watch(work(pool)))
        except worker.WorkerDied as error:
            raise LoadError(f"Ray keeps losing the job's workers: {error}") from None

    def _set_states(self, states: dict[str, int]) -> None:
        self._states = states

    def _options(self) -> dict[str, Any]:
        options = _resources(self._plans, self._count)
        return options | _as_a_replica(self._plans) if self._hosted_run else options

    async def _watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Await `work`. While no worker has a node, log which resources the job is waiting for."""
        task, since, has_warned = asyncio.create_task(work), time.monotonic(), False
        patience_s = max(plan.settings["load_timeout_s"] for plan in self._plans)
        while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
            if self._hosted_run:
                self._hosted_run.check()
            if self._states.keys() != {"pending"}:
                since, has_warned = time.monotonic(), False
            elif self._hosted_run and time.monotonic() - since > patience_s:
                raise LoadError(
                    f"CapacityError: For {patience_s:g} s the job has waited for {self._needs()}. "
                    "Add a node, or remove a model that reserves those."
                )
            elif time.monotonic() - since > _WARN_AFTER_S and not has_warned:
                log.warning("The job is waiting for %s.", self._needs())
                has_warned = True
        task.result()

    def _needs(self) -> str:
        options = self._options()
        needs = {
            "CPU": options["num_cpus"],
            "GPU": options["num_gpus"],
            "MB of memory": (options.get("memory") or 0) / 2**20,
        }
        listed = " and ".join(f"{amount:g} {name}" for name, amount in needs.items() if amount)
        return f"a node with {listed} free" if listed else "Ray to start a worker"


class _ScoringActor:
    _forwarder: Forwarder | None = None

    async def ping(self) -> None:
        pass

    async def load(
        self, plans: Sequence[Plan], job: Transform, driver: Any = None, threads: int = 0
    ) -> str | None:
        """Load the models, and return an error message or None.

        Only a hosted job passes `driver` and `threads`. It may reserve no cores, so it cannot
        derive its thread count from them.
        """
        logs.start(_NAME)
        if driver:
            os.nice(_HOSTED_NICENESS)
            self._forwarder = Forwarder(driver)
        placed = {"threads": threads} if threads else {}
        try:
            self._models = [await worker.started(_NAME, p, job.timeout, **placed) for p in plans]
        except LoadError as error:
            return secrets.hidden(str(error))
        finally:
            await self._forward()
        self._scorer = Scorer(self._models, job)
        return None

    async def parameters(self) -> dict[str, Any]:
        return self._models[0].description.get("executionParameters") or {}

    async def score(self, parcel: list[Piece], number: int) -> list[Piece]:
        await self._scorer.score(parcel, number)
        await self._forward()
        return parcel

    async def _forward(self) -> None:
        """Send the log lines now, since the actor may be killed as soon as it has answered."""
        if self._forwarder:
            await self._forwarder.send()


def _worker_needs(plans: Sequence[Plan]) -> tuple[float | None, float]:
    """The cores and GPUs of one worker, which holds all the models of a pipeline."""
    stages = [ModelArgs.parse(plan.settings) for plan in plans]
    gpus = sum(each.gpus_per_replica for each in stages)
    return max(each.cpus or 0 for each in stages), math.ceil(gpus) if gpus > 1 else gpus


def _nodes() -> list[dict[str, float]]:
    return [node for node in resources.live_nodes() if node.get("CPU")]


def room_for(plans: Sequence[Plan]) -> int:
    """How many workers the cluster has room for."""
    cpus, gpus = _worker_needs(plans)
    count = sum(
        min(node["CPU"] // (cpus or 1), node.get("GPU", 0) / gpus // 1 if gpus else math.inf)
        for node in _nodes()
    )
    if not count:
        raise LoadError(
            f"No node has the {cpus or 1:g} cores and {gpus:g} GPUs that a worker needs."
        )
    return int(count)


def _resources(plans: Sequence[Plan], workers: int) -> dict[str, Any]:
    """The actor options of one worker. If there are more cores than workers, each gets several."""
    (cpus, gpus), nodes = _worker_needs(plans), _nodes()
    workers = min(workers, room_for(plans))
    share = min(node["CPU"] for node in nodes) // math.ceil(workers / len(nodes))
    cpus = cpus or (1 if gpus else max(share, 1))
    return {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": "SPREAD"}


def _as_a_replica(plans: Sequence[Plan]) -> dict[str, Any]:
    """Reserve for a job's worker only the cores and memory that a serving replica would reserve."""
    wanted = [resources.wanted(ModelArgs.parse(plan.settings)) for plan in plans]
    memory = sum(each.get("memory", 0) for each in wanted)
    return {"num_cpus": max(each["num_cpus"] for each in wanted), "memory": memory or None}
