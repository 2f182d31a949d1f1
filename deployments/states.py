"""Reads Serve's account of its applications into the state of each model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import ray

from ..configs import ModelArgs
from . import ray_private
from .card import MODEL_DEPLOYMENT, Card

Status = Literal["loading", "ready", "idle", "failed"]

_BUILDER = re.compile(r"rehost\.deployments(\.builders)?[:.]model")
_OUR_ERROR = re.compile(r"^(?:\w+: )?rehost\.\S+(?:Error|Outage): (.*)", re.MULTILINE)


@dataclass(frozen=True)
class State:
    name: str
    status: Status
    card: Card
    replicas: frozenset[str] = frozenset()
    route_prefix: str | None = None
    error: str | None = None
    waiting_for: str | None = None
    settled: bool = True  # False while Serve is changing it


def read(earlier: Mapping[str, State] | None = None) -> dict[str, State]:
    """Slow with many applications: keep it off the event loop and the request path."""
    found = {}
    for name, details in sorted(ray_private.applications().items()):
        if state := _state(name, details):
            # After a refused update the earlier version serves on, under its own limits.
            known = earlier.get(name) if earlier and not state.card.contract else None
            found[name] = replace(state, card=known.card) if known and state.replicas else state
    return found


def other_failures() -> dict[str, str]:
    """Why each application that is no model, such as the ingress, failed to start."""
    return {
        name: reason(each["deployments"].get("ingress", {}).get("message") or each["message"])
        for name, each in ray_private.applications().items()
        if each["status"] == "DEPLOY_FAILED" and _state(name, each) is None
    }


def reason(message: str) -> str:
    """The cause, out of the tracebacks that Serve wraps it in."""
    message = re.sub(r"\x1b\[[\d;]*m", "", message)
    if ours := _OUR_ERROR.findall(message):
        return ours[-1]
    if re.search("ActorDiedError|died unexpectedly", message) and "creation task" not in message:
        return (
            "The model's process died while loading, by a crash or for lack of memory. See its log."
        )
    return next((line for line in reversed(message.splitlines()) if line.strip()), "")[:600]


def _state(name: str, application: Mapping[str, Any]) -> State | None:
    deployment = application.get("deployments", {}).get(MODEL_DEPLOYMENT, {})
    card = Card.from_user_config(deployment.get("deployment_config", {}).get("user_config"))
    card = card or _provisional_card(application.get("deployed_app_config") or {})
    if card is None or application["status"] == "DELETING":
        return None
    running = [each for each in deployment.get("replicas", []) if each["state"] == "RUNNING"]
    message = deployment.get("message", "")
    gave_up = application["status"] == "DEPLOY_FAILED"
    cannot_restart = deployment.get("status") == "UNHEALTHY" and "failed to start" in message
    if running:
        status: Status = "ready"
    elif deployment.get("target_num_replicas") == 0 and deployment["status"] != "DEPLOY_FAILED":
        status = "idle"
    else:
        status = "failed" if gave_up or cannot_restart else "loading"
    error = None
    if "failed to start" in message or gave_up:
        error = reason(message if "failed to start" in message else application["message"])
    return State(
        name,
        status,
        card,
        frozenset(each["replica_id"] for each in running),
        application.get("route_prefix"),
        error,
        _waiting_for(card, message) if status == "loading" else None,
        gave_up or (status != "loading" and deployment.get("status") == "HEALTHY"),
    )


def _provisional_card(config: Mapping[str, Any]) -> Card | None:
    """For a model whose builder has not finished, or has failed."""
    if not _BUILDER.fullmatch(config.get("import_path", "")):
        return None
    return Card.of(ModelArgs(source=str((config.get("args") or {}).get("source") or "?")))


def _waiting_for(card: Card, message: str) -> str | None:
    if card.gpus:
        most = max(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"])
        if most < card.gpus:
            return f"a node with {card.gpus:g} GPU; the largest in the cluster has {most:g}"
    if needs := re.search(
        r"Resources required for each replica: (.*?), total resources available: (.*?)\. ", message
    ):
        return f"free resources: a replica needs {needs[1]}, and the cluster has {needs[2]} left"
    return None
