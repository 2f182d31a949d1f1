"""Turns a create or an update into revisions, and concludes it once the reconciler has run them.

An endpoint of one model gets a new revision of that model. Any other gets a new fleet under new
names, and its route moves to that as a whole, so that no request meets a part of each.
"""

import copy
import os
import time
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import count
from typing import Any

from ....configs import ConfigError
from ....configs.endpoint import Endpoint
from ....configs.imported import Imported
from ....configs.sagemaker import Described
from ...requests.author import Author
from ...requests.hosting_call import AwsError
from ...requests.rights import Rights
from .. import changes, proposals
from ..records import Key, Kind, Record, Records, Revision, Step
from . import scaling, schedules
from .account import Account, Due
from .fleets import Fleet, Release
from .translating import translated

# The keys of a route that no endpoint config has. An update leaves them as they are.
_OWN_KEYS = {"capture": ["max_disk_mb"], "async": ["inputs", "max_backlog"]}
_INTERRUPTED = "The server stopped while the change was being stored. Try again."


def create(account: Account, name: str, config: Described) -> Release:
    made = translated(account, name, lambda each: each.endpoint(config, {}))
    keys = deploy(account, made.models, made.endpoints, config["EndpointConfigName"])
    return begun(account, keys, config=config, made=keys)


def update(
    account: Account,
    fleet: Fleet,
    config: Described,
    live: Mapping[str, Described],
    deployment: Described | None,
) -> Release:
    """`live` has what the variants retain."""
    steps, lone = schedules.steps(deployment, config), fleet.lone_model
    translate = partial(
        translated,
        account,
        fleet.name,
        lambda each: each.endpoint(config, live),
        scaling=scaling.of_variants(account, fleet),
    )
    made = lone and lone.serving and translate(lone.name, earlier=lone.serving)
    if lone and made and _fits_in_place(made, lone):
        release = _in_place(account, fleet, made, config, steps)
    else:
        release = _beside(account, fleet, translate(_free_prefix(account, fleet)), config, steps)
    limit_s = schedules.limit_s(deployment)
    return release.model_copy(update={"ends_by": limit_s and release.started_at + limit_s})


def deploy(
    account: Account,
    models: Mapping[str, dict[str, Any]],
    routes: Mapping[str, dict[str, Any]],
    label: str | None = None,
    records: Records | None = None,
) -> list[Key]:
    """Each name gets a revision, changed or not, since its source may have new content."""
    records = account.records if records is None else records
    entries = {
        name: _serve_options(records, name) | {"args": each} for name, each in models.items()
    }
    try:
        proposal = proposals.Proposal.parse({"models": entries, "endpoints": routes})
    except ConfigError as error:
        raise AwsError(str(error).replace("args.", "", 1)) from None
    keys: list[Key] = []
    for change in proposals.apply(records, proposal, account.author, account.context()):
        keys.append(key := (change.kind, change.name))
        if change.action == "unchanged" and (serving := records[key].serving):
            changes.deploy(records, key, serving.entry, account.author)
        records[key].revisions[-1].label = label
    return keys


def begun(account: Account, keys: Iterable[Key], **more: Any) -> Release:
    awaited = [(*key, account.records[key].revisions[-1].id) for key in keys]
    return Release(
        operation=account.call.operation, started_at=time.time(), awaited=awaited, **more
    )


def due(account: Account, fleet: Fleet, release: Release) -> Due:
    name, records = fleet.name, account.records
    revisions = [revision_of(records, *each) for each in release.awaited]
    routed = revision_of(records, "endpoint", name, release.route_id)
    if cause := why_failed([*revisions, *filter(None, [routed])]):
        return partial(_fail, name, cause)
    if any(each and each.outcome != "released" for each in [*revisions, routed]):
        is_late = release.ends_by and time.time() > release.ends_by
        cause = "The update did not end within its MaximumExecutionTimeoutInSeconds."
        return partial(_fail, name, cause) if is_late else None
    if release.route and not routed:
        record = records.get(("endpoint", name))
        return None if record and (record.changing or record.canary) else partial(_route, name)
    return partial(_succeed, name)


def revision_of(records: Records, kind: Kind, name: str, revision_id: str) -> Revision | None:
    record = records.get((kind, name))
    return (
        next((each for each in record.revisions if each.id == revision_id), None)
        if record
        else None
    )


def why_failed(revisions: list[Revision | None]) -> str | None:
    for each in revisions:
        if not each:
            return _INTERRUPTED
        if each.outcome in ("failed", "rolled back", "cancelled"):
            return each.error or f"Another change took it back: its outcome is {each.outcome!r}."
    return None


def _fits_in_place(made: Imported, lone: Record) -> bool:
    if list(made.models) != [lone.name] or made.endpoints.keys() - {made.name}:
        return False
    # Callers of a multi-model endpoint name a model, and so cannot be shared with another kind.
    before = lone.serving.entry.get("args", {}) if lone.serving else {}
    was_multi, is_multi = (
        each.get("multi_model") not in (None, False) for each in (before, made.models[lone.name])
    )
    return was_multi == is_multi


