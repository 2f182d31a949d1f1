"""Every use of Ray that is not public API. Check this file on an upgrade."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import requests
from ray import serve
from ray._private.state import available_resources_per_node, jobs
from ray._private.worker import global_worker
from ray._raylet import IMPLICIT_RESOURCE_PREFIX  # pyright: ignore[reportAttributeAccessIssue]
from ray.experimental import internal_kv
from ray.serve._private import constants
from ray.serve._private.api import serve_start
from ray.serve._private.common import DeploymentID
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.config import gRPCOptions
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ServeDeploySchema

if TYPE_CHECKING:
    from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

HEAD_NODE_RESOURCE = "node:__internal_head__"
# Every node has exactly 1 of any resource whose name starts with this.
PER_NODE_RESOURCE: str = IMPLICIT_RESOURCE_PREFIX


def applications() -> dict[str, dict[str, Any]]:
    """What `serve.status()` fetches, before it drops each application's config and replicas."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.get_serve_details()["applications"] if client else {}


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


def delete(names: Collection[str]) -> None:
    """Waits for their requests. `serve.delete` takes one at a time, and gives up after a minute."""
    for name in names:
        serve.delete(name, _blocking=False)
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


def dashboard(address: str) -> "ServeSubmissionClient":
    """The client of `serve status` and `serve deploy`, which sends Ray's token."""
    # Late, since it brings aiohttp, which every replica would otherwise hold.
    from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

    return ServeSubmissionClient(address)


def read_log(
    client: "ServeSubmissionClient", actor_id: str, lines: int, follow: bool
) -> Iterator[bytes]:
    """An actor's standard error. Ray's `get_log` needs more ports than the dashboard's."""
    url = f"{client._address}/api/v0/logs/{'stream' if follow else 'file'}"
    query = {"actor_id": actor_id, "suffix": "err", "lines": lines}
    # Not by the client's own call, which reads a reply to its end before it returns.
    with requests.get(url, query, headers=client._headers, stream=True) as reply:
        reply.raise_for_status()
        yield from reply.iter_lines()
