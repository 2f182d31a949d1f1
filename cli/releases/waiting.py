"""Follows the changes that the ingress has accepted, until each has succeeded or failed."""

import time
from typing import Any

from .. import output
from ..ingress import Ingress, Unavailable

Change = dict[str, Any]
Record = dict[str, Any]

_POLL_S = 0.25
_RETRY_FOR_S = 120  # how long to wait for a server that may be restarting


def until_ended(ingress: Ingress, changes: list[Change]) -> list[Change]:
    """Wait until every change has ended, and return each merged with its `result`."""
    results: dict[int, dict[str, Any]] = {}
    shown: dict[int, str] = {}
    with output.spinner("Waiting"):
        while True:
            records = _records(ingress)
            for index, change in enumerate(changes):
                record = records.get((change["kind"], change["name"]))
                if index in results:
                    continue
                if ended := result(change, record):
                    results[index] = ended
                elif record and shown.get(index) != (progress := _progress(change, record)):
                    output.note(progress)
                    shown[index] = progress
            if len(results) == len(changes):
                return [change | results[index] for index, change in enumerate(changes)]
            time.sleep(_POLL_S)


def result(change: Change, record: Record | None) -> dict[str, Any] | None:
    """Return the change's result, or None while it is in progress."""
    action, serving = change["action"], record and record["serving"]

    def ended(error: str | None = None, **facts: Any) -> dict[str, Any]:
        return {"ok": error is None, "error": error, "serving": serving, **facts}

    if action == "remove":
        if record and record["removing"]:
            return None
        return ended(
            "The rest of the deploy failed, or an endpoint leads to it." if serving else None
        )
    if action == "unchanged" and change["revision"] is None:
        return ended()
    numbered = {each["number"]: each for each in record["revisions"]} if record else {}
    if not (revision := numbered.get(change["revision"])):
        return ended("It was removed meanwhile.")
    if (outcome := revision["outcome"]) in ("loading", "promoting"):
        return None
    facts = {key: revision[key] for key in ("outcome", "version", "percent", "restores")}
    is_good = outcome == "released" or (outcome == "canary" and action != "promote")
    if is_good or change.get("takesBack"):
        return ended(**facts)
    return ended(revision["error"] or f"It was {outcome} by another change.", **facts)


def _progress(change: Change, record: Record) -> str:
    doing = {
        "remove": "being removed",
        "promote": f"promoting revision {change['revision']}",
    }.get(change["action"], f"loading revision {change['revision']}")
    return f"{output.label(change)}: {doing}. {record['progress'] or ''}".rstrip()


def _records(ingress: Ingress) -> dict[tuple[str, str], Record]:
    deadline, has_warned = time.monotonic() + _RETRY_FOR_S, False
    while True:
        try:
            found = ingress.names()
            if found["store"]["error"] and not found["names"]:  # The store has not been read yet.
                raise Unavailable(found["store"]["error"])
            return {(each["kind"], each["name"]): each for each in found["names"]}
        except Unavailable as error:
            if time.monotonic() > deadline:
                raise output.Unable(
                    f"{error.message} The change was accepted, and `rehost history NAME` will "
                    "show how it ends."
                ) from None
            if not has_warned:
                output.note(f"{error.message} Retrying.")
            has_warned = True
            time.sleep(_POLL_S)
