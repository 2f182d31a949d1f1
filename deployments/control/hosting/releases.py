"""Turns a create or an update into revisions, and completes it once the reconciler has run them.

An update of a single model that keeps its route is a new revision of that model. Any other update
starts a new set of models under new names and switches the route to all of them at once, so no
request passes through both old and new models.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from ....configs import ConfigError
from ....configs.endpoint import Endpoint
from ....configs.sagemaker import Described
from ...cluster.model_info import salvaged
from ...requests.author import Author
from ...requests.hosting_call import AwsError
from .. import changes, proposals
from ..records import Key, Kind, Record, Records, Revision, Step
from . import scaling, schedules
from .account import Account, Due
from .fleets import Fleet, Release, is_part
from .translating import Translated, translated

# An endpoint config cannot express these route keys, so an update preserves them.
_OWN_KEYS = {"capture": ["max_disk_mb"], "async": ["inputs", "max_backlog"]}
# An update of an endpoint's only model preserves these settings. None can change a response.
_KEPT = (
    "cpus", "memory_mb", "workers", "accelerate", "allow_inputs", "timeout_s", "load_timeout_s",
    "max_queue", "max_body_mb", "max_buffer_mb", "max_unpacked_gb", "log_requests",
)  # fmt: skip
_KEPT_OF_BATCH = ("max_size", "max_wait_ms")
_INTERRUPTED = "The server stopped while the change was being stored. Try again."


def create(account: Account, name: str, config: Described) -> Release:
    made = translated(account, name, lambda each: each.endpoint(config, {}))
    keys = deploy(account, made, config["EndpointConfigName"])
    return begun(account, keys, config=config, made=keys)


def update(
    account: Account,
    fleet: Fleet,
    config: Described,
    live: Mapping[str, Described],
    deployment: Described | None,
) -> Release:
    """Start an update. `live` has the weights and instance counts that the variants retain."""
    steps, lone = schedules.steps(deployment, config), fleet.lone_model
    scaled = scaling.of_variants(account, fleet, config)
    translate = partial(
        translated, account, fleet.name, lambda each: each.endpoint(config, live), scaling=scaled
    )
    if lone and len(translate().models) == 1:
        translate = partial(translate, earlier=lone.serving, settings=kept_settings(fleet))
    if lone and _fits_in_place(fleet, lone, in_place := translate(lone.name)):
        keys = deploy(account, replace(in_place, endpoints={}), config["EndpointConfigName"])
        _schedule(lone, steps)
        release = begun(account, keys, config=config)
    else:
        release = _deploy_blue_green(
            account, fleet, translate(_free_prefix(account, fleet)), config, steps
        )
    limit_s = schedules.limit_s(deployment)
    return release.model_copy(update={"ends_by": limit_s and release.started_at + limit_s})


def kept_settings(fleet: Fleet) -> dict[str, Any]:
    """Return the operator's settings of the only model that SageMaker has no field for."""
    serving = fleet.lone_model and fleet.lone_model.serving
    if not serving or serving.label:
        return fleet.state.settings if serving else {}
    args = salvaged(serving.entry.get("args", {})).model_dump(exclude_unset=True)
    batch = {key: value for key, value in args.get("batch", {}).items() if key in _KEPT_OF_BATCH}
    return {key: args[key] for key in _KEPT if key in args} | ({"batch": batch} if batch else {})


def deploy(account: Account, made: Translated, label: str | None = None) -> list[Key]:
    """Give each name a new revision, even if it is unchanged, since its source may have changed."""
    records = account.records
    entries = {name: _entry(records, name, made) for name in made.models}
    try:
        proposal = proposals.Proposal.parse({"models": entries, "endpoints": made.endpoints})
    except ConfigError as error:
        raise AwsError(str(error).replace("args.", "", 1)) from None
    keys: list[Key] = []
    for change in proposals.apply(records, proposal, account.author, account.context()):
        keys.append(key := (change.kind, change.name))
        if change.action == "unchanged" and (serving := records[key].serving):
            changes.deploy(records, key, serving.entry, account.author)
        revision = records[key].revisions[-1]
        revision.label = label
        if change.kind == "model" and (stood_for := made.stood_for.get(change.name)):
            revision.version = stood_for.version
    return keys


def deploy_routes(
    account: Account, routes: dict[str, dict[str, Any]], label: str | None = None
) -> list[Key]:
    return deploy(account, Translated({}, routes, {}), label) if routes else []


def switch(account: Account, name: str, route: dict[str, Any], author: Author, **more: Any) -> None:
    """Put a route in force without waiting for its models, which must already be loaded."""
    changes.deploy(account.records, ("endpoint", name), route, author, **more)
    record = account.records["endpoint", name]
    record.succeed(record.revisions[-1])
    account.forget_routes()


