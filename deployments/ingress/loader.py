"""Loads and unloads models while the server runs, from the sources that the operator allows."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ray import serve

from ...configs import ConfigError, IngressArgs, ModelArgs
from ...handlers import RequestError, secrets
from ...handlers.errors import BadRequest, Conflict, Forbidden, ModelNotFound, TimedOut, reason
from ...handlers.planning import planner
from ...sources import cache
from ...sources.errors import Missing
from ..cluster import ray_private, status
from ..control import applications
from .registry import ModelRegistry

Result = TypeVar("Result")

_AT_ONCE = 64


class ModelLoader:
    def __init__(self, models: ModelRegistry, settings: IngressArgs) -> None:
        self._models, self._allowed = models, settings.allow_sources
        self._defaults, named = settings.default_args, settings.endpoints
        self._endpoints = {name for name, each in named.items() if name not in each.references}
        self._loading: dict[str, asyncio.Future[None]] = {}
        # Not the loop's own few threads, which the registry needs.
        self._threads = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="loader")

    @property
    def is_enabled(self) -> bool:
        return bool(self._allowed)

    def require_enabled(self) -> None:
        if not self._allowed:
            raise Forbidden(
                "Loading a model runs its code, so loading and unloading are off. List the "
                "permitted source prefixes in the ingress's args as allow_sources."
            )

    async def located(self, url: str) -> str:
        """The permitted source at `url`, which may be a file's name in one of the folders."""
        url = url.removeprefix("file://")
        if "://" not in url and not os.path.isabs(url):
            paths = [os.path.join(each, url) for each in self._allowed if "://" not in each]
            url = next(filter(os.path.exists, paths), paths[0] if paths else url)
        return await asyncio.to_thread(allowed_source, url, self._allowed)

    async def registration(self, url: str, args: Mapping[str, Any]) -> tuple[str, str]:
        """The name and version that the archive gives itself. Either may be empty."""
        settings = self._settings(await self.located(url), args)
        planned = await asyncio.wrap_future(self._threads.submit(_planned, planner.plan, settings))
        name, version = planned.plan.recipe.registered_as or ("", "")
        return name, version

    async def load(self, name: str, url: str, args: Mapping[str, Any] | None = None) -> None:
        source = await asyncio.to_thread(allowed_source, url, self._allowed)
        settings = self._settings(source, args or {})
        if name in self._loading:
            raise Conflict(f"The model {name!r} is already being loaded.")
        if name in self._endpoints:
            raise Conflict(f"The name {name!r} is an endpoint's. Choose another.")
        # It finishes, or cleans up, even if the caller leaves.
        work = asyncio.wrap_future(self._threads.submit(_deploy, name, settings))
        self._loading[name] = work
        work.add_done_callback(lambda _: self._finish(name))
        await asyncio.wait([work], timeout=settings.load_timeout_s)
        if not work.done():
            raise TimedOut(
                f"The model is still not loaded. GET /models/{name} says what it waits for."
            )
        work.result()
        await self._models.fresh(0)

    async def scale(self, name: str, workers: int, wait: bool) -> None:
        """Sets the workers of each replica, until the model's next deploy."""
        state = await self._models.named(name)
        await asyncio.to_thread(allowed_source, state.info.source, self._allowed)
        if not any(await self._models.ask_replicas(name, "resize", workers)):
            raise Conflict(f"{name} has no replica whose workers can be set. It is {state.status}.")
        deadline = time.monotonic() + state.info.load_timeout_s
        while wait:
            reports = list(filter(None, await self._models.ask_replicas(name, "description")))
            if reports and all(each["workers"] == each["maxWorkers"] for each in reports):
                return
            if time.monotonic() > deadline or any(each.get("failedLoads") for each in reports):
                cause = next(filter(None, (each["lastError"] for each in reports)), "")
                raise RequestError(f"Not all workers of {name} have started. {cause}".strip())
            await asyncio.sleep(0.2)

    async def unload(self, name: str) -> None:
        state = await self._models.named(name)
        await asyncio.to_thread(allowed_source, state.info.source, self._allowed)
        await asyncio.wrap_future(self._threads.submit(ray_private.delete, [name]))
        await self._models.fresh(0)

    def _settings(self, source: str, args: Mapping[str, Any]) -> ModelArgs:
        try:
            return ModelArgs.parse({"source": source, **args}).with_defaults(self._defaults)
        except ConfigError as error:
            raise BadRequest(str(error)) from None

    def _finish(self, name: str) -> None:
        del self._loading[name]
        if not self._loading:  # The replicas hold their own files by now.
            cache.release()


def _planned(plan: Callable[[ModelArgs], Result], settings: ModelArgs) -> Result:
    try:
        return plan(settings)
    except Exception as error:
        kind = ModelNotFound if isinstance(error, Missing) else RequestError
        raise kind(secrets.hidden(reason(error))) from None


def _deploy(name: str, settings: ModelArgs) -> None:
    if name in serve.status().applications:
        raise Conflict(f"The name {name!r} is taken. Unload that model first, or choose another.")
    application = _planned(applications.of, settings)
    try:
        serve.run(application, name=name, route_prefix=None)
    except Exception as error:
        state = status.read().get(name)
        cause = (state and state.error) or status.reason(str(error))
        ray_private.delete([name])
        raise RequestError(cause, 507 if "MemoryError" in cause else 500) from None


def allowed_source(source: str, prefixes: Sequence[str]) -> str:
    """`source`, with links resolved, if it lies under one of the prefixes."""
    if "://" in source:
        if any(_is_below(source, prefix) for prefix in prefixes if "://" in prefix):
            return source
    elif os.path.isabs(source) and "\0" not in source:
        roots = [Path(prefix).resolve() for prefix in prefixes if "://" not in prefix]
        path = Path(source).resolve()
        if _stays_inside(path, roots, set()):
            return str(path)
    raise Forbidden(
        f"{source!r} is not an absolute address under the ingress's allow_sources, or it holds a "
        "link that leads out of them."
    )


def _is_below(address: str, prefix: str) -> bool:
    name = address.partition("@")[0] if address.startswith("hf://") else address
    parts, allowed = name.split("/"), prefix.rstrip("/").split("/")
    return parts[: len(allowed)] == allowed and not {".", ".."} & set(address.split("/"))


def _stays_inside(path: Path, roots: Sequence[Path], seen: set[Path]) -> bool:
    if not any(path.is_relative_to(root) for root in roots):
        return False
    if path in seen:
        return True
    seen.add(path)
    links = (
        Path(folder, name)
        for folder, folders, files in os.walk(path)
        for name in (*folders, *files)
        if Path(folder, name).is_symlink()
    )
    return all(_stays_inside(Path(os.path.realpath(link)), roots, seen) for link in links)
