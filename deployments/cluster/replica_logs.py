"""Reads the logs of an application's replicas, each on the node where it runs or ran."""

import asyncio
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..telemetry import log_files
from ..telemetry.log_files import Excerpt
from . import ray_private
from .ray_private import ReplicaProcess
from .state import canary_of

_ENDED_REPLICAS = 10
_TIMEOUT_S = 25
_READER_IDLE_S = 30


def replicas(name: str) -> list[ReplicaProcess]:
    """Its canary's too, and the last few that have ended, whose logs say why. It blocks."""
    applications = name, canary_of(name)
    found = [each for each in ray_private.replica_processes() if each.application in applications]
    too_old = [each for each in found if each.has_ended][:-_ENDED_REPLICAS]
    return [each for each in found if each not in too_old]


class _NodeReader:
    def read(self, file: str, start: int | None, last: int, has_ended: bool) -> Excerpt:
        context = ray.get_runtime_context()
        path = Path(context.get_temp_dir(), context.get_session_name(), "logs", file)
        return log_files.read(path, start, last, has_ended)


_NODE_READER: Any = ray.remote(_NodeReader)


class Readers:
    """Keeps an actor on each node whose logs are being read.

    With a task instead, a node that has no free core would start a process for every reading.
    """

    def __init__(self) -> None:
        self._by_node: dict[str, tuple[Any, asyncio.TimerHandle]] = {}

    async def read(self, replica: ReplicaProcess, start: int | None, last: int) -> Excerpt | None:
        """Returns None if the log is out of reach, as when its node has gone."""
        reader = self._on(replica.node_id)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await reader.read.remote(replica.log_file, start, last, replica.has_ended)
        except OSError:  # The file is gone, or the time is up.
            return None
        except RayError:
            self._drop(replica.node_id)
            return None

    def _on(self, node_id: str) -> Any:
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        reader = self._drop(node_id) or (
            _NODE_READER.options(num_cpus=0, scheduling_strategy=there).remote()
        )
        # Ray ends an actor once nobody holds its handle.
        expiry = asyncio.get_running_loop().call_later(_READER_IDLE_S, self._drop, node_id)
        self._by_node[node_id] = reader, expiry
        return reader

    def _drop(self, node_id: str) -> Any:
        reader, expiry = self._by_node.pop(node_id, (None, None))
        if expiry:
            expiry.cancel()
        return reader
