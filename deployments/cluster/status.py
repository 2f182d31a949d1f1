"""Reads Serve's account of its applications into the state of each model."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...configs import LoadError, ModelArgs
from . import ray_private, resources
from .model_info import MODEL_DEPLOYMENT, ModelInfo
from .state import State, Status

_BUILDER = re.compile(r"rehost\.deployments(\.builders)?[:.]model")
_OUR_ERROR = re.compile(r"^(?:\w+: )?rehost\.\S+(?:Error|Outage): (.*)", re.MULTILINE)
# Ray tells these two apart from other failures only by its wording. Until it knows that a node
# is dead, it calls the node's actors unavailable.
_NODE_LOST = re.compile("ActorUnavailableError|NodeDiedError|its node has died")
_UPDATE_STOPPED = "The update is stopped"


def read(earlier: Mapping[str, State] | None = None) -> dict[str, State]:
    """Slow with many applications: keep it off the event loop and the request path."""
    found = {}
    for name, details in sorted(ray_private.applications().items()):
        if state := _state(name, details):
            known = (earlier or {}).get(name)
            found[name] = _in_light_of(known, state, details) if known else state
    return found


def is_model(application: Mapping[str, Any]) -> bool:
    return _info(application) is not None


def is_deploying(application: Mapping[str, Any]) -> bool:
    """Serve calls a deploy failed also while it replaces a replica that died during it."""
    if application["status"] != "DEPLOY_FAILED":
        return application["status"] == "DEPLOYING"
    return any(
        _replaces_lost_node(each)
        or (
            each.get("status_trigger") == "HEALTH_CHECK_FAILED"
            and _UPDATE_STOPPED not in each.get("message", "")
        )
        for each in application.get("deployments", {}).values()
    )


def failure(application: Mapping[str, Any]) -> str | None:
    """Why its latest version does not start."""
    deployment = application.get("deployments", {}).get(MODEL_DEPLOYMENT, {})
    message = deployment.get("message", "")
    if _cannot_start(deployment) or _OUR_ERROR.search(_plain(message)):
        return reason(message)
    return reason(application["message"]) if _gave_up(application) else None


def other_failures() -> dict[str, str]:
    """Why each application that is no model, such as the ingress, failed to start."""
    return {
        name: reason(each["deployments"].get("ingress", {}).get("message") or each["message"])
        for name, each in ray_private.applications().items()
        if _gave_up(each) and _state(name, each) is None
    }


def reason(message: str) -> str:
    """The cause, out of the tracebacks that Serve wraps it in."""
    message = _plain(message)
    if ours := _OUR_ERROR.findall(message):
        return ours[-1]
    if _NODE_LOST.search(message):
        return "Ray lost touch with a replica as it started: its node may have died. Deploy again."
    # This is Ray's wording. A test with real Ray holds it.
    if re.search("ActorDiedError|died unexpectedly", message) and "creation task" not in message:
        return (
            "The model's process died while loading, by a crash or for lack of memory. See its log."
        )
    return next((line for line in reversed(message.splitlines()) if line.strip()), "")[:600]


def _plain(message: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", message)


def _in_light_of(known: State, state: State, application: Mapping[str, Any]) -> State:
    """During an update the earlier version serves on, under its own limits."""
    if not application.get("deployments") and known.status in ("ready", "idle"):
        # Serve lists no deployments while a builder runs.
        update = "failed" if state.status == "failed" else "in progress"
        return replace(known, error=state.error, settled=state.settled, update=update)
    return replace(state, info=known.info) if state.update else state


def _state(name: str, application: Mapping[str, Any]) -> State | None:
    info = _info(application)
    if info is None or application["status"] == "DELETING":
        return None
    deployment = application.get("deployments", {}).get(MODEL_DEPLOYMENT, {})
    running = [each for each in deployment.get("replicas", []) if each["state"] == "RUNNING"]
    gave_up = _gave_up(application)
    if running:
        status: Status = "ready"
    elif deployment.get("target_num_replicas") == 0 and deployment["status"] != "DEPLOY_FAILED":
        status = "idle"
    else:
        status = "failed" if gave_up or _cannot_start(deployment) else "loading"
    update = None
    if any(each.get("version") != deployment.get("target_version") for each in running):
        update = "failed" if gave_up else "in progress"
    return State(
        name,
        status,
        info,
        frozenset(each["replica_id"] for each in running),
        application.get("route_prefix"),
        failure(application),
        _waiting_for(info, deployment) if status != "failed" else None,
        gave_up or (status != "loading" and deployment.get("status") == "HEALTHY"),
        update,
        any(each.get("node_id") for each in _starting(deployment)),
    )


def _gave_up(application: Mapping[str, Any]) -> bool:
    return application["status"] == "DEPLOY_FAILED" and not is_deploying(application)


def _cannot_start(deployment: Mapping[str, Any]) -> bool:
    is_failing = deployment.get("status_trigger") == "REPLICA_STARTUP_FAILED"
    return is_failing and not _replaces_lost_node(deployment)


def _replaces_lost_node(deployment: Mapping[str, Any]) -> bool:
    """Serve counts each replica that was starting on a lost node as a failure of the model."""
    message = deployment.get("message", "")
    is_retried = _starting(deployment) and _UPDATE_STOPPED not in message
    return bool(is_retried and _NODE_LOST.search(message))


def _info(application: Mapping[str, Any]) -> ModelInfo | None:
    deployment = application.get("deployments", {}).get(MODEL_DEPLOYMENT, {})
    info = ModelInfo.from_user_config(deployment.get("deployment_config", {}).get("user_config"))
    config = application.get("deployed_app_config") or {}
    if info or not _BUILDER.fullmatch(config.get("import_path", "")):
        return info
    # Its builder has not finished, or has failed.
    args = config.get("args") or {}
    with suppress(LoadError):
        return ModelInfo.of(ModelArgs.parse(args))
    return ModelInfo.of(ModelArgs(source=str(args.get("source") or "?")))


def _starting(deployment: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [each for each in deployment.get("replicas", []) if each["state"] == "STARTING"]


def _waiting_for(info: ModelInfo, deployment: Mapping[str, Any]) -> str | None:
    if all(each.get("node_id") for each in _starting(deployment)):
        return None
    most = max(node.get("GPU", 0) for node in resources.live_nodes())
    if most < info.gpus:
        return f"a node with {info.gpus:g} GPU; the largest in the cluster has {most:g}"
    return lacking(deployment, ray_private.free_resources())


def lacking(deployment: Mapping[str, Any], free: Mapping[str, Mapping[str, float]]) -> str | None:
    """What keeps the next replica from every node, given each node's free resources."""
    needs = {name: n for name, n in deployment.get("required_resources", {}).items() if n}
    limit = deployment["deployment_config"].get("max_replicas_per_node") or math.inf
    for name in [name for name in needs if name.startswith(ray_private.PER_NODE_RESOURCE)]:
        limit = min(limit, round(1 / needs.pop(name)))
    fitting = [
        node
        for node, left in free.items()
        if all(left.get(name, 0) >= needed for name, needed in needs.items())
    ]
    if fitting:
        held = Counter(
            each.get("node_id")
            for each in deployment["replicas"]
            if each.get("version") == deployment.get("target_version")
        )
        is_crowded = all(held[node] >= limit for node in fitting)
        return f"another node, since each may hold {limit} of its replicas" if is_crowded else None
    for name, needed in needs.items():
        if needed > (most := max((left.get(name, 0) for left in free.values()), default=0)):
            return (
                f"free resources: a replica needs {needed:g} {name}, and no node has over {most:g}"
            )
    return "one node with " + " and ".join(f"{n:g} {name}" for name, n in needs.items()) + " free"
