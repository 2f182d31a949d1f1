"""The changes that users ask for. Each only edits the records, and the reconciler does the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ...configs.errors import suggest
from ...handlers.errors import BadRequest, Conflict, ModelNotFound
from ..requests.author import Author
from . import endpoints
from .records import Key, Kind, Record, Records, Revision

Action = Literal["create", "update", "unchanged", "remove", "promote", "rollback", "reweight"]


@dataclass(frozen=True)
class Change:
    name: str
    kind: Kind
    action: Action
    revision: int | None = None
    keys: list[str] = field(default_factory=list)  # the settings that differ


def find(records: Records, name: str, kind: Kind | None = None) -> Record:
    """Find a name's record. If a model and an endpoint share the name, prefer the model."""
    kinds: list[Kind] = [kind] if kind else ["model", "endpoint"]
    found = [records[each, name] for each in kinds if (each, name) in records]
    if not found:
        known = [other for each, other in records if each in kinds]
        raise ModelNotFound(f"Nothing is deployed as {name[:200]!r}. {suggest(name[:200], known)}")
    return max(found, key=lambda record: bool(record.wanted))


def deploy(
    records: Records,
    key: Key,
    entry: Mapping[str, Any],
    author: Author,
    percent: float | None = None,
    **more: Any,
) -> Change:
    """Add a revision to a name's record. `more` holds further fields of the revision."""
    record = records.setdefault(key, Record(kind=key[0], name=key[1]))
    _require_no_release(record, allow_canary=percent is not None)
    if percent is not None and not record.serving:
        raise Conflict(f"{record.name} does not serve yet, so deploy it without a canary first.")
    revision = record.add(_revision(entry, author, percent=percent, **more))
    return _change(record, "update" if record.serving else "create", revision)


def reload(record: Record, listed: Mapping[str, Any] | None, author: Author) -> Change:
    """Add a revision that loads the model's source again.

    `listed` is the name's entry in the Serve config, which is tried even if it failed before.
    """
    if record.kind != "model":
        raise BadRequest(f"{record.name} is an endpoint, and has no source. Reload its models.")
    _require_no_release(record)
    if listed is not None and record.follows_file:
        revision = _revision(listed, author, file_digest=record.applied_digest)
    elif record.serving:
        revision = _copy(record, record.serving, author)
    else:
        raise Conflict(f"{record.name} does not serve. Use `rehost deploy`.")
    return _change(record, "update", record.add(revision))


def promote(record: Record, percent: float | None = None) -> Change:
    """Promote the canary, or with `percent` only change its share. Both cancel its steps."""
    _require_no_release(record, allow_canary=True)
    if not (canary := record.canary):
        raise Conflict(f"{record.name} has no canary. Start one with `rehost deploy --canary`.")
    canary.drop_steps()
    if percent is not None:
        canary.percent = percent
        return _change(record, "reweight", canary)
    canary.outcome, canary.error = "promoting", None
    return _change(record, "promote", canary)


def rollback(record: Record, to: int | None, author: Author) -> Change:
    """Cancel the loading revision or canary.

    If there is none, or if `to` names an earlier revision, release an earlier revision again.
    """
    on_trial = record.loading or record.canary
    if on_trial and to in (None, record.serving_number):
        canary = record.canary
        record.cancel_changes()
        if canary:
            canary.outcome = "rolled back"
        return _change(record, "rollback", on_trial)
    target = record.previous() if to is None else record.numbered(to)
    if not target:
        which = "earlier revision that served" if to is None else f"revision {to}"
        raise Conflict(f"{record.name} has no {which}. See `rehost history {record.name}`.")
    if target is record.serving:
        raise Conflict(f"{record.name} already serves revision {target.number}.")
    if target.outcome not in ("released", "rolled back"):
        raise Conflict(
            f"Revision {target.number} of {record.name} was never released: its outcome is "
            f"{target.outcome!r}. See `rehost history {record.name}`."
        )
    revision = _copy(record, target, author)
    revision.version, revision.restores = target.version, target.restores or target.number
    record.cancel_changes()
    return _change(record, "rollback", record.add(revision))


def remove(records: Records, record: Record) -> Change:
    if record.removal == "done":
        raise ModelNotFound(f"{record.name} has already been removed.")
    for each in (endpoints.in_force(records), endpoints.coming(records)):
        if record.wanted and (users := endpoints.leading_to(record, each)):
            raise Conflict(
                f"The endpoint {users[0]} leads to the {record.kind} {record.name}. Change or "
                "remove that endpoint first."
            )
    record.remove()
    return _change(record, "remove")


def prune(record: Record, after: list[str]) -> Change:
    record.removal, record.prune_after = "waiting", after
    return _change(record, "remove")


def keep(record: Record) -> Change:
    record.keep()
    return _change(record, "unchanged", record.serving)


def _require_no_release(record: Record, allow_canary: bool = False) -> None:
    if changing := record.changing:
        raise Conflict(
            f"Revision {changing.number} of {record.name} is still {changing.outcome}. Wait for "
            f"it, or cancel it with `rehost rollback {record.name}`."
        )
    if (canary := record.canary) and not allow_canary:
        raise Conflict(
            f"Revision {canary.number} of {record.name} is a canary. End that first, with "
            f"`rehost promote {record.name}` or `rehost rollback {record.name}`."
        )


def _copy(record: Record, revision: Revision, author: Author) -> Revision:
    if revision.lacks_secrets:
        raise Conflict(
            f"The store did not keep the variables of {record.name}'s revision {revision.number}, "
            "since REHOST_STATE_KEY was not set. Deploy its settings again."
        )
    return _revision(revision.entry, author, label=revision.label)


def _revision(entry: Mapping[str, Any], author: Author, **more: Any) -> Revision:
    return Revision(entry=dict(entry), via=author.via, key=author.rights.key, **more)


def _change(record: Record, action: Action, revision: Revision | None = None) -> Change:
    return Change(record.name, record.kind, action, revision and revision.number)
