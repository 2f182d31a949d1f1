"""Decides which revision of each endpoint is in force."""

import json
from collections.abc import Callable, Collection
from functools import lru_cache

from ...configs import ModelArgs
from ...configs.endpoint import Endpoint, models_of, require_sound
from ..cluster.model_info import salvaged
from .records import Record, Records, Revision
from .split import Split, routes_of

# Why a model cannot answer yet, and whether waiting may help.
Blocker = tuple[str, bool]


def route_of(revision: Revision) -> Endpoint:
    """Parse an endpoint's revision.

    The result is cached, since every call and every reconciler step reads all routes.
    """
    return _parse(json.dumps(revision.entry))


@lru_cache(4096)
def _parse(entry: str) -> Endpoint:
    return Endpoint.parse(json.loads(entry))


def serving(records: Records) -> dict[str, Endpoint]:
    return _parsed(records, lambda record: record.serving)


def wanted(records: Records) -> dict[str, Endpoint]:
    return _parsed(records, lambda record: None if record.removal else record.wanted)


def in_force(records: Records) -> dict[str, Endpoint]:
    """Return the serving endpoints, each with its canary's route if it has one."""
    return _with_canaries(serving(records), _parsed(records, lambda record: record.canary))


def coming(records: Records) -> dict[str, Endpoint]:
    """Return the wanted endpoints, each with its wanted canary's route if it has one."""
    return _with_canaries(wanted(records), _parsed(records, lambda record: record.wanted_canary))


def leading_to(record: Record, endpoints: dict[str, Endpoint]) -> list[str]:
    """The endpoints that would lose a member if the name were removed."""
    if record.kind == "model" and record.name in endpoints:
        # For all other endpoints, the name refers to the endpoint and not to the model.
        endpoints = {record.name: endpoints[record.name]}
    elif record.kind == "endpoint":
        endpoints = {name: each for name, each in endpoints.items() if name != record.name}
    return [name for name, each in endpoints.items() if record.name in each.references]


def load_timeout_s(records: Records, name: str) -> float:
    """Return the longest `load_timeout_s` among an endpoint's current and upcoming models."""
    known = in_force(records) | coming(records)
    models = models_of(name, known) if name in known and not _problem(known) else []
    return max(each.load_timeout_s for each in _args_of(records, models))


def canary_blocker(
    records: Records, name: str, canary: Revision, blocker: Callable[[str], Blocker | None]
) -> Blocker | None:
    """What keeps a canary's route from answering."""
    known = serving(records) | {name: route_of(canary)}
    try:
        return _first(models_of(name, known), blocker)
    except RecursionError:
        return "It leads to endpoints that form a cycle.", False


def pipeline_stages(records: Records) -> dict[str, float]:
    """Return for how many seconds a request that starts now may still call each pipeline stage.

    A request finishes under the routing table that it began with, so a prune has to wait that long.
    """
    found: dict[str, float] = {}
    if not any(each.removal == "waiting" or each.canary for each in records.values()):
        return found
    if _problem(current := in_force(records)):
        return found
    for name, endpoint in current.items():
        for route in (each for each in routes_of(endpoint) if each.pipeline):
            args = _args_of(records, models_of(name, current))
            limit_s = route.timeout_s or max(each.timeout_s for each in args)
            stages = models_of(name, current | {name: route})
            found |= {each: max(found.get(each, 0), limit_s) for each in stages}
    return found


def settle(records: Records, blocker: Callable[[str], Blocker | None]) -> dict[str, str]:
    """Start, promote or release each endpoint revision whose models have loaded.

    Returns what each of the remaining revisions is waiting for, by endpoint name.
    """
    pending = {
        name: (record, revision)
        for (kind, name), record in records.items()
        if kind == "endpoint" and (revision := record.changing)
    }
    if not pending:
        return {}
    current = _staying(records)
    old = {name: routes_of(each)[0] for name, each in current.items()}
    new = {name: route_of(revision) for name, (_, revision) in pending.items()}
    canaries = {
        name: new[name] for name, (r, revision) in pending.items() if revision is not r.wanted
    }
    changed = new | {name: Split.of(old[name], canaries[name]) for name in old.keys() & canaries}
    clashes = _clashes(current, changed)
    target = old | {name: each for name, each in new.items() if name not in clashes}
    waiting = {}
    for name, (record, revision) in pending.items():
        found = clashes.get(name) or _first(_needed(name, old, target, revision), blocker)
        # Never fail an entry of the Serve config, since it would not be applied again once the
        # cause is fixed. It waits for its models only if the old revision can answer meanwhile.
        if found and revision.file_digest:
            if name in clashes or (name in old and _answers(name, old, blocker)):
                waiting[name] = found[0]
        elif found and found[1]:
            waiting[name] = found[0]
        elif found:
            record.fail(revision, found[0])
    ready = {n: changed[n] for n in changed if pending[n][0].changing and n not in waiting}
    too_early = _clashes(current, ready)
    for name in ready.keys() - too_early.keys():
        record, revision = pending[name]
        record.succeed(revision)
    return waiting | dict.fromkeys(too_early, "It waits for the other endpoints' changes.")


