"""Converts Serve's application details into a `State` for each model."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from . import ray_private, resources, serve_config
from .model_info import MODEL_DEPLOYMENT, ModelInfo, Origin, salvaged
from .state import State, Status

_OUR_ERROR = re.compile(r"^(?:\w+: )?rehost\.\S+(?:Error|Outage): (.*)", re.MULTILINE)
# Only the wording of Ray's messages identifies a lost node or a stopped update. Until Ray knows
# that a node is dead, it reports the node's actors as unavailable.
_NODE_LOST = re.compile("ActorUnavailableError|NodeDiedError|its node has died")
_UPDATE_STOPPED = "The update is stopped"


def read(earlier: Mapping[str, State] | None = None) -> dict[str, State]:
    """Read every model's state.

    This is slow with many applications, so keep it off the event loop and the request path.
    """
    return states(ray_private.applications(), ray_private.replica_metadata(), earlier or {})


def states(
    applications: Mapping[str, Mapping[str, Any]],
    metadata: Mapping[str, Mapping[str, Any]],
    earlier: Mapping[str, State],
) -> dict[str, State]:
    found = {}
    for name, details in sorted(applications.items()):
        if state := _state(name, details):
            found[name] = _as_served(state, details, metadata.get(name, {}), earlier.get(name))
    return found


def origin(application: Mapping[str, Any]) -> Origin | None:
    """Return what the application's latest version was built from, or None while it is built."""
    config = _user_config(application)
    return (
        Origin(**config["origin"]) if isinstance(config, Mapping) and "origin" in config else None
    )


def running(application: Mapping[str, Any], deployment: str) -> list[dict[str, Any]]:
    replicas = application.get("deployments", {}).get(deployment, {}).get("replicas", [])
    return [each for each in replicas if each["state"] == "RUNNING"]


def is_deploying(application: Mapping[str, Any]) -> bool:
    """Return whether Serve is still deploying the application.

    Serve also reports DEPLOY_FAILED while it replaces a replica that died during the deploy.
    """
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
    """Return why the application's latest version does not start, or None."""
    deployment = application.get("deployments", {}).get(MODEL_DEPLOYMENT, {})
    message = deployment.get("message", "")
    if _cannot_start(deployment) or _OUR_ERROR.search(_without_colours(message)):
        return reason(message)
    return reason(application["message"]) if has_given_up(application) else None


def other_failures() -> dict[str, str]:
    """Return the startup errors of the applications that are not models, such as the ingress."""
    found = {}
    for name, each in ray_private.applications().items():
        if has_given_up(each) and _state(name, each) is None:
            failed = [d for d in each["deployments"].values() if d["status"] == "DEPLOY_FAILED"]
            found[name] = reason([*failed, each][0]["message"])
    return found


def reason(message: str) -> str:
    """Extract the cause from the tracebacks that Serve wraps it in."""
    message = _without_colours(message)
    if ours := _OUR_ERROR.findall(message):
        return ours[-1]
    if _NODE_LOST.search(message):
        return "Ray lost touch with a replica as it started: its node may have died. Deploy again."
    # This matches Ray's wording, which a test against real Ray checks.
    if re.search("ActorDiedError|died unexpectedly", message) and "creation task" not in message:
        return (
            "The model's process died while loading, by a crash or for lack of memory. See its log."
        )
    return next((line for line in reversed(message.splitlines()) if line.strip()), "")[:600]


def _without_colours(message: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", message)


def _as_served(
    state: State, application: Mapping[str, Any], metadata: Mapping[str, Any], known: State | None
) -> State:
    """Adjust the state during an update, when the earlier version serves with its own limits."""
    deployment = application.get("deployments", {}).get(MODEL_DEPLOYMENT)
    if not deployment:  # Serve lists no deployments while a builder runs, or after it has failed.
        update = "failed" if state.status == "failed" else "in progress"
        if metadata:
            state = replace(state, status="ready", replicas=frozenset(metadata), update=update)
        elif known and known.status == "idle":
            state = replace(state, status="idle", info=known.info, update=update)
    latest = {
        each["replica_id"]
        for each in running(application, MODEL_DEPLOYMENT)
        if deployment and each.get("version") == deployment.get("target_version")
    }
    of_earlier = (each for replica, each in metadata.items() if replica not in latest)
    info = next(filter(None, map(ModelInfo.from_user_config, of_earlier)), None)
    return replace(state, info=info) if info and state.update else state


def _state(name: str, application: Mapping[str, Any]) -> State | None:
    info = _info(application)
    if info is None or application["status"] == "DELETING":
        return None
    deployment = application.get("deployments", {}).get(MODEL_DEPLOYMENT, {})
    replicas = running(application, MODEL_DEPLOYMENT)
    gave_up = has_given_up(application)
    if replicas:
        status: Status = "ready"
    elif deployment.get("target_num_replicas") == 0 and deployment["status"] != "DEPLOY_FAILED":
        status = "idle"
    else:
        status = "failed" if gave_up or _cannot_start(deployment) else "loading"
    update = None
    if any(each.get("version") != deployment.get("target_version") for each in replicas):
        update = "failed" if gave_up else "in progress"
    return State(
        name,
        status,
        info,
        frozenset(each["replica_id"] for each in replicas),
        application.get("route_prefix"),
        failure(application),
        _waiting_for(info, deployment) if status != "failed" else None,
        gave_up or (status != "loading" and deployment.get("status") == "HEALTHY"),
        update,
        any(each.get("node_id") for each in _starting(deployment)),
        deployment.get("target_num_replicas", 1),
    )


def has_given_up(application: Mapping[str, Any]) -> bool:
    return application["status"] == "DEPLOY_FAILED" and not is_deploying(application)


def _cannot_start(deployment: Mapping[str, Any]) -> bool:
    is_failing = deployment.get("status_trigger") == "REPLICA_STARTUP_FAILED"
    return is_failing and not _replaces_lost_node(deployment)


def _replaces_lost_node(deployment: Mapping[str, Any]) -> bool:
    """Return whether Serve is only replacing replicas that were starting on a lost node.

    Serve counts each of those as a startup failure of the model.
    """
    message = deployment.get("message", "")
    is_retried = _starting(deployment) and _UPDATE_STOPPED not in message
    return bool(is_retried and _NODE_LOST.search(message))


def _info(application: Mapping[str, Any]) -> ModelInfo | None:
    info = ModelInfo.from_user_config(_user_config(application))
    entry = application.get("deployed_app_config") or {}
    if info or not serve_config.is_built_by("model", entry):
        return info
    return ModelInfo.of(salvaged(entry.get("args") or {}))  # The builder has not succeeded yet.


def _user_config(application: Mapping[str, Any]) -> Any:
    deployment = application.get("deployments", {}).get(MODEL_DEPLOYMENT, {})
    return deployment.get("deployment_config", {}).get("user_config")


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
    """Return why no node can take the next replica, given each node's free resources, or None."""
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
