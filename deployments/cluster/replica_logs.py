"""Reads the logs of an application's replicas, each on the node where it runs or ran."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..telemetry import log_files
from ..telemetry.log_files import Excerpt, Filter
from . import ray_private
from .model_info import MODEL_DEPLOYMENT
from .ray_private import ReplicaProcess
from .state import model_of

Result = TypeVar("Result")

HEAD_NODE = "head"  # a placeholder for the head node's id
_ENDED_REPLICAS = 10
_TIMEOUT_S = 25
_READER_IDLE_S = 30


def replicas(names: Iterable[str]) -> list[ReplicaProcess]:
    """List the replicas of these names and of their canaries.

    This call blocks. The last few replicas that have ended are included, since their logs say why
    they ended.
    """
    by_name = _by_name(ray_private.replica_processes())
    return [each for name in names for each in by_name.get(name, [])]


def of_models() -> dict[str, list[ReplicaProcess]]:
    """List the replicas of every model as `replicas` does, including removed models."""
    return _by_name(e for e in ray_private.replica_processes() if e.deployment == MODEL_DEPLOYMENT)


def _by_name(processes: Iterable[ReplicaProcess]) -> dict[str, list[ReplicaProcess]]:
    found: dict[str, list[ReplicaProcess]] = {}
    for each in processes:
        found.setdefault(model_of(each.application), []).append(each)
    for own in found.values():
        for each in [each for each in own if each.has_ended][:-_ENDED_REPLICAS]:
            own.remove(each)
    return found


def path_of(file: str) -> Path:
    """Return the path of a file in this node's log folder, which is new whenever Ray starts."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), "logs", file)


class _NodeReader:
    def apply(self, file: str, read: Callable[[Path], Result]) -> Result:
        return read(path_of(file))


_NODE_READER: Any = ray.remote(_NodeReader)


class Readers:
    """Keeps an actor on each node whose logs are being read.

    With tasks instead of actors, a node that has no free core would start a process for every read.
    """

    def __init__(self) -> None:
        self._by_node: dict[str, tuple[Any, asyncio.TimerHandle]] = {}

    async def read(
        self, replica: ReplicaProcess, start: int | None, last: int, wanted: Filter | None = None
    ) -> Excerpt | None:
        read = (
            partial(log_files.search, start=start, last=last, wanted=wanted)
            if wanted
            else partial(log_files.read, start=start, last=last, has_ended=replica.has_ended)
        )
        return await self.apply(replica.node_id, replica.log_file, read)

    async def apply(self, node_id: str, file: str, read: Callable[[Path], Result]) -> Result | None:
        """Returns None if the log is out of reach, as when its node has gone."""
        reader = self._on(node_id)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await reader.apply.remote(file, read)
        except OSError:  # The file is gone, or the read timed out.
            return None
        except RayError:
            self._drop(node_id)
            return None

    def _on(self, node_id: str) -> Any:
        there = (
            {"resources": {ray_private.HEAD_NODE_RESOURCE: 0.001}}
            if node_id == HEAD_NODE
            else {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}
        )
        reader = self._drop(node_id) or _NODE_READER.options(num_cpus=0, **there).remote()
        # Ray ends an actor once nobody holds its handle.
        expiry = asyncio.get_running_loop().call_later(_READER_IDLE_S, self._drop, node_id)
        self._by_node[node_id] = reader, expiry
        return reader

    def _drop(self, node_id: str) -> Any:
        reader, expiry = self._by_node.pop(node_id, (None, None))
        if expiry:
            expiry.cancel()
        return reader
