"""Decides which revision of each endpoint is in force."""

from collections.abc import Callable, Collection

from ...configs.endpoint import Endpoint, models_of, require_sound
from .records import Record, Records, Revision

# Each model that cannot answer yet has a reason, and whether waiting may help.
Obstacle = tuple[str, bool]


def serving(records: Records) -> dict[str, Endpoint]:
    return _parsed(records, lambda record: record.serving)


def wanted(records: Records) -> dict[str, Endpoint]:
    return _parsed(records, lambda record: None if record.removal else record.wanted)


def leading_to(record: Record, endpoints: dict[str, Endpoint]) -> list[str]:
    """The endpoints that would lose a member if the name were removed."""
    if record.kind == "model" and record.name in endpoints:
        endpoints = {record.name: endpoints[record.name]}  # To all others it means that endpoint.
    elif record.kind == "endpoint":
        endpoints = {name: each for name, each in endpoints.items() if name != record.name}
    return [name for name, each in endpoints.items() if record.name in each.references]


def settle(records: Records, obstacle: Callable[[str], Obstacle | None]) -> dict[str, str]:
    """Puts each new revision in force once its models have loaded, so that no caller waits.

    Returns what each of the others is waiting for.
    """
    pending = {
        name: (record, revision)
        for (kind, name), record in records.items()
        if kind == "endpoint" and (revision := record.loading)
    }
    if not pending:
        return {}
    current, target = serving(records), serving(records) | wanted(records)
    if problem := _problem(target):
        for record, revision in pending.values():
            record.fail(
                revision, f"With those deployed at run time, the endpoints clash: {problem}"
            )
        return {}
    waiting = {}
    for name, (record, revision) in pending.items():
        found = _first(models_of(name, target), obstacle)
        # The Serve config's entry has nothing to protect unless the old one answers. It never
        # fails, since the same entry would not be applied again once its model is mended.
        if found and revision.file_digest:
            if name in current and not _first(models_of(name, current), obstacle):
                waiting[name] = found[0]
        elif found and found[1]:
            waiting[name] = found[0]
        elif found:
            record.fail(revision, found[0])
    ready = [name for name, (record, _) in pending.items() if record.loading]
    ready = [name for name in ready if name not in waiting]
    if _problem(current | {name: target[name] for name in ready}):
        return waiting | dict.fromkeys(ready, "It waits for the other endpoints' changes.")
    for name in ready:
        record, revision = pending[name]
        record.succeed(revision)
    return waiting


def finish_prunes(records: Records) -> None:
    """Removes each pruned name once no endpoint in force leads to it."""
    pruned = [record for record in records.values() if record.removal == "waiting"]
    if not pruned:
        return
    staying = _parsed(records, lambda record: None if record.removal else record.serving)
    is_changing = any(each.loading for each in records.values() if each.kind == "endpoint")
    if needed := [record for record in pruned if leading_to(record, staying)]:
        if not is_changing:  # An endpoint's change has failed, and it keeps its members.
            for record in needed:
                record.removal = None
            finish_prunes(records)
        return
    for record in pruned:
        record.remove()


def _first(models: Collection[str], obstacle: Callable[[str], Obstacle | None]) -> Obstacle | None:
    """A lasting obstacle comes before one that may pass."""
    return min(filter(None, map(obstacle, models)), key=lambda each: each[1], default=None)


def _problem(endpoints: dict[str, Endpoint]) -> str | None:
    try:
        require_sound(endpoints)
    except ValueError as error:
        return f"{error}."
    return None


def _parsed(records: Records, pick: Callable[[Record], Revision | None]) -> dict[str, Endpoint]:
    return {
        name: Endpoint.parse(revision.entry)
        for (kind, name), record in sorted(records.items())
        if kind == "endpoint" and (revision := pick(record))
    }