def begun(account: Account, keys: Iterable[Key], **more: Any) -> Release:
    awaited = [(*key, account.records[key].revisions[-1].id) for key in keys]
    return Release(
        operation=account.call.operation, started_at=time.time(), awaited=awaited, **more
    )


def due(account: Account, fleet: Fleet, release: Release) -> Due:
    name, records = fleet.name, account.records
    revisions = [revision_of(records, *each) for each in release.awaited]
    if cause := why_failed(revisions):
        return partial(_fail, name, cause)
    if all(each and each.outcome == "released" for each in revisions):
        return partial(_succeed, name)
    is_late = release.ends_by and time.time() > release.ends_by
    cause = "The update did not end within its MaximumExecutionTimeoutInSeconds."
    return partial(_fail, name, cause) if is_late else None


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


def _fits_in_place(fleet: Fleet, lone: Record, made: Translated) -> bool:
    if not lone.serving or list(made.models) != [lone.name]:
        return False
    # Callers of a multi-model endpoint name a target model, so traffic cannot be split between it
    # and an ordinary model.
    before, after = salvaged(lone.serving.entry["args"]), salvaged(made.models[lone.name])
    old = fleet.route or Endpoint(model=fleet.name)
    is_same_route = _unweighted(Endpoint.parse(_route_of(fleet, made))) == _unweighted(old)
    return is_same_route and bool(before.multi_model) == bool(after.multi_model)


def _unweighted(route: Endpoint) -> dict[str, Any]:
    """Return the route without weights, since the weight of a single variant has no effect."""
    return route.model_dump(exclude={"variants": {"__all__": {"weight"}}})


def _deploy_blue_green(
    account: Account, fleet: Fleet, made: Translated, config: Described, steps: list[Step]
) -> Release:
    own: Key = "endpoint", fleet.name
    records = account.records
    old = [each for each in fleet.parts if (each.kind, each.name) != own]
    for each in old:
        if each.kind == "model" and each.serving and each.serving.entry.get("route_prefix"):
            raise AwsError(
                f"{each.name} has a route of its own, which an update can keep only if it changes "
                "nothing but that model. Move its route_prefix to an endpoint first."
            )
    # Traffic can shift only between two routes, so give the bare model a route first.
    if not fleet.route:
        switch(account, fleet.name, {"model": fleet.name}, account.author, label=fleet.label)
    routes = made.endpoints | {fleet.name: _route_of(fleet, made)}
    keys = deploy(account, replace(made, endpoints=routes), config["EndpointConfigName"])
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


def _route_of(fleet: Fleet, made: Translated) -> dict[str, Any]:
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
    """Return a new prefix, NAME.vN, for the parts.

    Earlier prefixes are never reused, since the route's history still refers to them.
    """
    route = account.records.get(("endpoint", fleet.name))
    taken = [name for _, name in account.records]
    prefixes = (f"{fleet.name}.v{n}" for n in count(route.revisions[-1].number + 1 if route else 2))
    return next(each for each in prefixes if not any(is_part(name, each) for name in taken))


def _entry(records: Records, name: str, made: Translated) -> dict[str, Any]:
    """Build a model's entry, keeping the route and deployment options that the name has now.

    `runtime_env` belongs to the model instead, so it comes from the revision behind a stand-in.
    """
    record, stood_for = records.get(("model", name)), made.stood_for.get(name)
    before = record.serving.entry if record and record.serving else {}
    scaling.require_no_count(name, before)
    kept = {key: value for key, value in before.items() if key != "runtime_env"}
    runtime_env = stood_for and stood_for.entry.get("runtime_env")
    return (
        kept | {"args": made.models[name]} | ({"runtime_env": runtime_env} if runtime_env else {})
    )


def _succeed(name: str, account: Account) -> None:
    fleet = Fleet(account, name)
    if release := fleet.state.release:
        _retire(account.records, release.replaced)
        state = in_force(release.config) if release.config else {}
        fleet.save(state | {"release": None}, status=None)


def in_force(config: Described) -> dict[str, Any]:
    """Return the endpoint's `state` fields for when this config is in force."""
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
    # Keep the endpoint's own record, which shows why it failed.
    _retire(records, [key for key in release.made if key[1] != name])
    fleet.save({"release": None}, status=None, failure=cause)


def _retire(records: Records, keys: Iterable[Key]) -> None:
    """Remove these records, once the requests in flight through a pipeline have finished.

    The prune no longer waits for any revision, since a later change could cancel that revision.
    """
    for record in filter(None, map(records.get, keys)):
        if not record.serving:
            record.remove()
        else:
            changes.prune(record, [])
