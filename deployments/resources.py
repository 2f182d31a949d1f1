"""What a model asks of Ray, and what Ray then gave it."""

import logging
import math
import os
from typing import Any

import ray

from ..configs import ModelArgs
from ..handlers.contract import Placement
from .metrics import UserMetrics

log = logging.getLogger("rehost")


def wanted(args: ModelArgs) -> dict[str, Any]:
    memory = {"memory": int(args.memory_mb * 2**20)} if args.memory_mb else {}
    return {"num_cpus": args.cpus or 0, "num_gpus": args.gpus_per_replica, **memory}


def placement(name: str) -> Placement:
    context = ray.get_runtime_context()
    node = next(each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    gpu = bool(context.get_accelerator_ids().get("GPU"))
    if not gpu and node["Resources"].get("GPU") and ray.available_resources().get("GPU"):
        log.warning("This model runs on the CPU beside an unused GPU. Set `gpus: 1` to use it.")
    # A model that reserves no cores may use all that its node has.
    cores = context.get_assigned_resources().get("CPU") or node["Resources"].get("CPU") or 1
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Placement(name, min(math.ceil(cores), usable or 1), gpu, UserMetrics(name))
