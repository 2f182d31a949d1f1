"""What a model asks of Ray, and what Ray then gave it."""

import logging
import math
import os
from typing import Any

import ray

from ...configs import Autoscaling, ModelArgs
from ...handlers.worker.placement import Placement
from ..telemetry.metrics import UserMetrics
from .ray_private import HEAD_NODE_RESOURCE, PER_NODE_RESOURCE

log = logging.getLogger("rehost")

# Ray puts an actor that asks for no cores on any node, even a head that was given none.
_TRACE_OF_A_CORE = 0.001


def live_nodes() -> list[dict[str, float]]:
    """The resources of each."""
    nodes = ray.nodes() if ray.is_initialized() else []
    return [node["Resources"] for node in nodes if node["Alive"]]


def apart(replicas: int | Autoscaling, nodes: int) -> dict[str, Any]:
    """Actor options under which no node holds all the replicas, if there are several nodes.

    Serve's `max_replicas_per_node` counts the versions together, so an update would wait for ever
    for a spare node. This resource has a new name in each version.
    """
    most = replicas if isinstance(replicas, int) else replicas.max
    if most < 2 or nodes < 2:
        return {}
    return {"resources": {PER_NODE_RESOURCE + os.urandom(8).hex(): 1 / (most - 1)}}


def wanted(args: ModelArgs) -> dict[str, Any]:
    nodes = live_nodes()
    keeps_off = any(HEAD_NODE_RESOURCE in node and not node.get("CPU") for node in nodes)
    cpus = args.cpus or (_TRACE_OF_A_CORE if keeps_off else 0)
    memory = {"memory": int(args.memory_mb * 2**20)} if args.memory_mb else {}
    actor = {"num_cpus": cpus, "num_gpus": args.gpus_per_replica, **memory}
    # Serve spreads replicas that reserve something, and a rule could keep them from the only node
    # with room. Ray places the others at random.
    if args.cpus or args.gpus_per_replica or memory:
        return actor
    return actor | apart(args.replicas, sum(bool(node.get("CPU")) for node in nodes))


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
