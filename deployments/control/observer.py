"""Reads the Serve config and Serve's applications into an `Observation`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...configs import ConfigError
from ...configs.endpoint import Endpoint
from ..cluster import ray_private, serve_config, status
from ..cluster.model_info import Origin
from ..cluster.state import State
from . import as_typed
from .observation import Application, Build, FileEntry, Observation
from .records import Key


class Observer:
    """Polls Serve. Its methods block."""

    def __init__(self, own_name: str, endpoints: Mapping[str, Endpoint]) -> None:
        self._own_name = own_name
        self._endpoints: dict[Key, FileEntry] = {
            ("endpoint", name): _listed(each.model_dump(exclude_unset=True, by_alias=True))
            for name, each in endpoints.items()
        }
        self._config: dict[str, dict[str, Any]] = {}
        self._models: dict[str, tuple[str, FileEntry]] = {}  # with the digest of each one's args
        self._states: dict[str, State] = {}

    def has_config_changed(self) -> bool:
        """Check only the Serve config, which is much cheaper than `observe`."""
        return ray_private.applied_config() != self._config

    def observe(self) -> Observation:
        # Retry until the config is the same before and after, so that the applications match it.
        config = ray_private.applied_config()
        while True:
            details, before = ray_private.applications(), config
            if (config := ray_private.applied_config()) == before:
                break
        self._take(config)
        self._states = status.states(details, ray_private.replica_metadata(), self._states)
        own = details.get(self._own_name, {"status": "DELETING"})
        controls = own.get("deployments", {}).get(serve_config.CONTROL_DEPLOYMENT, {})
        deleting = {name for name, each in details.items() if each["status"] == "DELETING"}
        models: dict[Key, FileEntry] = {("model", n): each[1] for n, each in self._models.items()}
        return Observation(
            self._endpoints | models,
            {name: self._application(each, details[name]) for name, each in self._states.items()},
            frozenset(deleting),
            frozenset(details.keys() - self._states.keys() - deleting),
            len(status.running(own, serve_config.INGRESS_DEPLOYMENT)),
            status.has_given_up(own),
            len(controls.get("replicas", ())) == 1,
            own["status"] == "DELETING",
        )

    def build(self, name: str, origin: Origin) -> Build | None:
        """Identify an application's build. Return None if its entry has left the Serve config."""
        if origin.revision_id:
            return Build(revision_id=origin.revision_id)
        args_digest, listed = self._models.get(name, (None, None))
        if not listed or args_digest != origin.args_digest:
            return None
        return Build(file_digest=listed.digest, version=origin.version)

    def _application(self, state: State, details: Mapping[str, Any]) -> Application:
        origin = status.origin(details)
        return Application(
            state,
            origin and self.build(state.name, origin),
            details.get("source") == "declarative",
            status.has_given_up(details),
        )

    def _take(self, config: dict[str, dict[str, Any]]) -> None:
        # An ingress that was started from Python does not manage the models of a Serve config.
        listed = serve_config.models(config) if self._own_name in config else {}
        # Reread an entry from the file only when the entry changes, since the file may be edited
        # later without being applied.
        self._models = {
            name: self._models[name]
            if name in self._models and entry == self._config[name]
            else (serve_config.digest(entry.get("args", {})), _listed_model(entry))
            for name, entry in listed.items()
        }
        self._config = config


def _listed_model(given: Mapping[str, Any]) -> FileEntry:
    # `rehost serve` adds a `logging_config`, which must not make the entry count as changed.
    ignored = ("name", "import_path", "logging_config")
    entry = {"route_prefix": "/"} | {k: v for k, v in given.items() if k not in ignored}
    # Hash the entry as Serve holds it, since the file may be edited without being applied. Hash
    # numbers as text, since `rehost serve` passes those in `env` as text.
    digest = serve_config.digest(
        json.loads(json.dumps(entry, default=str), parse_int=str, parse_float=str)
    )
    with suppress(ConfigError):  # The builder reports this error.
        entry["args"] = dict(as_typed.restored(given.get("args", {})))
    return FileEntry(serve_config.as_json(entry), digest)


def _listed(entry: Mapping[str, Any]) -> FileEntry:
    return FileEntry(serve_config.as_json(entry), serve_config.digest(entry))
