"""Validates a deploy of models and endpoints, and applies it to the records."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ...configs import ConfigError, ModelArgs
from ...configs.endpoint import Endpoint, Name, is_model, require_sound
from ...configs.errors import suggest
from ...configs.model import FromFile, Hidden
from ...configs.settings import Settings
from ...handlers.errors import BadRequest, Conflict, Forbidden
from ..cluster import serve_config
from ..requests.author import Author
from ..requests.rights import Rights
from . import changes, endpoints, ownership, permissions
from .changes import Change
from .records import Records

# A canary may have 0%, so that it can be loaded and inspected before it gets traffic.
Percent = Annotated[float, Field(ge=0, le=100)]

_ALL_RIGHTS = Rights()


class Entry(Settings):
    """A model's entry of a Serve config."""

    args: dict[str, Any]
    route_prefix: str | None = Field(default=None, pattern=r"^(/[^/{}?#\s]+)+$")
    runtime_env: dict[str, Any] = {}
    deployments: list[dict[str, Any]] = []
    logging_config: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _fits_serve(self) -> Self:
        serve_config.require_valid(self.model_dump(exclude_unset=True))
        return self


class Proposal(Settings):
    models: dict[Name, Entry] = {}
    endpoints: dict[Name, Endpoint] = {}
    merge: bool = False  # whether a model keeps the settings that are not given
    canary: Percent | None = None
    rolls_back: bool = Field(default=True, alias="autoRollback")  # applies only to a canary
    prune: bool = False
    dry_run: bool = Field(default=False, alias="dryRun")


@dataclass(frozen=True)
class Context:
    """What is needed to validate a proposal, besides the records."""

    allow_sources: Sequence[str]
    default_args: ModelArgs
    folder: Path  # where the Serve config's relative paths start
    taken: Collection[str]  # the applications that control does not manage
    unmanaged_models: Collection[str]  # the models among those, to which an endpoint may route
    running: Collection[str]  # the models' applications that Serve is not deleting
    keeps_secrets: bool


def apply(records: Records, proposal: Proposal, author: Author, context: Context) -> list[Change]:
    """Apply the proposal to the records. If this raises, they are half edited: discard them."""
    if not (proposal.models or proposal.endpoints):
        raise BadRequest("The deploy names no model and no endpoint.")
    if proposal.canary is not None and (len(proposal.models) != 1 or proposal.prune):
        raise BadRequest("A canary is of one model. For an endpoint, weigh its variants.")
    rights, made = author.rights, []
    for name in [*proposal.models, *proposal.endpoints]:
        rights.require("deploy", name)
    for name in proposal.models:
        try:
            made.append(_model(records, name, proposal, author, context))
        except ConfigError as error:
            raise BadRequest(f"{name}: {error}") from None
    made += [_endpoint(records, name, proposal, author, context) for name in proposal.endpoints]
    for change in made:
        if change.kind == "endpoint" and change.action != "unchanged":
            ownership.require_own_members(records, change.name, rights)
    own = ownership.own(records, rights)
    if proposal.prune:
        permissions.require_enabled(context.allow_sources)
        named = {(change.kind, change.name) for change in made}
        others = [each for key, each in sorted(own.items()) if key not in named]
        releases = [records[each.kind, each.name].loading for each in made]
        after = [revision.id for revision in releases if revision]
        made += [changes.prune(each, after) for each in others if each.wanted or each.follows_file]
    unmanaged = list(filter(rights.covers, context.unmanaged_models))
    _require_valid_references(own, proposal, replace(context, unmanaged_models=unmanaged), rights)
    return made


def _model(
    records: Records, name: str, proposal: Proposal, author: Author, context: Context
) -> Change:
    record, given = records.get(("model", name)), proposal.models[name]
    if name in context.taken and not (record and record.wanted):
        raise Conflict(f"The name {name!r} is taken by another application. Choose another.")
    if record and record.removal == "done" and name in context.running:
        raise Conflict(f"{name} is being removed. Deploy it again in a moment.")
    entry = given.model_dump(exclude_unset=True)
    # A model that has never loaded keeps the settings of its last try.
    base = record and (record.serving or (record.revisions[-1] if not record.removal else None))
    earlier = base.entry if base else {}
    if proposal.merge:
        if base and base.lacks_secrets:
            raise Conflict(f"The store did not keep {name}'s variables. Deploy it from a file.")
        entry = _merged(earlier, entry)
    args, before = ModelArgs.parse(entry["args"]).anchored(context.folder), None
    with suppress(ConfigError):
        before = ModelArgs.parse(earlier.get("args", {})).anchored(context.folder)
    keys = _differences(_comparable(earlier, before), _comparable(entry, args))
    if record and record.serving and not (keys or proposal.merge or record.changing):
        return changes.keep(record)
    known = [context.default_args, *filter(None, [before])]
    permissions.require_allowed_model(args, known, context.allow_sources)
    _require_only_variables(entry, earlier)
    permissions.require_allowed_ray_variables(
        _variables(entry) - _variables(earlier), context.allow_sources
    )
    permissions.require_storable(name, entry, context.keeps_secrets)
    if (
        proposal.canary is not None
        and before
        and bool(args.multi_model) != bool(before.multi_model)
    ):
        raise BadRequest("A canary cannot change multi_model, since its callers would differ.")
    if (route := entry.get("route_prefix")) != earlier.get("route_prefix"):
        ownership.require_own_route(records, route, author.rights)
    _require_free_route(records, name, route)
    if not (record and record.wanted):
        _require_not_hidden(records, name, proposal)
    rolls_back = proposal.rolls_back and proposal.canary is not None
    change = changes.deploy(
        records, ("model", name), entry, author, proposal.canary, rolls_back=rolls_back
    )
    return replace(change, keys=keys)