def finish_prunes(records: Records, in_use: Collection[str]) -> None:
    """Removes pruned names once the rest of their deploy is released. If that fails, all stay."""
    pruned = [record for record in records.values() if record.removal == "waiting"]
    if not pruned:
        return
    outcomes = {each.id: each.outcome for record in records.values() for each in record.revisions}
    ready = []
    for record in pruned:
        of_deploy = {outcomes.get(each) for each in record.prune_after}
        if of_deploy - {"loading", "canary", "promoting", "released"}:
            record.keep()
        elif of_deploy <= {"released"}:
            ready.append(record)
    staying = _staying(records)
    is_needed = any(leading_to(record, staying) for record in ready)
    for record in ready:
        if is_needed:
            record.keep()
        elif record.kind == "endpoint" or record.name not in in_use:
            record.remove()


def _needed(
    name: str, old: dict[str, Endpoint], new: dict[str, Endpoint], revision: Revision
) -> list[str]:
    """Return the models that must load before the endpoint's revision is released.

    A deploy succeeds or fails as a whole, so that includes any shadow that it adds.
    """
    answering = models_of(name, new)
    if revision.file_digest:
        return answering
    before = models_of(name, old, shadows=True) if name in old and not _problem(old) else []
    return answering + [each for each in models_of(name, new, shadows=True) if each not in before]


def _staying(records: Records) -> dict[str, Endpoint]:
    found = in_force(records)
    return {name: each for name, each in found.items() if not records["endpoint", name].removal}


def _with_canaries(
    endpoints: dict[str, Endpoint], canaries: dict[str, Endpoint]
) -> dict[str, Endpoint]:
    return {
        name: Split.of(each, canaries[name]) if name in canaries else each
        for name, each in endpoints.items()
    }


def _args_of(records: Records, models: Collection[str]) -> list[ModelArgs]:
    """The settings of these models, or the default ones."""
    revisions = [records["model", each].wanted for each in models if ("model", each) in records]
    return [salvaged(each.entry.get("args", {})) for each in revisions if each] or [salvaged({})]


def _clashes(current: dict[str, Endpoint], changed: dict[str, Endpoint]) -> dict[str, Blocker]:
    """The changes that would make a cycle or share a route."""
    if not _problem(current | changed):
        return {}
    target, clashes = dict(current), {}
    for name, endpoint in changed.items():
        if problem := _problem(target | {name: endpoint}):
            clashes[name] = f"It clashes with the other endpoints: {problem}", False
        else:
            target[name] = endpoint
    return clashes


def _answers(
    name: str, endpoints: dict[str, Endpoint], blocker: Callable[[str], Blocker | None]
) -> bool:
    return not _first(models_of(name, endpoints), blocker)


def _first(models: Collection[str], blocker: Callable[[str], Blocker | None]) -> Blocker | None:
    """Return one of the models' blockers, preferring a permanent one to a temporary one."""
    return min(filter(None, map(blocker, models)), key=lambda each: each[1], default=None)


def _problem(endpoints: dict[str, Endpoint]) -> str | None:
    try:
        require_sound(endpoints)
    except ValueError as error:
        return f"{error}."
    return None


def _parsed(records: Records, pick: Callable[[Record], Revision | None]) -> dict[str, Endpoint]:
    return {
        name: route_of(revision)
        for (kind, name), record in sorted(records.items())
        if kind == "endpoint" and (revision := pick(record))
    }
