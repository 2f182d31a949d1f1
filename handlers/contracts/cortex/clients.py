"""Base classes for the model clients, which look up model versions and poll for updates."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Union

from ....configs import LoadError
from ....configs.cortex import Api
from ....configs.cortex.api import SINGLE_MODEL
from ...errors import BadRequest, NotFound, summary
from ...planning.archive import Archive
from ...worker.placement import Placement
from . import POLL_S
from .cache import BrokenVersion, ModelCache
from .storage import Storage
from .versions import Version, Versions

log = logging.getLogger("rehost")

_LAYOUTS = {
    "python": "any files",
    "onnx": "exactly one .onnx file",
    "tensorflow": "saved_model.pb and variables/",
}

# In Cortex, these members exposed the TensorFlow Serving process, which rehost does not run.
_NOT_OFFERED = ("stub", "tf_serving_url", "sync_models")

VersionName = Union[str, int, None]


class Client(ABC):
    def __init__(
        self, api: Api, storage: Storage, archive: Archive, placement: Placement, folder: Path
    ) -> None:
        self._api, self._placement = api, placement
        self.caching = api.cache_size is not None
        self._versions = Versions(api, storage)
        for source in api.models:
            if source.name not in self._versions.current:
                raise LoadError(
                    f"No model is at {source.path}: it must hold {_LAYOUTS[api.runtime]}, "
                    "directly or in folders named by version number."
                )
        self._cache = ModelCache(
            storage,
            folder,
            self._load,
            api.cache_size,
            api.disk_cache_size,
            POLL_S.of(archive),
        )
        self._stopped = threading.Event()
        # For each model, the version that last served a request for "latest".
        self._last_latest: dict[str, int] = {}
        self._download_versions()
        if api.dialect.reloads and not api.is_batch:
            threading.Thread(target=self._watch, args=[POLL_S.of(archive)], daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        if name in _NOT_OFFERED:
            raise AttributeError(
                f"The client's {name} is not offered, since no TensorFlow Serving runs beside the "
                "predictor. Call the client's predict."
            )
        return object.__getattribute__(self, name)

    @abstractmethod
    def _load(self, folder: Path, version: Version) -> Any: ...

    @property
    def metadata(self) -> dict[str, Any]:
        return {
            name: {
                "versions": [str(version.number) for version in reversed(versions)],
                "timestamps": [int(version.modified) for version in reversed(versions)],
            }
            for name, versions in self._versions.current.items()
        }

    def info(self, key: str) -> Any:
        """What a GET on the endpoint shows under this key."""
        return self.metadata

    def holding(self) -> AbstractContextManager[None]:
        return self._cache.holding()

    def close(self) -> None:
        self._stopped.set()

    def _get(self, name: str | None, number: VersionName) -> Any:
        """Return the requested model version.

        If an update is broken, fall back to the previous one.
        """
        reason, (wanted, *older) = "", self._candidates(name, number)
        before = [each for each in older if each.number == self._last_latest.get(each.name)]
        for version in (wanted, *before):
            for state in (version, *self._cache.earlier_states(version)):
                try:
                    return self._use(state, is_latest=number in (None, "latest"))
                except BrokenVersion as error:
                    reason = reason or error.message
        raise BrokenVersion(reason)

    def _use(self, version: Version, is_latest: bool) -> Any:
        model = self._cache.get(version)
        if is_latest:
            self._last_latest[version.name] = version.number
        return model

    def _candidates(self, name: str | None, number: VersionName) -> list[Version]:
        models = self._versions.current
        if self._api.models[:1] and self._api.models[0].name == SINGLE_MODEL:
            name = SINGLE_MODEL
        if name is None:
            raise BadRequest("model_name was not specified")
        if not isinstance(name, str) or name not in models:
            raise NotFound(
                f"'{str(name)[:200]}' model wasn't found in the list of available models"
            )
        if number in (None, "latest"):
            return models[name]
        if found := [version for version in models[name] if str(version.number) == str(number)]:
            return found
        raise NotFound(f"model {name} of version {str(number)[:200]} wasn't found")

    def _download_versions(self) -> None:
        if self.caching:
            return
        for versions in self._versions.current.values():
            for version in versions if self._api.dialect.reloads else versions[:1]:
                with suppress(BrokenVersion):
                    self._cache.get(version, load=False)

    def _watch(self, interval_s: float) -> None:
        while not self._stopped.wait(interval_s):
            try:
                self._versions.refresh()
                self._download_versions()
                self._cache.forget_all_but(
                    {v for each in self._versions.current.values() for v in each}
                )
            except Exception as error:
                log.warning("The models cannot be listed, so those known stay: %s", summary(error))


class PythonClient(Client):
    def set_load_method(self, load_model_fn: Callable[[str], Any]) -> None:
        self._load_model = load_model_fn

    def get_model(
        self, model_name: str | None = None, model_version: VersionName = "latest"
    ) -> Any:
        return self._get(model_name, model_version)

    def _load(self, folder: Path, version: Version) -> Any:
        return self._load_model(str(folder))


class RuntimeClient(Client):
    """A client for models that rehost runs itself. Each model has `input_signatures`."""

    @property
    def input_signature(self) -> dict[str, Any]:
        return self._get(None, "latest")["input_signatures"]

    @property
    def input_signatures(self) -> dict[str, Any]:
        return {
            name: self._get(name, "latest")["input_signatures"] for name in self._versions.current
        }

    @abstractmethod
    def handler_signatures(self) -> tuple[Any, Any]:
        """What `pre_inference` and `post_inference` get as the signature."""

    def info(self, key: str) -> Any:
        if key == "model_metadata":
            return self.metadata
        return self.input_signature if key == "model_signature" else self.input_signatures

    def preload(self) -> None:
        """Load each model's latest version. If the API's only model is broken, fail now."""
        names = [] if self.caching else list(self._versions.current)
        for name in names:
            try:
                self._get(name, "latest")
            except BrokenVersion as error:
                if len(names) == 1:
                    self.close()
                    raise LoadError(error.message) from None