def _in_place(
    account: Account, fleet: Fleet, made: Imported, config: Described, steps: list[Step]
) -> Release:
    route = _route_of(fleet, made)
    is_same = Endpoint.parse(route) == (fleet.route or Endpoint(model=fleet.name))
    if not is_same:  # The route waits for the model, and must be known to be acceptable now.
        deploy(account, made.models, {fleet.name: route}, records=copy.deepcopy(account.records))
    keys = deploy(account, made.models, {}, config["EndpointConfigName"])
    _schedule(account.records[keys[0]], steps)
    later = {} if is_same else {"route": route, "route_id": os.urandom(8).hex()}
    return begun(account, keys, config=config, **later)


def _beside(
    account: Account, fleet: Fleet, made: Imported, config: Described, steps: list[Step]
) -> Release:
    own: Key = "endpoint", fleet.name
    records = account.records
    old = [each for each in fleet.parts if (each.kind, each.name) != own]
    for each in old:
        if each.kind == "model" and each.serving and each.serving.entry.get("route_prefix"):
            raise AwsError(
                f"{each.name} has a route of its own, which only an update to one model can keep. "
                "Move its route_prefix to an endpoint first."
            )
    if not fleet.route:  # The requests can move only from one route to another.
        label = fleet.subject and fleet.subject.serving and fleet.subject.serving.label
        changes.deploy(records, own, {"model": fleet.name}, account.author, label=label)
        records[own].succeed(records[own].revisions[-1])
    routes = made.endpoints | {fleet.name: _route_of(fleet, made)}
    keys = deploy(account, made.models, routes, config["EndpointConfigName"])
    _schedule(records[own], steps)
    new = [key for key in keys if key != own]
    replaced = [(each.kind, each.name) for each in old]
    release = begun(account, keys, config=config, made=new, replaced=replaced)
    for each in old:
        changes.prune(each, [revision_id for *_, revision_id in release.awaited])
    return release


def _schedule(record: Record, steps: list[Step]) -> None:
    if steps:
        revision = record.revisions[-1]
        revision.steps, revision.percent, revision.rolls_back = steps, steps[0].percent, True


def _route_of(fleet: Fleet, made: Imported) -> dict[str, Any]:
    route: dict[str, Any] = dict(made.endpoints.get(fleet.name) or {"model": fleet.name})
    before = fleet.route.model_dump(exclude_unset=True, by_alias=True) if fleet.route else {}
    for key, kept in _OWN_KEYS.items():
        if key in route and before.get(key):
            route[key] = route[key] | {
                each: before[key][each] for each in kept if each in before[key]
            }
    kept = ["route_prefix", "timeout_s"] if "pipeline" in route else ["route_prefix"]
    return route | {key: before[key] for key in kept if before.get(key)}


def _free_prefix(account: Account, fleet: Fleet) -> str:
    """No later fleet takes an earlier one's names, which the route's history still holds."""
    route = account.records.get(("endpoint", fleet.name))
    taken = [f"{name}." for _, name in account.records]
    prefixes = (f"{fleet.name}.v{n}" for n in count(route.revisions[-1].number + 1 if route else 2))
    return next(each for each in prefixes if not any(name.startswith(f"{each}.") for name in taken))


def _serve_options(records: Records, name: str) -> dict[str, Any]:
    record = records.get(("model", name))
    return dict(record.serving.entry) if record and record.serving else {}


def _route(name: str, account: Account) -> None:
    fleet = Fleet(account, name)
    if (release := fleet.state.release) and release.route and fleet.resource:
        author = Author(release.operation, Rights(fleet.resource.key))
        label = (release.config or {}).get("EndpointConfigName")
        key: Key = "endpoint", name
        changes.deploy(
            account.records, key, release.route, author, id=release.route_id, label=label
        )


def _succeed(name: str, account: Account) -> None:
    fleet = Fleet(account, name)
    if release := fleet.state.release:
        _retire(account.records, release.replaced)  # A crash may have lost their prunes.
        state = in_force(release.config) if release.config else {}
        fleet.save(state | {"release": None}, status=None)


def in_force(config: Described) -> dict[str, Any]:
    """The state of an endpoint that now has this config."""
    weight = config["ProductionVariants"][0].get("InitialVariantWeight")
    return {"config": config, "lone_weight": weight}


def _fail(name: str, cause: str, account: Account) -> None:
    fleet, records = Fleet(account, name), account.records
    if not (release := fleet.state.release):
        return
    for kind, own, revision_id in release.awaited:
        revision = revision_of(records, kind, own, revision_id)
        if revision and revision.outcome in ("loading", "canary", "promoting"):
            revision.end("failed")
            revision.error = cause
    # The name's own record stays, and shows why it failed.
    _retire(records, [key for key in release.made if key[1] != name])
    fleet.save({"release": None}, status=None, failure=cause)


def _retire(records: Records, keys: Iterable[Key]) -> None:
    """A prune waits for the requests that are still on their way through a pipeline."""
    for record in filter(None, map(records.get, keys)):
        if not record.serving:
            record.remove()
        elif not record.removal:
            changes.prune(record, [])
