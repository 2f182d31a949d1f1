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
# Every node has exactly 1 of any resource whose name starts with this.
PER_NODE_RESOURCE: str = IMPLICIT_RESOURCE_PREFIX


def applications() -> dict[str, dict[str, Any]]:
    """What `serve.status()` fetches, before it drops each application's config and replicas."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details()["applications"] if client else {}


def applied_config() -> dict[str, dict[str, Any]]:
    """The entries of the config that was last applied, also of applications deleted since."""
    client: Any = _get_global_client(raise_if_no_controller_running=False)
    found: Any = ray.get(client._controller.get_app_configs.remote()) if client else {}
    return {name: entry.model_dump(exclude_unset=True) for name, entry in found.items()}


def replica_metadata() -> dict[str, dict[str, dict[str, Any]]]:
    """That of each running replica, by application and id, also while a builder runs."""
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
    log_file: str  # its standard error, in the node's folder of logs
    has_ended: bool
    started_ms: int


def replica_processes() -> list[ReplicaProcess]:
    """The oldest first. Unlike Serve, Ray remembers those of a deleted application too."""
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
    """The host that Serve listens on and, if HAProxy is its proxy, the lines given to that."""
    client: Any = _get_global_client()
    lines = constants.RAY_SERVE_HAPROXY_RETRY_ON if constants.RAY_SERVE_ENABLE_HA_PROXY else None
    return client.http_config.host, lines


def http_port() -> int:
    client: Any = _get_global_client()
    return client.http_config.port


def free_resources() -> dict[str, dict[str, float]]:
    """By the id of each live node."""
    return available_resources_per_node()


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


def start_deleting(name: str) -> None:
    serve.delete(name, _blocking=False)


def delete(names: Collection[str]) -> None:
    """Waits for their requests. `serve.delete` takes one at a time, and gives up after a minute."""
    for name in names:
        start_deleting(name)
    while applications().keys() & set(names):
        time.sleep(0.2)


def remember(key: str, value: str) -> None:
    """For as long as the cluster lasts."""
    internal_kv._internal_kv_put(key, value, namespace="rehost")


def recall(key: str) -> str:
    return (internal_kv._internal_kv_get(key, namespace="rehost") or b"").decode()


def launch_folder() -> Path:
    """Where `serve run` was started, which on a running cluster is not the worker's folder."""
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
    """Gives the metadata of the running replicas as a handle learns of them: at once, and also
    while a builder runs. Returns what stops it.
    """
    key = LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(deployment, application)
    listeners: Any = {
        key: lambda news: on_change([each.replica_metadata for each in news.running_replicas])
    }
    serve_client: Any = _get_global_client()
    loop = asyncio.get_running_loop()
    return LongPollClient(serve_client._controller, listeners, loop, f"rehost-{application}").stop


def handle(application: str, deployment: str) -> DeploymentHandle:
    """Without asking Serve whether it exists, which blocks, and fails while a builder runs."""
    return serve.get_deployment_handle(deployment, application, _check_exists=False)