def _endpoint(
    records: Records, name: str, proposal: Proposal, author: Author, context: Context
) -> Change:
    endpoint = proposal.endpoints[name].anchored(context.folder)
    record = records.get(("endpoint", name))
    before = endpoints.route_of(record.serving) if record and record.serving else None
    # An existing endpoint keeps its members, its capture and its shadow.
    if proposal.merge and before:
        given = {key: getattr(endpoint, key) for key in ("route_prefix", "asynchronous")}
        endpoint = before.model_copy(
            update={key: getattr(before, key) or value for key, value in given.items() if value}
        )
    keys = _differences(
        before.model_dump(by_alias=True, exclude_defaults=True) if before else {},
        endpoint.model_dump(by_alias=True, exclude_defaults=True),
    )
    if record and before and not (keys or record.changing):
        return changes.keep(record)
    model = records.get(("model", name))
    is_staying = model and model.wanted and (name in proposal.models or not proposal.prune)
    if is_staying and not before and name not in endpoint.references:
        raise Conflict(f"The name {name!r} is a model's, whose callers the endpoint would take.")
    permissions.require_allowed_endpoint(endpoint, before, context.allow_sources)
    if endpoint.route_prefix != (before and before.route_prefix):
        ownership.require_own_route(records, endpoint.route_prefix, author.rights)
    entry = endpoint.model_dump(exclude_unset=True, by_alias=True)
    return replace(changes.deploy(records, ("endpoint", name), entry, author), keys=keys)


def _merged(earlier: Mapping[str, Any], entry: Mapping[str, Any]) -> dict[str, Any]:
    old, new = earlier.get("args", {}), entry["args"]
    args = old | new
    for key in ("env", "batch"):
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            args[key] = old[key] | new[key]
    return {**earlier, **entry, "args": args}


def _comparable(entry: Mapping[str, Any], args: ModelArgs | None) -> dict[str, Any]:
    """Normalize an entry, so that two ways of writing the same model compare equal.

    Setting a key to its default differs from leaving it unset, since an archive may supply a value
    for an unset key.
    """
    if not args:
        return {}
    env: dict[str, Any] = dict(args.env)
    for name, value in args.env.items():
        # Compare secrets by value, since the command line sends the value itself.
        if isinstance(value, FromFile | Hidden):
            with suppress(ConfigError):
                env[name] = value.read(name)
    of_serve = {
        key: entry.get(key) or None for key in ("route_prefix", "runtime_env", "deployments")
    }
    return args.model_dump(exclude_unset=True) | {"env": env or None} | of_serve


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**new, **old} if old.get(key) != new.get(key)]


def _require_only_variables(entry: Mapping[str, Any], earlier: Mapping[str, Any]) -> None:
    allowed = _options_with_code(earlier)
    if added := [key for key, value in _options_with_code(entry) if (key, value) not in allowed]:
        raise Forbidden(f"Ray's option `{added[0]}` can be set only in the Serve config.")


def _options_with_code(entry: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the entry's Ray options that can fetch or import arbitrary code."""
    found = [
        pair for each in _runtime_envs(entry) for pair in each.items() if pair[0] != "env_vars"
    ]
    for each in entry.get("deployments") or []:
        found += [(key, each.get(key)) for key in ("request_router_config", "deployment_actors")]
        found.append(("policy", (each.get("autoscaling_config") or {}).get("policy")))
    return [(key, value) for key, value in found if value]


def _variables(entry: Mapping[str, Any]) -> set[tuple[str, str]]:
    """Return the variables that Ray sets for the model's planning task and for its replicas."""
    given = [each.get("env_vars") or {} for each in _runtime_envs(entry)]
    return {(str(name), str(value)) for each in given for name, value in dict(each).items()}


def _runtime_envs(entry: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    of_actors = [each.get("ray_actor_options") or {} for each in entry.get("deployments") or []]
    return [options.get("runtime_env") or {} for options in [entry, *of_actors]]


def _require_free_route(records: Records, name: str, route: str | None) -> None:
    for (kind, other), record in records.items():
        revisions = filter(None, (record.serving, record.wanted)) if kind == "model" else ()
        if route and other != name and any(r.entry.get("route_prefix") == route for r in revisions):
            raise Conflict(f"The model {other} has the route {route}. Choose another for {name}.")


def _require_not_hidden(records: Records, name: str, proposal: Proposal) -> None:
    endpoint = proposal.endpoints.get(name) or endpoints.wanted(records).get(name)
    if endpoint and name not in endpoint.references and not proposal.prune:
        raise Conflict(f"The name {name!r} is an endpoint's. Choose another.")


def _require_valid_references(
    records: Records, proposal: Proposal, context: Context, rights: Rights = _ALL_RIGHTS
) -> None:
    wanted = endpoints.wanted(records)
    try:
        require_sound(wanted)
    except ValueError as error:
        raise BadRequest(f"The endpoints clash: {error}.") from None
    models = {
        name
        for (kind, name), record in records.items()
        if kind == "model" and (record.wanted or record.follows_file) and not record.removal
    }.union(context.unmanaged_models)
    for name, endpoint in proposal.endpoints.items():
        for each in endpoint.references:
            # Skip members outside the caller's key, which only an unchanged endpoint can have.
            if rights.covers(each) and is_model(each, name, wanted) and each not in models:
                raise BadRequest(
                    f"The endpoint {name} names the model {each[:200]!r}, which does not exist. "
                    f"{suggest(each[:200], models)}"
                )
