"""Every use of Ray that is not public API. Check these first when Ray is upgraded."""

from pathlib import Path
from typing import Any

import ray
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

HEAD_NODE_RESOURCE = "node:__internal_head__"


def applications() -> dict[str, dict[str, Any]]:
    """What `serve.status()` fetches, before it drops each application's config and replicas."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details()["applications"] if client else {}


def launch_folder() -> Path:
    """Where `serve run` was started, which on a running cluster is not the worker's folder."""
    if ray.is_initialized() and not ray.get_runtime_context().runtime_env.get("working_dir"):
        worker: Any = ray._private.worker.global_worker  # pyright: ignore[reportAttributeAccessIssue]
        paths = worker.core_worker.get_job_config().py_driver_sys_path
        if worker.mode == ray.WORKER_MODE and paths and Path(paths[-1]).is_dir():
            return Path(paths[-1])
    return Path.cwd()


def through_object_store(handle: DeploymentHandle) -> DeploymentHandle:
    """The same handle without gRPC, whose messages are limited to 4 MiB by default."""
    return handle.options(_by_reference=True)
