"""Decides which revision of each endpoint is in force."""

from collections.abc import Callable, Collection

from ...configs import ModelArgs
from ...configs.endpoint import Endpoint, models_of, require_sound
from ..cluster.model_info import salvaged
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


def models_args(records: Records, name: str) -> list[ModelArgs]:
    """The settings of the models that an endpoint leads to, or the default ones."""
    known = serving(records) | wanted(records)
    models = models_of(name, known) if name in known and not _problem(known) else []
    revisions = [records["model", each].wanted for each in models if ("model", each) in records]
    return [salvaged(each.entry.get("args", {})) for each in revisions if each] or [salvaged({})]


def pipeline_stages(records: Records) -> dict[str, float]:
    """For how long a request that begins now may still call each stage of a pipeline.

    It finishes under the routing table that it began with, so a prune has to wait that long.
    """
    found: dict[str, float] = {}
    if not any(record.removal == "waiting" for record in records.values()):
        return found
    current = serving(records)
    for name, endpoint in current.items():
        if endpoint.pipeline and not _problem(current):
            limit_s = endpoint.timeout_s or max(a.timeout_s for a in models_args(records, name))
            found |= {each: max(found.get(each, 0), limit_s) for each in models_of(name, current)}
    return found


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
    current = _parsed(records, lambda record: None if record.removal else record.serving)
    changed = {name: Endpoint.parse(revision.entry) for name, (_, revision) in pending.items()}
    target, clashes = _without_clashes(current, changed)
    waiting = {}
    for name, (record, revision) in pending.items():
        found = clashes.get(name) or _first(models_of(name, target), obstacle)
        # The Serve config's entry never fails, since it would not be applied again once the cause
        # is mended. It waits for its models only if the old revision answers meanwhile.
        if found and revision.file_digest:
            if name in clashes or (name in current and _answers(name, current, obstacle)):
                waiting[name] = found[0]
        elif found and found[1]:
            waiting[name] = found[0]
        elif found:
            record.fail(revision, found[0])
    ready = {n: changed[n] for n in changed if pending[n][0].loading and n not in waiting}
    _, too_early = _without_clashes(current, ready)
    for name in ready.keys() - too_early.keys():
        record, revision = pending[name]
        record.succeed(revision)
    return waiting | dict.fromkeys(too_early, "It waits for the other endpoints' changes.")


def finish_prunes(records: Records, in_use: Collection[str]) -> None:
    """Removes pruned names once the rest of their deploy has loaded. If that fails, all stay."""
    pruned = [record for record in records.values() if record.removal == "waiting"]
    if not pruned:
        return
    outcomes = {each.id: each.outcome for record in records.values() for each in record.revisions}
    ready = []
    for record in pruned:
        of_deploy = {outcomes.get(each) for each in record.prune_after}
        if of_deploy - {"loading", "released"}:
            record.keep()
        elif "loading" not in of_deploy:
            ready.append(record)
    staying = _parsed(records, lambda record: None if record.removal else record.serving)
    is_needed = any(leading_to(record, staying) for record in ready)
    for record in ready:
        if is_needed:
            record.keep()
        elif record.kind == "endpoint" or record.name not in in_use:
            record.remove()


def _without_clashes(
    current: dict[str, Endpoint], changed: dict[str, Endpoint]
) -> tuple[dict[str, Endpoint], dict[str, Obstacle]]:
    """The endpoints with each change that makes no cycle and shares no route, and why others do."""
    if not _problem(current | changed):
        return current | changed, {}
    target, clashes = dict(current), {}
    for name, endpoint in changed.items():
        if problem := _problem(target | {name: endpoint}):
            clashes[name] = f"It clashes with the other endpoints: {problem}", False
        else:
            target[name] = endpoint
    return target, clashes


def _answers(
    name: str, endpoints: dict[str, Endpoint], obstacle: Callable[[str], Obstacle | None]
) -> bool:
    return not _first(models_of(name, endpoints), obstacle)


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
