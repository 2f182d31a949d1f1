"""A record as the control API shows it. No revision's settings are shown, as they may be secret."""

from typing import Any

from ..cluster.state import canary_of
from .observation import Observation
from .reconciler import Reconciler, progress
from .records import Record, Revision


def report(record: Record, reconciler: Reconciler, seen: Observation) -> dict[str, Any]:
    names = {record.name, canary_of(record.name)} if record.kind == "model" else set()
    is_left = bool(names & seen.remaining)
    return {
        "name": record.name,
        "kind": record.kind,
        "serving": record.serving_number,
        "canary": record.canary and record.canary.number,
        "overridesFile": record.overrides_file,
        "removing": record.removal == "waiting" or (record.removal == "done" and is_left),
        "error": reconciler.error_of(record.name) if record.kind == "model" else None,
        "progress": _progress(record, reconciler, seen),
        "revisions": list(map(_revision, record.revisions)),
    }


def _progress(record: Record, reconciler: Reconciler, seen: Observation) -> str | None:
    if not (changing := record.changing):
        return None
    if record.kind == "endpoint":
        return reconciler.waiting_endpoints.get(record.name)
    name = record.name if changing is record.wanted else canary_of(record.name)
    return progress(record, seen.applications.get(name))


def _revision(revision: Revision) -> dict[str, Any]:
    source = revision.entry.get("args", {}).get("source")
    return {
        "number": revision.number,
        "createdAt": revision.created_at,
        "key": revision.key,
        "via": revision.via,
        "source": source and str(source),
        "version": revision.version,
        "percent": revision.percent,
        "steps": [{"percent": each.percent, "waitS": each.wait_s} for each in revision.steps],
        "autoRollback": revision.rolls_back,
        "restores": revision.restores,
        "outcome": revision.outcome,
        "error": revision.error,
        "errorStatus": revision.error_status if revision.error else None,
    }
