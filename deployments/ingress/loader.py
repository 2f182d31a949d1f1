"""Loads and unloads models for the containers' and TorchServe's APIs, which wait for the result."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...configs import Address, ConfigError, IngressArgs, ModelArgs
from ...handlers import RequestError, secrets
from ...handlers.errors import BadRequest, Conflict, ModelNotFound, Unavailable, reason
from ...handlers.planning import planner
from ...sources import cache
from ...sources.errors import Missing
from ..control import permissions
from ..protocols.visible import VisibleModels
from ..requests.author import Author
from ..requests.background import blocking
from ..requests.rights import Rights
from .control import ControlClient
from .registry import ModelRegistry

_POLL_S = 0.2


class ModelLoader:
    def __init__(
        self, models: ModelRegistry, control: ControlClient, settings: IngressArgs
    ) -> None:
        self._models, self._control = models, control
        self._allowed, self._defaults = settings.allow_sources, settings.default_args

    @property
    def is_enabled(self) -> bool:
        return bool(self._allowed)

    def require_enabled(self) -> None:
        permissions.require_enabled(self._allowed)

    async def located(self, url: str) -> str:
        """Resolve `url` to an allowed source. It may be relative to a folder in `allow_sources`."""
        url = url.removeprefix("file://")
        if Address(url).is_local and not os.path.isabs(url):
            paths = [os.path.join(each, url) for each in self._allowed if Address(each).is_local]
            url = next(filter(os.path.exists, paths), paths[0] if paths else url)
        return await self._allowed_source(url)

    async def registration(self, url: str, args: Mapping[str, Any]) -> tuple[str, str]:
        """The name and version that the archive gives itself. Either may be empty."""
        return await blocking(_registration, self._settings(await self.located(url), args))

    async def load(
        self, rights: Rights, name: str, url: str, args: Mapping[str, Any] | None = None
    ) -> None:
        """Deploy a new model and wait for it to load. The load continues if the caller leaves."""
        rights.require("deploy", name)
        settings = self._settings(await self._allowed_source(url), args or {})
        given = {"models": {name: {"args": settings.model_dump(exclude_unset=True)}}}
        author = Author("POST /models", rights)
        made = await self._control.call("deploy", author=author, given=given, only_new=True)
        number = made["changes"][0]["revision"]

        def revision(record: dict[str, Any]) -> dict[str, Any]:
            return next((each for each in record["revisions"] if each["number"] == number), {})

        record = await self._history(name, lambda now: revision(now).get("outcome") != "loading")
        ended = revision(record) if record else {}
        if ended.get("outcome") != "released":
            cause = ended.get("error") or f"The model {name!r} was removed while it loaded."
            kind = ModelNotFound if ended.get("errorStatus") == 404 else RequestError
            raise kind(cause, ended.get("errorStatus") or 409)
        await self._models.fresh(0)

    async def scale(self, rights: Rights, name: str, workers: int, wait: bool) -> None:
        """Sets the workers of each replica, until the model's next release."""
        state = await VisibleModels(self._models, rights).named(name)
        await self._allowed_source(state.info.source)
        if state.info.multi_model or not await self._models.ask_replicas(name, "description"):
            raise Conflict(f"{name} has no replica whose workers can be set. It is {state.status}.")
        if state.revision:
            await self._control.call(
                "set_workers", author=Author("TorchServe", rights), name=name, workers=workers
            )
        await self._models.ask_replicas(name, "resize", workers)
        deadline = time.monotonic() + state.info.load_timeout_s
        while wait:
            reports = list(filter(None, await self._models.ask_replicas(name, "description")))
            if reports and all(each["workers"] == each["maxWorkers"] for each in reports):
                return
            if time.monotonic() > deadline or any(each.get("failedLoads") for each in reports):
                cause = next(filter(None, (each["lastError"] for each in reports)), "")
                raise RequestError(f"Not all workers of {name} have started. {cause}".strip())
            await asyncio.sleep(_POLL_S)

    async def unload(self, rights: Rights, name: str) -> None:
        """Returns once the model's requests in flight are answered."""
        state = await VisibleModels(self._models, rights).named(name)
        await self._allowed_source(state.info.source)
        await self._control.call("remove", author=Author("unload", rights), name=name, kind="model")
        await self._history(name, lambda now: not now["removing"])

    async def _history(
        self, name: str, has_ended: Callable[[dict[str, Any]], bool]
    ) -> dict[str, Any] | None:
        """Poll a name's history until `has_ended` accepts it. Return None if the name is gone."""
        while True:
            try:
                with suppress(Unavailable):  # Control is restarting, and will continue the change.
                    record = await self._control.call("history", name=name, kind="model")
                    if has_ended(record):
                        return record
            except ModelNotFound:
                return None
            await asyncio.sleep(_POLL_S)

    async def _allowed_source(self, source: str) -> str:
        return await asyncio.to_thread(permissions.allowed_source, source, self._allowed)

    def _settings(self, source: str, args: Mapping[str, Any]) -> ModelArgs:
        try:
            return ModelArgs.parse({"source": source, **args}).with_defaults(self._defaults)
        except ConfigError as error:
            raise BadRequest(str(error)) from None


def _registration(settings: ModelArgs) -> tuple[str, str]:
    try:
        name, version = planner.plan(settings).plan.recipe.registered_as or ("", "")
    except Exception as error:
        kind = ModelNotFound if isinstance(error, Missing) else RequestError
        raise kind(secrets.hidden(reason(error))) from None
    finally:
        cache.release()  # The ingress has no further use for the files.
    return name, version
