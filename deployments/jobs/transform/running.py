"""Runs a transform on Ray: this process reads and writes, and a pool of actors scores."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import ray

from ....configs import LoadError
from ....configs.transform import Transform
from ....handlers.errors import summary
from ....handlers.planning.plan import Plan
from ..pool import WorkerPool
from . import reading
from .files import InputFile
from .outputs import Outputs
from .scoring import Piece
from .workers import HostedRun, Workers, room_for
from .writing import ScoringResult, Writer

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
    hosted_run: HostedRun | None = None,
) -> ScoringResult:
    """Raises `LoadError`. The parcel of a lost worker or node goes to another worker."""
    job = _with_models_parameters(plans, job, hosted_run)
    room = room_for(plans)
    most = min(workers or room, room)
    total = sum(file.size for file in files)
    cap = _PARCEL_OF_FILES if job.split_type == "None" else _PARCEL_OF_RECORDS
    size = max(min(total // (most * _PARCELS_PER_WORKER), cap), 1)
    if job.compression_type == "None" and (job.groups_records or job.split_type == "None"):
        most = min(most, sum(math.ceil(file.size / job.max_payload) for file in files) or 1)
    parcels, writer = reading.parcels(files, job, size), Writer(files, job, output, on_progress)
    with closing(writer), suppress(_JobStopped):
        Workers(plans, job, most, hosted_run).run(
            lambda pool: _score_in_order(pool, most, parcels, writer)
        )
    return writer.result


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
            if writer.result.is_stopped:
                raise _JobStopped

    await pool.run(workers, read(), write())


def _with_models_parameters(
    plans: Sequence[Plan], job: Transform, hosted_run: HostedRun | None
) -> Transform:
    """Fill in the job's unset settings from the model's execution parameters, as SageMaker does."""
    is_open = job.max_payload_mb is None or (job.split_type != "None" and not job.batch_strategy)
    if not (is_open and len(plans) == 1 and plans[0].recipe.has_execution_parameters):
        return job
    stated: dict[str, Any] = {}

    async def ask(pool: WorkerPool) -> None:
        stated.update(await pool.call(lambda actor: actor.parameters.remote()))

    Workers(plans, job, 1, hosted_run).run(lambda pool: pool.run(1, ask(pool)))
    strategy = str(stated.get("BatchStrategy", "")).title().replace("_", "")
    found = {
        "batch_strategy": strategy.replace("record", "Record"),
        "max_payload_mb": stated.get("MaxPayloadInMB"),
    }
    chosen = job.model_dump(exclude_none=True)
    return Transform.parse({key: value for key, value in found.items() if value} | chosen)
