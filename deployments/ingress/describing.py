"""A model's description: Serve's view of it, with its replicas' own reports."""

from typing import Any
from weakref import WeakKeyDictionary

from ..telemetry.figures import Figures
from .client import ModelClient

_FAILED_UPDATE = (
    "The last release failed, and the earlier revision serves on. Deploy one that works, or mend "
    "the source and run `rehost reload`."
)
_OF_A_CANARY = ("revision", "status", "replicas", "version", "lastError")

# Each model's last report, and its replicas at that time. An idle model has no replica to ask.
_reports: WeakKeyDictionary[ModelClient, tuple[frozenset[str], dict[str, Any]]] = (
    WeakKeyDictionary()
)


async def describe(
    client: ModelClient, canary: ModelClient | None, percent: float | None, live: bool
) -> dict[str, Any]:
    found = await _describe(client, live)
    if canary:
        own = await _describe(canary, live)
        found["canary"] = {"percent": percent} | {k: own[k] for k in _OF_A_CANARY if k in own}
    return found


def add_traffic(description: dict[str, Any], by_revision: dict[int | None, Any]) -> None:
    for each in filter(None, [description, description.get("canary")]):
        each["lastMinute"] = by_revision.get(each["revision"]) or Figures().traffic(1)


async def _describe(client: ModelClient, live: bool) -> dict[str, Any]:
    report, state = await _report(client, live), client.state
    found = {
        "modelName": state.name,
        "modelUrl": state.info.source,
        "replicas": len(state.replicas),
        "contract": state.info.contract,
        **report,
        "status": report.get("status", "ready") if state.status == "ready" else state.status,
        "revision": state.revision,
        "overridesFile": state.overrides_file,
        "routePrefix": state.route_prefix,
        "waitingFor": state.waiting_for,
        "lastError": state.error or report.get("lastError"),
    }
    if state.status == "ready" and not client.links:
        found["status"] = "loading"
        found["lastError"] = client.unreachable or found["lastError"]
    if silent := [link.address for link in client.open_links if link.is_silent]:
        found["lastError"] = f"The replica at {', '.join(silent)} does not answer the ingress."
    if state.update:
        found["update"] = state.update
    if state.update == "failed":
        found["advice"] = _FAILED_UPDATE
    return found


async def _report(client: ModelClient, live: bool) -> dict[str, Any]:
    links, (asked, report) = client.links, _reports.get(client, (frozenset(), {}))
    # A report has a status only while the replica has no worker. That may end soon, so ask again.
    if links and (live or client.state.replicas != asked or "status" in report):
        # Ask the newest replica first, since it has the latest version.
        for link in reversed(links):
            report = await link.ask("description") or report
            if "status" not in report:
                break
        _reports[client] = client.state.replicas, report
    return report
