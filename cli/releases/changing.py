"""`rehost promote`, `rollback`, `reload` and `remove`, and how each change is reported."""

import sys
from typing import Any

from .. import output
from ..ingress import Ingress, path_of
from . import waiting
from .waiting import Change

_INTERRUPTED = 130  # as a shell reports Ctrl-C


def promote(name: str, url: str, kind: str | None, percent: float | None, as_json: bool) -> int:
    ingress, body = Ingress(url), {} if percent is None else {"percent": percent}
    changes = request(ingress, "POST", path_of(name, "promote", kind=kind), body)
    return finish(ingress, changes, as_json)


def rollback(name: str, url: str, kind: str | None, to: int | None, as_json: bool) -> int:
    ingress, body = Ingress(url), {} if to is None else {"to": to}
    before = ingress.get(path_of(name, kind=kind), "revisions")["revisions"]
    changes = request(ingress, "POST", path_of(name, "rollback", kind=kind), body)
    for change in changes:
        # A rollback either adds a revision, or cancels a canary or a release in progress.
        change["takesBack"] = any(each["number"] == change["revision"] for each in before)
    return finish(ingress, changes, as_json)


def reload(name: str, url: str, as_json: bool) -> int:
    ingress = Ingress(url)
    return finish(ingress, request(ingress, "POST", path_of(name, "reload"), {}), as_json)


def remove(name: str, url: str, kind: str | None, as_json: bool) -> int:
    ingress = Ingress(url)
    return finish(ingress, request(ingress, "DELETE", path_of(name, kind=kind)), as_json)


def request(ingress: Ingress, method: str, path: str, body: Any = None) -> list[Change]:
    try:
        return ingress.call(method, path, "changes", body)["changes"]
    except KeyboardInterrupt:
        output.note("\nIf the server has taken the change, it goes on. See `rehost history NAME`.")
        sys.exit(_INTERRUPTED)


def finish(ingress: Ingress, changes: list[Change], as_json: bool) -> int:
    """Waits for the changes, reports them, and returns the exit status."""
    try:
        ended = waiting.until_ended(ingress, changes)
    except KeyboardInterrupt:
        output.note(
            "\nThe release goes on without this command. `rehost history NAME` shows how it ends, "
            "and `rehost rollback NAME` cancels it."
        )
        return _INTERRUPTED
    if as_json:
        output.as_json({"changes": ended})
    else:
        output.say("\n".join(map(_sentence, ended)))
    return int(not all(each["ok"] for each in ended))


def _sentence(change: Change) -> str:
    name, number, action = output.label(change), change["revision"], change["action"]
    serves_on = f"Revision {change['serving']} serves on." if change["serving"] else ""
    if action == "remove":
        return f"{name} was removed." if change["ok"] else f"{name} stays. {change['error']}"
    if not change["ok"]:
        what = (
            f"the promotion of revision {number}" if action == "promote" else f"revision {number}"
        )
        return f"{name}: {what} failed. {change['error']}\n{serves_on}".rstrip()
    if action == "unchanged":
        return f"{name} is unchanged."
    if change.get("takesBack"):
        return f"{name}: revision {number} was {change['outcome']}. {serves_on}".rstrip()
    version = f", version {output.short_version(change['version'])}" if change["version"] else ""
    if change["outcome"] == "canary":
        target = change["name"] + " --endpoint" * (change["kind"] == "endpoint")
        return (
            f"{name} sends {change['percent']:g}% of its requests to revision {number}{version}.\n"
            f"End the canary with `rehost promote {target}` or `rehost rollback {target}`."
        )
    restores = f", which restores revision {change['restores']}" if change["restores"] else ""
    return f"{name} serves revision {number}{version}{restores}."
