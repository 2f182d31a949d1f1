"""Every use of Ray that is not public API. Check this file on an upgrade."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._private.state import available_resources_per_node, jobs, state
from ray._private.worker import global_worker
from ray._raylet import IMPLICIT_RESOURCE_PREFIX  # pyright: ignore[reportAttributeAccessIssue]
from ray.core.generated.gcs_pb2 import ActorTableData  # pyright: ignore[reportAttributeAccessIssue]
from ray.experimental import internal_kv
from ray.serve._private import constants
from ray.serve._private.api import serve_start
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.config import gRPCOptions
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ServeDeploySchema

HEAD_NODE_RESOURCE = "node:__internal_head__"
# Ray gives every node exactly 1 of any resource whose name starts with this prefix.
PER_NODE_RESOURCE: str = IMPLICIT_RESOURCE_PREFIX


def applications() -> dict[str, dict[str, Any]]:
    """What `serve.status()` fetches, before it drops each application's config and replicas."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details()["applications"] if client else {}


def applied_config() -> dict[str, dict[str, Any]]:
    """Return the entries of the last applied config, including applications deleted since."""
    client: Any = _get_global_client(raise_if_no_controller_running=False)
    found: Any = ray.get(client._controller.get_app_configs.remote()) if client else {}
    return {name: entry.model_dump(exclude_unset=True) for name, entry in found.items()}


def replica_metadata() -> dict[str, dict[str, dict[str, Any]]]:
    """Return each running replica's metadata, by application and replica id.

    Unlike Serve's status, this also works while a builder runs.
    """
    client: Any = _get_global_client(raise_if_no_controller_running=False)
    found: Any = ray.get(client._controller._all_running_replicas.remote()) if client else {}
    metadata: dict[str, dict[str, dict[str, Any]]] = {}
    for deployment, replicas in found.items():
        for each in replicas:
            of_application = metadata.setdefault(deployment.app_name, {})
            of_application[each.replica_id.unique_id] = each.replica_metadata
    return metadata


@dataclass(frozen=True)
class ReplicaProcess:
    id: str
    application: str
    deployment: str
    node_id: str
    log_file: str  # the file with its standard error, in the node's log folder
    has_ended: bool
    started_ms: int


def replica_processes() -> list[ReplicaProcess]:
    """List the replica processes, oldest first.

    This reads Ray's actor table, which unlike Serve still has the replicas of deleted applications.
    """
    table = state._connect_and_get_accessor().get_actor_table(None, None)
    found = []
    for actor in sorted(map(ActorTableData.FromString, table), key=lambda each: each.start_time):
        if ReplicaID.is_full_id_str(actor.name) and actor.pid:
            replica, address = ReplicaID.from_full_id_str(actor.name), actor.address
            file = f"worker-{address.worker_id.hex()}-{actor.job_id.hex()}-{actor.pid}.err"
            application, has_ended = replica.deployment_id.app_name, actor.state == actor.DEAD
            found.append(
                ReplicaProcess(
                    replica.unique_id,
                    application,
                    replica.deployment_id.name,
                    address.node_id.hex(),
                    file,
                    has_ended,
                    actor.start_time,
                )
            )
    return found


def proxy_settings() -> tuple[str | None, str | None]:
    """Return the host that Serve listens on, and HAProxy's extra config lines if it is in use."""
    client: Any = _get_global_client()
    lines = constants.RAY_SERVE_HAPROXY_RETRY_ON if constants.RAY_SERVE_ENABLE_HA_PROXY else None
    return client.http_config.host, lines


def http_port() -> int:
    client: Any = _get_global_client()
    return client.http_config.port


def free_resources() -> dict[str, dict[str, float]]:
    """Return the free resources of each live node, by node id."""
    return available_resources_per_node()


def deploy(config: ServeDeploySchema) -> None:
    """Deploy a config as `serve run` does, for which Serve has no public Python API."""
    client = serve_start(
        http_options=config.http_options.model_dump(),
        proxy_location=config.proxy_location,
        grpc_options=gRPCOptions(**config.grpc_options.model_dump()),
        global_logging_config=config.logging_config,
        global_tracing_config=config.tracing_config,
        controller_options=config.controller_options,
    )
    client.deploy_apps(config, _blocking=False)


def start_deleting(name: str) -> None:
    serve.delete(name, _blocking=False)


def delete(names: Collection[str]) -> None:
    """Delete the applications, and wait until their requests have finished.

    `serve.delete` handles one application at a time, and gives up after a minute.
    """
    for name in names:
        start_deleting(name)
    while applications().keys() & set(names):
        time.sleep(0.2)


def remember(key: str, value: str) -> None:
    """Store a value for the lifetime of the cluster."""
    internal_kv._internal_kv_put(key, value, namespace="rehost")


def recall(key: str) -> str:
    return (internal_kv._internal_kv_get(key, namespace="rehost") or b"").decode()


def launch_folder() -> Path:
    """Return the folder where `serve run` was started.

    On a cluster that was already running, this differs from a Ray worker's working directory.
    """
    if ray.is_initialized() and not ray.get_runtime_context().runtime_env.get("working_dir"):
        worker: Any = global_worker
        paths = worker.core_worker.get_job_config().py_driver_sys_path
        if worker.mode == ray.WORKER_MODE and paths and Path(paths[-1]).is_dir():
            return Path(paths[-1])
    return Path.cwd()


def launch_command() -> str:
    """The command line that started Serve, such as `serve run serve.yaml`."""
    own = ray.get_runtime_context().get_job_id() if ray.is_initialized() else None
    return next((job["Entrypoint"] for job in (jobs() if own else []) if job["JobID"] == own), "")


def watch_replicas(
    application: str, deployment: str, on_change: Callable[[list[dict[str, Any]]], None]
) -> Callable[[], None]:
    """Call `on_change` with the running replicas' metadata whenever they change.

    This uses the same long poll as a Serve handle, so it is immediate and works while a builder
    runs. Returns a function that stops the watch.
    """
    key = LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(deployment, application)
    listeners: Any = {
        key: lambda news: on_change([each.replica_metadata for each in news.running_replicas])
    }
    serve_client: Any = _get_global_client()
    loop = asyncio.get_running_loop()
    return LongPollClient(serve_client._controller, listeners, loop, f"rehost-{application}").stop


def handle(application: str, deployment: str) -> DeploymentHandle:
    """Return a handle without checking that the deployment exists.

    That check blocks, and fails while a builder runs.
    """
    return serve.get_deployment_handle(deployment, application, _check_exists=False)
