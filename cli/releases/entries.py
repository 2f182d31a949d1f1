"""Turns a command line or a Serve config into the models and endpoints that the ingress takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...configs import ConfigError, IngressArgs, ModelArgs
from ...configs.errors import suggest
from ...configs.model import FromFile
from ...handlers import secrets
from .. import output
from ..check import given_config
from . import cortex

Entries = dict[str, dict[str, Any]]  # under "models" and "endpoints", by name

_APPLIED_KEYS = ("route_prefix", "runtime_env", "deployments", "logging_config")
_KEYS = ("name", "import_path", "args", *_APPLIED_KEYS)


def of_source(name: str, source: str, options: Mapping[str, Any]) -> Entries:
    if given_config.read([source], {}):
        raise output.Unable(f"{source} is a Serve config. Run `rehost deploy {source}`.")
    args = _parsed({"source": source, **options})
    if not cortex.is_meant(args):
        return {"models": {name: {"args": _as_sent(args)}}, "endpoints": {}}
    api = cortex.read(name, args)
    model = {"args": _as_sent(args) | {"api": api.pick}, "route_prefix": api.route_prefix}
    return {
        "models": {name: model} if api.is_model else {},
        "endpoints": {name: api.endpoint} if api.endpoint else {},
    }


def of_file(file: str, options: Mapping[str, Any]) -> Entries:
    if not (config := given_config.read([file], options)):
        raise output.Unable(
            f"{file} is not a Serve config, which is a YAML file with `applications`. To deploy "
            "one model or Cortex API, run `rehost deploy NAME SOURCE`."
        )
    entries: Entries = {"models": {}, "endpoints": {}}
    unapplied = [str(key) for key in config if key != "applications"]
    for name, application in _applications(config).items():
        try:
            args = application.get("args") or {}
            if given_config.is_built_by(application, given_config.INGRESS_PATH):
                _add_endpoints(entries["endpoints"], args)
                unapplied += [f"the ingress's {key}" for key in args if key != "endpoints"]
            else:
                entries["models"][name] = _model(application, args)
        except ConfigError as error:
            raise output.Unable(f"{file}, application {name}: {error}") from None
    if not any(entries.values()):
        raise output.Unable(f"{file} has no model and no endpoint, so nothing was changed.")
    if unapplied:
        output.note(
            f"Not applied, since only the server's own config sets them: {', '.join(unapplied)}."
        )
    return entries


def _applications(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    listed, found = config.get("applications") or [], {}
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise output.Unable("`applications` must be a list, each with a name and an import_path.")
    ours = given_config.MODEL_PATH, given_config.INGRESS_PATH
    for each in listed:
        if not isinstance(name := each.get("name", "default"), str):
            raise output.Unable(f"Write the application's name {name} in quotes.")
        if name in found:
            raise output.Unable(f"Two applications are named {name}. Rename one.")
        if not any(given_config.is_built_by(each, path) for path in ours):
            raise output.Unable(
                f"The application {name} has the import_path {each.get('import_path')}, and only "
                f"{' and '.join(ours)} can be deployed so. Move it to the server's own config."
            )
        found[name] = each
    return found


def _model(application: Mapping[str, Any], args: Any) -> dict[str, Any]:
    for key in application:
        if key not in _KEYS:
            raise ConfigError(f"`rehost deploy` takes no key {key!r}. {suggest(str(key), _KEYS)}")
    applied = {key: application[key] for key in _APPLIED_KEYS if key in application}
    return {"args": _as_sent(_parsed(args)), **applied}


def _add_endpoints(found: dict[str, Any], args: Any) -> None:
    for name, endpoint in IngressArgs.parse(args).endpoints.items():
        if name in found:
            raise ConfigError(f"Another ingress has an endpoint named {name} too. Rename one.")
        found[name] = endpoint.anchored(Path.cwd()).model_dump(by_alias=True, exclude_unset=True)


def _parsed(given: Any) -> ModelArgs:
    """Parse a model's `args`. Relative paths start at the current folder, as for `serve run`."""
    args = ModelArgs.parse(given).anchored(Path.cwd())
    secrets.register(args.secrets())
    return args


def _as_sent(args: ModelArgs) -> dict[str, Any]:
    """Return the `args` to send, with only the keys that were given.

    A secret stays marked as `hidden`, so that replicas hide it in their logs. A `from_env` is left
    for the model's node to read.
    """
    sent = args.model_dump(exclude_unset=True)
    for name, value in args.env.items():
        if isinstance(value, FromFile):
            try:
                sent["env"][name] = {"hidden": value.read(name)}
            except ConfigError as error:
                cause = str(error).partition(" Copy that file")[0]
                raise ConfigError(f"{cause} `rehost deploy` reads it on this machine.") from None
    return sent
