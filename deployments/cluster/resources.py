"""What a model asks of Ray, and what Ray then gave it."""

import logging
import math
import os
from typing import Any

import ray

from ...configs import ModelArgs
from ...handlers.worker.placement import Placement
from .metrics import UserMetrics
from .ray_private import HEAD_NODE_RESOURCE

log = logging.getLogger("rehost")

# Ray puts an actor that asks for no cores on any node, even a head that was given none.
_TRACE_OF_A_CORE = 0.001


def wanted(args: ModelArgs) -> dict[str, Any]:
    nodes = [node["Resources"] for node in ray.nodes()] if ray.is_initialized() else []
    keeps_off = any(HEAD_NODE_RESOURCE in node and not node.get("CPU") for node in nodes)
    cpus = args.cpus or (_TRACE_OF_A_CORE if keeps_off else 0)
    memory = {"memory": int(args.memory_mb * 2**20)} if args.memory_mb else {}
    return {"num_cpus": cpus, "num_gpus": args.gpus_per_replica, **memory}


def placement(name: str) -> Placement:
    context = ray.get_runtime_context()
    node = next(each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    gpus = len(context.get_accelerator_ids().get("GPU", ()))
    if not gpus and node["Resources"].get("GPU") and ray.available_resources().get("GPU"):
        log.warning("This model runs on the CPU beside an unused GPU. Set `gpus: 1` to use it.")
    # A model that reserves no cores may use all that its node has.
    reserved = context.get_assigned_resources().get("CPU", 0)
    cores = reserved if reserved > _TRACE_OF_A_CORE else node["Resources"].get("CPU") or 1
    return Placement(
        name, min(math.ceil(cores), len(os.sched_getaffinity(0))), gpus, UserMetrics(name)
    )
