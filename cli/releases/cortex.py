"""Reads a Cortex API's route from its YAML, since the deploy request must include it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configs import ModelArgs, cortex
from ...configs.addresses import Address
from ...configs.errors import IsEndpoint, suggest
from ...configs.model import FromEnv
from .. import output

_YAML = (".yaml", ".yml")


@dataclass(frozen=True)
class Api:
    pick: str | None  # the value of `api`, if the project has several
    route_prefix: str | None = None
    endpoint: dict[str, Any] | None = None
    is_model: bool = True  # A TrafficSplitter is only an endpoint.


def is_meant(args: ModelArgs) -> bool:
    """Return whether the source is a Cortex project, without downloading it."""
    if args.api or args.cortex.release or args.source.lower().endswith(_YAML):
        return True
    if args.multi_model or args.app or not Address(args.source).is_local:
        return False
    files = [path for path in Path(args.source).glob("*") if path.suffix.lower() in _YAML]
    return any(path.stem == "cortex" or cortex.api_names(path) for path in files)


def read(name: str, given: ModelArgs) -> Api:
    """Read a project's API. If it has several, take the one called `name`."""
    from ...handlers.planning import planner
    from ..check import findings

    # Drop `from_env` variables, which the model's node has but this machine may not.
    env = {key: value for key, value in given.env.items() if not isinstance(value, FromEnv)}
    args = given.model_copy(update={"env": env})
    if len(apis := [str(each.api) for each in planner.parts(args)]) > 1:
        if name not in apis:
            raise output.Unable(
                f"{args.source} has {len(apis)} APIs, and none is named {name!r}. Use one's name, "
                f"or pick it with --api. {suggest(name, apis)}"
            )
        args = args.with_defaults({"api": name})
    try:
        report = planner.plan(args).plan.recipe.report
    except IsEndpoint as splitter:
        return Api(args.api, endpoint=dict(splitter.settings), is_model=False)
    if report.is_asynchronous:
        endpoint = findings.asynchronous_endpoint(name) | {"route_prefix": report.route_prefix}
        return Api(args.api, endpoint=endpoint)
    return Api(args.api, report.route_prefix)
