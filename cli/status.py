"""`rehost status`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from . import output
from .ingress import Ingress
from .releases import history

Reading = dict[str, Any]
Description = dict[str, Any]

_WATCH_EVERY_S, _UNKNOWN_NAMES = 2, 20
_COLUMNS = {
    "Model": "modelName",
    "State": "state",
    "Version": "shortVersion",
    "Replicas": "replicas",
    "Workers": "workers",
    "MB": "memoryMb",
    "Revision": "revision",
    "Share": "share",
    "Req/s": "requestsPerSecond",
    "Median ms": "medianMs",
    "p99 ms": "p99Ms",
    "Errors": "errors",
    "Device": "device",
    "Batching": "batched",
}


def run(url: str, watch: bool, as_json: bool) -> int:
    found = _read(ingress := Ingress(url))
    if not watch:
        _show(found, as_json)
        described = [*found["models"], *found.get("endpoints", [])]
        return int(any(each["status"] == "failed" for each in described))
    with suppress(KeyboardInterrupt):
        while True:
            click.clear()  # This does nothing unless the output is a terminal.
            _show(found, as_json)
            found = _next_reading(ingress)
    return 0


def _next_reading(ingress: Ingress) -> Reading:
    while True:
        time.sleep(_WATCH_EVERY_S)
        try:
            return _read(ingress)
        except output.Unable as error:  # The server may be restarting.
            output.note(error.message)


def _read(ingress: Ingress) -> Reading:
    found: Reading = {"models": []}
    token = "0"
    while token:
        page = ingress.get(f"/models?live=true&next_page_token={token}", "models")
        found["models"] += page["models"]
        token = page.get("nextPageToken")
    if endpoints := ingress.get("/endpoints", "endpoints")["endpoints"]:
        found["endpoints"] = endpoints
    try:
        found |= ingress.names()
    except output.Unable as error:  # Models serve without the reconciler, so they are still shown.
        return found | {"names": [], "store": {"address": None, "error": error.message}}
    try:
        return _with_figures(found, ingress.get("/control/figures", "names"))
    except output.Unable as error:
        output.note(error.message)
        return found


def _with_figures(found: Reading, figures: Reading) -> Reading:
    by_key = {(each["kind"], each["name"]): each for each in figures["names"]}
    for kind, shown in ("model", ["failingSince"]), ("endpoint", ["failingSince", "lastMinute"]):
        for each in found.get(f"{kind}s", []):
            own = by_key.get((kind, each[f"{kind}Name"]), {})
            each |= {key: own.get(key) for key in shown}
    return found | {"unknownNames": figures["unknownNames"]}


def _show(found: Reading, as_json: bool) -> None:
    if as_json:
        output.as_json(found)
        return
    if models := found["models"]:
        output.table(list(_COLUMNS), [row for model in models for row in _rows(model)])
    else:
        output.say("No model is loaded.")
    if endpoints := found.get("endpoints"):
        records = {each["name"]: each for each in found["names"] if each["kind"] == "endpoint"}
        output.say()
        output.table(
            ["Endpoint", "State", "Models", "Backlog", "Revision", "Req/s", "Errors", "Last error"],
            [_endpoint_row(each, records.get(each["endpointName"], {})) for each in endpoints],
        )
    if unknown := found.get("unknownNames"):
        output.say()
        output.table(
            ["Unknown name", "Requests", "Last at", "Key", "From"],
            [_unknown_row(each) for each in unknown[:_UNKNOWN_NAMES]],
        )
        if more := len(unknown[_UNKNOWN_NAMES:]):
            output.say(f"--json has {more} more.")
    for remark in _remarks(found):
        output.say(f"\n{remark}")


def _rows(model: Description) -> list[list[object]]:
    """Return a row for the serving revision, and one for any canary."""
    update = f", update {model['update']}" if model.get("update") else ""
    state, canary = model["status"] + update, model.get("canary")
    if not canary:
        return [_row(model, state, 100)]
    trouble = "" if canary["status"] == "ready" else f", {canary['status']}"
    return [
        _row(model, state, 100 - canary["percent"]),
        _row({"modelName": model["modelName"], **canary}, f"canary{trouble}", canary["percent"]),
    ]


def _row(revision: Description, state: str, percent: float) -> list[object]:
    shown = {
        "state": state,
        "share": f"{percent:g}%",
        "shortVersion": output.short_version(revision.get("version")),
        "batched": (revision.get("batching") or "").partition(":")[0],
    }
    return list(map((revision | revision.get("lastMinute", {}) | shown).get, _COLUMNS.values()))


def _endpoint_row(endpoint: Description, record: Description) -> list[object]:
    shown = record.get("serving")
    for each in record.get("revisions", []):
        if each["number"] == record["canary"]:
            shown = f"{shown}, canary {each['number']} at {each['percent']:g}%"
    return [
        endpoint["endpointName"],
        endpoint["status"],
        ", ".join(endpoint["models"]),
        endpoint.get("backlog"),
        shown,
        *map((endpoint.get("lastMinute") or {}).get, ("requestsPerSecond", "errors")),
        endpoint["lastError"],
    ]


def _unknown_row(asked: Description) -> list[object]:
    at = _time(asked["lastAt"])
    return [asked["name"], asked["requests"], at, asked["lastKey"], asked["lastAddress"]]


def _time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def _remarks(found: Reading) -> Iterator[str]:
    for each in [*found["models"], *found.get("endpoints", [])]:
        if since := each.get("failingSince"):
            name = each.get("modelName") or each["endpointName"]
            yield f"{name}: Errors began at {_time(since)}. See `rehost logs {name} --errors`."
    for model in found["models"]:
        waiting = model.get("waitingFor") and f"It is waiting for {model['waitingFor']}."
        error = model.get("lastError") and f"Last error: {model['lastError']}"
        for remark in filter(None, [error, waiting, model.get("advice")]):
            yield f"{model['modelName']}: {remark}"
    errors = {model["modelName"]: model.get("lastError") for model in found["models"]}
    for record in found["names"]:
        name, latest = record["name"], (record["revisions"] or [{}])[-1]
        label = output.label(record)
        if record["overridesFile"]:
            how = f"Revision {record['serving']}" if record["serving"] else "Its removal"
            yield f"{label}: {how} overrides the Serve config, until its entry there changes."
        if latest.get("outcome") in ("loading", "promoting") and record["serving"]:
            progress = record["progress"] or ""
            yield f"{label}: Revision {latest['number']} is {latest['outcome']}. {progress}".strip()
        elif latest.get("error") not in (None, errors.get(name)):
            how = "was rolled back" if latest["outcome"] == "rolled back" else "failed"
            yield f"{label}: Revision {latest['number']} {how}. {latest['error']}"
        for schedule in filter(None, map(history.schedule, record["revisions"])):
            yield f"{label}: {schedule}"
    if error := found["store"]["error"]:
        yield f"No change can be made. {error}"
