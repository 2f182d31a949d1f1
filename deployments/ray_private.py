"""Every use of Ray that is not public API. Check these first when Ray is upgraded."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._private.worker import global_worker
from ray.serve._private.api import serve_start
from ray.serve.config import gRPCOptions
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ServeDeploySchema

HEAD_NODE_RESOURCE = "node:__internal_head__"


def applications() -> dict[str, dict[str, Any]]:
    """What `serve.status()` fetches, before it drops each application's config and replicas."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details()["applications"] if client else {}


def deploy(config: ServeDeploySchema) -> None:
    """What `serve run` does with a config file, which has no form in Python."""
    client = serve_start(
        http_options=config.http_options.model_dump(),
        proxy_location=config.proxy_location,
        grpc_options=gRPCOptions(**config.grpc_options.model_dump()),
        global_logging_config=config.logging_config,
        global_tracing_config=config.tracing_config,
        controller_options=config.controller_options,
    )
    client.deploy_apps(config, _blocking=False)


def delete(names: Collection[str]) -> None:
    """Waits for their requests. `serve.delete` takes one at a time, and gives up after a minute."""
    for name in names:
        serve.delete(name, _blocking=False)
    while applications().keys() & set(names):
        time.sleep(0.2)


def launch_folder() -> Path:
    """Where `serve run` was started, which on a running cluster is not the worker's folder."""
    if ray.is_initialized() and not ray.get_runtime_context().runtime_env.get("working_dir"):
        worker: Any = global_worker
        paths = worker.core_worker.get_job_config().py_driver_sys_path
        if worker.mode == ray.WORKER_MODE and paths and Path(paths[-1]).is_dir():
            return Path(paths[-1])
    return Path.cwd()


def through_object_store(handle: DeploymentHandle) -> DeploymentHandle:
    """The same handle without gRPC, whose messages are limited to 4 MiB by default."""
    return handle.options(_by_reference=True)
