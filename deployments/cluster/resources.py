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

# Ray may place an actor that requests no CPU on any node, even on a head node with no CPUs.
# Requesting this tiny amount keeps it off such a node.
_MIN_CPUS = 0.001


def live_nodes() -> list[dict[str, float]]:
    """Return the resources of each live node."""
    nodes = ray.nodes() if ray.is_initialized() else []
    return [node["Resources"] for node in nodes if node["Alive"]]


def apart(replicas: int | Autoscaling, nodes: int) -> dict[str, Any]:
    """Return actor options that keep the replicas from all landing on one of several nodes.

    Serve's `max_replicas_per_node` counts old and new versions together, so an update would wait
    forever for a spare node. The custom resource used here has a new name in each version.
    """
    most = replicas if isinstance(replicas, int) else replicas.max
    if most < 2 or nodes < 2:
        return {}
    return {"resources": {PER_NODE_RESOURCE + os.urandom(8).hex(): 1 / (most - 1)}}


def wanted(args: ModelArgs) -> dict[str, Any]:
    nodes = live_nodes()
    avoids_head = any(HEAD_NODE_RESOURCE in node and not node.get("CPU") for node in nodes)
    cpus = args.cpus or (_MIN_CPUS if avoids_head else 0)
    memory = {"memory": int(args.memory_mb * 2**20)} if args.memory_mb else {}
    actor = {"num_cpus": cpus, "num_gpus": args.gpus_per_replica, **memory}
    # Serve already spreads replicas that reserve resources, and an extra rule could keep them off
    # the only node with room. Ray places replicas that reserve nothing at random.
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
    cores = reserved if reserved > _MIN_CPUS else node["Resources"].get("CPU") or 1
    return Placement(
        name, min(math.ceil(cores), len(os.sched_getaffinity(0))), gpus, UserMetrics(name)
    )
