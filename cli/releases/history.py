"""`rehost history`."""

from datetime import datetime
from typing import Any

from .. import output
from ..ingress import Ingress, path_of

_HEADINGS = ["Revision", "Time", "Outcome", "Share", "Via", "Key", "Version", "Source"]


def run(name: str, url: str, kind: str | None, as_json: bool) -> None:
    record = Ingress(url).get(path_of(name, kind=kind), "revisions")
    if as_json:
        output.as_json(record)
        return
    revisions = record["revisions"]
    shares = {record["serving"]: 100.0}
    for canary in (each for each in revisions if each["number"] == record["canary"]):
        shares = {record["serving"]: 100 - canary["percent"], record["canary"]: canary["percent"]}
    output.table(_HEADINGS, [_row(each, shares.get(each["number"])) for each in revisions])
    remarks = [f"Revision {each['number']}: {each['error']}" for each in revisions if each["error"]]
    remarks += filter(None, map(schedule, revisions))
    if record["overridesFile"]:
        remarks.append(f"{name} overrides the server's Serve config.")
    for remark in filter(None, [*remarks, record["progress"]]):
        output.say(f"\n{remark}")


def schedule(revision: dict[str, Any]) -> str | None:
    if revision["outcome"] != "canary" or not revision["steps"]:
        return None
    steps = ", ".join(
        f"{each['percent']:g}% for {each['waitS']:.0f} s" for each in revision["steps"]
    )
    return f"Revision {revision['number']} is promoted after these steps: {steps}."


def _row(revision: dict[str, Any], share: float | None) -> list[object]:
    restores = f" to {revision['restores']}" if revision["restores"] else ""
    return [
        revision["number"],
        f"{datetime.fromtimestamp(revision['createdAt']).astimezone():%Y-%m-%d %H:%M:%S %Z}",
        revision["outcome"],
        None if share is None else f"{share:g}%",
        revision["via"] + restores,
        revision["key"],
        output.short_version(revision["version"]),
        revision["source"],
    ]
