"""Runs a transform on Ray Data: one task reads, actors score, and this process writes."""

import asyncio
import logging
import math
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow
import ray
import ray.data
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ....configs import LoadError, ModelArgs
from ....configs.transform import Transform
from ....handlers import secrets
from ....handlers.errors import summary
from ....handlers.planning.plan import Plan
from ...replica.model import RunningModel
from .. import worker
from . import reading
from .files import InputFile
from .outputs import Outputs
from .scoring import Scorer
from .writing import Outcome, Writer

log = logging.getLogger("rehost")

# Parcels are small enough for each worker to get several, and for their answers to stay small.
_PARCELS_A_WORKER = 16
_PARCEL_OF_RECORDS, _PARCEL_OF_FILES = 1 << 17, 1 << 22
_MAX_LOSSES = 3  # in a row, with nothing gained between them
_OBJECT_STORE = 1 << 30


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
    logging.getLogger("ray.data").setLevel(logging.INFO if shows_logs else logging.CRITICAL)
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
    """Raises `LoadError`. After the loss of a worker or a node it goes on from what it has."""
    job = _with_models_parameters(plans, job)
    most = workers or _fitting(plans)
    total = sum(file.size for file in files)
    cap = _PARCEL_OF_FILES if job.split_type == "None" else _PARCEL_OF_RECORDS
    size = max(min(total // (most * _PARCELS_A_WORKER), cap), 1)
    if job.compression_type == "None" and (job.groups_records or job.split_type == "None"):
        most = min(most, sum(math.ceil(file.size / job.max_payload) for file in files) or 1)
    writer, losses = Writer(files, job, output, on_progress), 0
    try:
        while (start := writer.position)[0] < len(files):
            try:
                read = partial(reading.parcels, files, job, size, start)
                for parcel in _scored(plans, job, read, min(most, _fitting(plans))):
                    if isinstance(parcel, LoadError):
                        raise parcel
                    for piece in parcel:
                        writer.add(piece)
                    if writer.outcome.is_stopped:
                        break
            except RayError as error:
                losses = 1 if writer.position > start else losses + 1
                if losses == _MAX_LOSSES:
                    raise LoadError(
                        f"Ray keeps losing the job's workers: {summary(error)}"
                    ) from None
                log.warning("A worker or its node was lost. The job goes on from where it was.")
    finally:
        writer.close()
    return writer.outcome


def _scored(
    plans: Sequence[Plan], job: Transform, read: Callable[[], Iterator[Any]], workers: int
) -> Iterator[Any]:
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # It goes in Ray 2.64.
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # A block a parcel.
    context.execution_options.preserve_order = True
    in_transit = (
        4 * workers * min(job.max_payload if job.groups_records else _PARCEL_OF_FILES, 1 << 27)
    )
    context.execution_options.resource_limits = context.execution_options.resource_limits.copy(
        object_store_memory=in_transit
    )
    # A folder of inputs need only be on this node.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    arrow: Any = {"batch_size": None, "batch_format": "pyarrow"}
    dataset = (
        ray.data.from_items([0])
        .map_batches(
            lambda _: (yield from map(_block, read())),
            num_cpus=0,
            scheduling_strategy=here,
            **arrow,
        )
        .map_batches(
            _Scoring,
            fn_constructor_args=(plans, job),
            compute=ray.data.ActorPoolStrategy(
                min_size=1, max_size=workers, initial_size=workers, max_tasks_in_flight_per_actor=2
            ),
            # Ray would hold a lost actor's pieces until it has room for that actor again.
            max_restarts=0,
            max_task_retries=0,
            **_resources(plans, workers),
            **arrow,
        )
    )
    for block in dataset.iter_batches(prefetch_batches=0, **arrow):
        yield from _parcels(block)


class _Scoring:
    def __init__(self, plans: Sequence[Plan], job: Transform) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        try:
            self._scorer = self._wait(self._start(plans, job))
        except LoadError as error:
            self._scorer = LoadError(secrets.hidden(str(error)))

    def __call__(self, block: Any) -> Any:
        if isinstance(self._scorer, LoadError):
            return _block(self._scorer)
        parcel = [piece for each in _parcels(block) for piece in each]
        self._wait(self._scorer.score(parcel))
        return _block(parcel)

    async def _start(self, plans: Sequence[Plan], job: Transform) -> Scorer:
        return Scorer([await worker.started("transform", plan, job.timeout) for plan in plans], job)

    def _wait(self, work: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _block(parcel: Any) -> pyarrow.Table:
    return pyarrow.table({"parcel": pyarrow.array([pickle.dumps(parcel)], pyarrow.large_binary())})


def _parcels(block: Any) -> Iterator[Any]:
    return (pickle.loads(each.as_buffer()) for each in block["parcel"])


def _wanted(plans: Sequence[Plan]) -> tuple[float | None, float]:
    """The cores and GPUs of one worker, which holds all the models of a pipeline."""
    stages = [ModelArgs.parse(plan.settings) for plan in plans]
    gpus = sum(each.gpus_per_replica for each in stages)
    return max(each.cpus or 0 for each in stages), math.ceil(gpus) if gpus > 1 else gpus


def _nodes() -> list[dict[str, float]]:
    return [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]


def _fitting(plans: Sequence[Plan]) -> int:
    """How many workers the cluster has room for."""
    cpus, gpus = _wanted(plans)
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
    """Workers that are fewer than the cores share them out."""
    (cpus, gpus), nodes = _wanted(plans), _nodes()
    share = min(node["CPU"] for node in nodes) // math.ceil(workers / len(nodes))
    return {"num_cpus": cpus or (1 if gpus else max(share, 1)), "num_gpus": gpus}


def _with_models_parameters(plans: Sequence[Plan], job: Transform) -> Transform:
    """What the job leaves open, SageMaker asks the container."""
    is_open = job.max_payload_mb is None or (job.split_type != "None" and not job.batch_strategy)
    if not (is_open and len(plans) == 1 and plans[0].recipe.states_parameters):
        return job
    task: Any = ray.remote(_stated_parameters)
    said: Any = ray.get(task.options(**_resources(plans, 1)).remote(plans[0]))
    strategy = str(said.get("BatchStrategy", "")).title().replace("_", "")
    found = {
        "batch_strategy": strategy.replace("record", "Record"),
        "max_payload_mb": said.get("MaxPayloadInMB"),
    }
    chosen = job.model_dump(exclude_none=True)
    return Transform.parse({key: value for key, value in found.items() if value} | chosen)


def _stated_parameters(plan: Plan) -> dict[str, Any]:
    async def ask() -> dict[str, Any]:
        try:
            model: RunningModel = await worker.started("transform", plan, 60)
        except LoadError:  # The job's own workers report it.
            return {}
        await model.close()
        return model.description.get("executionParameters") or {}

    return asyncio.run(ask())
