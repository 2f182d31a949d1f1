"""Runs a transform on Ray: this process reads and writes, and a pool of actors scores."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import ray

from ....configs import LoadError, ModelArgs
from ....configs.transform import Transform
from ....handlers import secrets
from ....handlers.errors import summary
from ....handlers.planning.plan import Plan
from ...cluster import resources
from .. import worker
from ..pool import WorkerPool
from . import reading
from .files import InputFile
from .outputs import Outputs
from .scoring import Piece, Scorer
from .writing import Outcome, Writer

# Parcels are small enough for each worker to get several, and for their answers to stay small.
_PARCELS_PER_WORKER = 16
_PARCEL_OF_RECORDS, _PARCEL_OF_FILES = 1 << 17, 1 << 22
_UNWRITTEN_PER_WORKER = 4  # how many parcels the reading may be ahead of the writing
_OBJECT_STORE = 1 << 30


class _JobStopped(Exception):
    """The model keeps crashing, so the remaining files are not tried."""


@contextmanager
def connected(address: str | None, shows_logs: bool) -> Iterator[None]:
    own: Any = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE}
    try:
        ray.init(
            address or "local",
            log_to_driver=shows_logs,
            logging_level=logging.ERROR,
            **({} if address else own),
        )
    except (ConnectionError, ValueError) as error:
        raise LoadError(f"Ray does not answer at {address}: {summary(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


def run(
    plans: Sequence[Plan],
    job: Transform,
    files: Sequence[InputFile],
    output: Outputs,
    workers: int | None,
    on_progress: Callable[[int], None],
) -> Outcome:
    """Raises `LoadError`. The parcel of a lost worker or node goes to another worker."""
    job = _with_models_parameters(plans, job)
    most = workers or _max_workers(plans)
    total = sum(file.size for file in files)
    cap = _PARCEL_OF_FILES if job.split_type == "None" else _PARCEL_OF_RECORDS
    size = max(min(total // (most * _PARCELS_PER_WORKER), cap), 1)
    if job.compression_type == "None" and (job.groups_records or job.split_type == "None"):
        most = min(most, sum(math.ceil(file.size / job.max_payload) for file in files) or 1)
    most = min(most, _max_workers(plans))
    pool = WorkerPool(_ScoringActor, partial(_resources, plans, most), (plans, job))
    writer = Writer(files, job, output, on_progress)
    with closing(writer), closing(pool), suppress(_JobStopped):
        asyncio.run(_score_in_order(pool, most, reading.parcels(files, job, size), writer))
    return writer.outcome


async def _score_in_order(
    pool: WorkerPool, workers: int, parcels: Iterator[list[Piece]], writer: Writer
) -> None:
    unwritten = asyncio.Queue[asyncio.Task[list[Piece]] | None](_UNWRITTEN_PER_WORKER * workers)

    async def score(number: int, parcel: list[Piece]) -> list[Piece]:
        return await pool.call(lambda actor: actor.score.remote(parcel, number))

    async def read() -> None:
        numbered = enumerate(parcels)
        while found := await asyncio.to_thread(next, numbered, None):
            await unwritten.put(asyncio.create_task(score(*found)))
        await unwritten.put(None)

    async def write() -> None:
        while scoring := await unwritten.get():
            await asyncio.to_thread(writer.add, await scoring)
            if writer.outcome.is_stopped:
                raise _JobStopped

    try:
        await pool.run(workers, read(), write())
    except worker.WorkerDied as error:
        raise LoadError(f"Ray keeps losing the job's workers: {error}") from None


class _ScoringActor:
    async def ping(self) -> None:
        pass

    async def load(self, plans: Sequence[Plan], job: Transform) -> str | None:
        try:
            models = [await worker.started("transform", plan, job.timeout) for plan in plans]
        except LoadError as error:
            return secrets.hidden(str(error))
        self._scorer = Scorer(models, job)
        return None

    async def score(self, parcel: list[Piece], number: int) -> list[Piece]:
        await self._scorer.score(parcel, number)
        return parcel


def _worker_needs(plans: Sequence[Plan]) -> tuple[float | None, float]:
    """The cores and GPUs of one worker, which holds all the models of a pipeline."""
    stages = [ModelArgs.parse(plan.settings) for plan in plans]
    gpus = sum(each.gpus_per_replica for each in stages)
    return max(each.cpus or 0 for each in stages), math.ceil(gpus) if gpus > 1 else gpus


def _nodes() -> list[dict[str, float]]:
    return [node for node in resources.live_nodes() if node.get("CPU")]


def _max_workers(plans: Sequence[Plan]) -> int:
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
    workers = min(workers, _max_workers(plans))
    share = min(node["CPU"] for node in nodes) // math.ceil(workers / len(nodes))
    cpus = cpus or (1 if gpus else max(share, 1))
    return {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": "SPREAD"}


def _with_models_parameters(plans: Sequence[Plan], job: Transform) -> Transform:
    """Fills the settings that the job leaves unset by asking the model, as SageMaker does."""
    is_open = job.max_payload_mb is None or (job.split_type != "None" and not job.batch_strategy)
    if not (is_open and len(plans) == 1 and plans[0].recipe.has_execution_parameters):
        return job
    task: Any = ray.remote(_stated_parameters)
    stated: Any = ray.get(task.options(**_resources(plans, 1)).remote(plans[0]))
    strategy = str(stated.get("BatchStrategy", "")).title().replace("_", "")
    found = {
        "batch_strategy": strategy.replace("record", "Record"),
        "max_payload_mb": stated.get("MaxPayloadInMB"),
    }
    chosen = job.model_dump(exclude_none=True)
    return Transform.parse({key: value for key, value in found.items() if value} | chosen)


def _stated_parameters(plan: Plan) -> dict[str, Any]:
    async def ask() -> dict[str, Any]:
        try:
            model = await worker.started("transform", plan, 60)
        except LoadError:  # The job's own workers report it.
            return {}
        await model.close()
        return model.description.get("executionParameters") or {}

    return asyncio.run(ask())
