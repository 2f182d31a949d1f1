"""TorchServe's management API. It lies below /torchserve, since /models is SageMaker's."""

import logging
import re
from collections.abc import Awaitable, Collection
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl

from pydantic.alias_generators import to_snake

from ....configs.errors import suggest
from ....configs.model import NAME
from ....handlers import Request, RequestError, Response
from ....handlers.codecs import media
from ....handlers.errors import BadRequest, Conflict, Forbidden
from ...cluster.state import State
from ...requests.background import spawn
from ...requests.streams import read_whole
from .. import json_bodies, web
from ..caller import Caller
from ..models import Loader, Models
from ..routing import Protocol, Route
from ..visible import VisibleModels
from . import versions

log = logging.getLogger("rehost")

_PAGE = 100
_MAX_WORKERS = 9999
_REGISTER_PARAMETERS = (
    "url", "model_name", "batch_size", "max_batch_delay", "initial_workers", "synchronous",
    "response_timeout", "startup_timeout", "runtime",
)  # fmt: skip
_UNDER_WAY = "Processing worker updates..."


class TorchServeManagement(Protocol):
    def __init__(self, models: Models, loader: Loader) -> None:
        self._models, self._loader = models, loader
        top, done = "/torchserve/models", {200: "Done", 403: "Not allowed", 404: "No such model"}
        self.routes = [
            Route("GET", top, self._list, {200: "A page of models"}),
            Route("POST", top, self._register, done | {202: "Under way", 409: "Taken"}),
            Route("PUT", top + "/{name}/{version}/set-default", self._refuse, {400: "Always"}),
        ]
        for template in (top + "/{name}", top + "/{name}/{version}"):
            self.routes += [
                Route("GET", template, self._describe, {200: "A list", 404: "No such model"}),
                Route("PUT", template, self._scale, done | {202: "Under way"}),
                Route("DELETE", template, self._unregister, done),
            ]

    async def _list(self, caller: Caller, request: Request) -> Response:
        """List the models, as TorchServe does."""
        query = _Query(request, ("limit", "next_page_token"))
        start = query.count("next_page_token", 0)
        end = start + min(query.count("limit", 0) or _PAGE, _PAGE)
        states = await VisibleModels(self._models, caller.rights).fresh()
        listed = [s for s in states.values() if versions.name_of(s) not in states.keys() - {s.name}]
        page = [{"modelName": s.name, "modelUrl": s.info.source} for s in listed[start:end]]
        more = {"nextPageToken": str(end)} if end < len(listed) else {}
        return web.json_response({**more, "models": page})

    async def _describe(
        self, caller: Caller, request: Request, name: str, version: str | None = None
    ) -> Response:
        """Describe a model, one of its versions or `all`, as TorchServe does."""
        is_customized = _Query(request, ("customized",)).flag("customized", False)
        models = VisibleModels(self._models, caller.rights)
        states = versions.versions(name, await models.fresh()) if version == "all" else []
        states = states or [await versions.find(models, name, version)]
        reports = await self._models.describe(states, live=True)
        found = [_described(name, *pair) for pair in zip(states, reports, strict=True)]
        # Any other contract would ignore the header, and answer with a prediction.
        if is_customized and version != "all" and states[0].info.contract == "mms":
            asked = Request(headers={**request.headers, "describe": "True"}, id=request.id)
            caller.pending.request, caller.pending.has_body = asked, True
            reply = await self._models.invoke(states[0], caller.pending)
            if reply.status >= 400:
                return reply
            return await _customized(
                found[0], (await read_whole(reply, states[0].info.max_body_mb)).body
            )
        return web.json_response(found)

    async def _register(self, caller: Caller, request: Request) -> Response:
        """Load the archive at `url`, as TorchServe does."""
        self._loader.require_enabled()
        given = json_bodies.read_settings(await caller.read_body(1))
        query = _Query(request, _REGISTER_PARAMETERS, given)
        if not (url := query.get("url")):
            raise BadRequest("Parameter url is required.")
        if query.get("runtime", "python").lower() not in ("python", "python3"):
            raise BadRequest("The only runtime is python.")
        args, url = _settings(query), await self._loader.located(url)
        own_name, version = await self._loader.registration(url, args)
        name, version = query.get("model_name") or own_name, version or versions.DEFAULT_VERSION
        caller.rights.require_name(name)
        states = await VisibleModels(self._models, caller.rights).fresh(0)
        if any(
            version == versions.version_of(s)
            for s in states.values()
            if versions.name_of(s) == name
        ):
            raise Conflict(f"Model version {version} is already registered for model {name}")
        if not NAME.fullmatch(application := f"{name}.{version}" if name in states else name):
            raise BadRequest("Give a model_name of up to 128 letters, digits and any of ._-")
        loading = self._loader.load(caller.rights, application, url, args)
        if not query.flag("synchronous", True):
            spawn(_log_failure(loading))
            return _status(_UNDER_WAY, 202)
        await loading
        workers = (await self._models.named(application)).info.workers
        return _status(
            f'Model "{name}" Version: {version} registered with '
            f"{1 if workers == 'auto' else workers} initial workers"
        )

    async def _scale(
        self, caller: Caller, request: Request, name: str, version: str | None = None
    ) -> Response:
        """Set the workers of each of a model's replicas, as TorchServe does."""
        self._loader.require_enabled()
        query = _Query(request, ("min_worker", "max_worker", "synchronous"))
        workers, wait = query.count("min_worker", 1), query.flag("synchronous", False)
        if query.count("max_worker", workers) < workers:
            raise BadRequest("max_worker cannot be less than min_worker.")
        if not 1 <= workers <= _MAX_WORKERS:
            raise BadRequest(f"min_worker must be 1 to {_MAX_WORKERS}. For none, unregister it.")
        state = await versions.find(VisibleModels(self._models, caller.rights), name, version)
        await self._loader.scale(caller.rights, state.name, workers, wait)
        if not wait:
            return _status(_UNDER_WAY, 202)
        which = f", version: {version}" if version else ""
        return _status(f"Workers scaled to {workers} for model: {name}{which}")

    async def _unregister(
        self, caller: Caller, request: Request, name: str, version: str | None = None
    ) -> Response:
        """Unload a model or one of its versions, as TorchServe does."""
        self._loader.require_enabled()
        _Query(request, ())
        models = VisibleModels(self._models, caller.rights)
        state = await versions.find(models, name, version)
        same_name = [s for s in models.states.values() if versions.name_of(s) == name]
        if state.name == name and len(same_name) > 1:
            raise Forbidden(f"Cannot remove default version for model {name}")
        await self._loader.unload(caller.rights, state.name)
        return _status(f'Model "{name}" unregistered')

    async def _refuse(self, caller: Caller, request: Request, name: str, version: str) -> Response:
        """set-default, which is not supported."""
        raise BadRequest(
            "rehost does not support set-default. Give an endpoint the model's name, and as its "
            "`model` the version."
        )


class _Query(dict[str, str]):
    def __init__(self, request: Request, known: Collection[str], body: Any = None) -> None:
        in_body = body.items() if isinstance(body, dict) else []
        # In JSON, TorchServe's names are in camel case.
        super().__init__({to_snake(key): str(value) for key, value in in_body})
        self.update(parse_qsl(request.query))
        for key in self.keys() - set(known):
            advice = suggest(key[:200], known) if known else ""
            raise BadRequest(f"rehost does not support the parameter {key[:200]!r}. {advice}")

    def count(self, name: str, default: int) -> int:
        return web.count(self, name) if name in self else default

    def flag(self, name: str, default: bool) -> bool:
        return self[name].lower() == "true" if name in self else default


def _settings(query: _Query) -> dict[str, Any]:
    batch = {"max_size": query.count("batch_size", 0)}
    if batch["max_size"] > 1:
        batch["max_wait_ms"] = query.count("max_batch_delay", 100)
    found = {
        "workers": query.count("initial_workers", 0),
        "timeout_s": query.count("response_timeout", 0),
        "load_timeout_s": query.count("startup_timeout", 0),
        "batch": batch["max_size"] and batch,
    }
    return {key: value for key, value in found.items() if value}


def _described(name: str, state: State, report: dict[str, Any]) -> dict[str, Any]:
    info, most = state.info, report.get("maxWorkers", 0)
    processes = report.get("workerProcesses", []) if state.replicas else []
    waiting = max(report.get("requests", 0) - sum(each["requests"] for each in processes), 0)
    workers = [
        {
            "id": str(9000 + number),
            "startTime": f"{datetime.fromtimestamp(each['startedAt'], UTC):%Y-%m-%dT%H:%M:%S.000Z}",
            "status": "READY",
            "memoryUsage": each["memoryMb"] << 20,
            "pid": each["pid"],
            "gpu": bool(info.gpus),
        }
        for number, each in enumerate(processes)
    ]
    return {
        "modelName": name,
        "modelVersion": versions.version_of(state),
        "modelUrl": info.source,
        "runtime": "python",
        "minWorkers": min(most, 1) if info.workers == "auto" else most,
        "maxWorkers": most,
        "batchSize": info.batch_size or 1,
        "maxBatchDelay": round(info.batch_wait_ms),
        "responseTimeout": round(info.timeout_s),
        "workers": workers,
        "jobQueueStatus": {
            "remainingCapacity": info.max_queue - waiting,
            "pendingRequests": waiting,
        },
    }


async def _customized(description: dict[str, Any], body: bytes) -> Response:
    """Add customizedMetadata as TorchServe does: omit None, and show a non-object as {}."""
    if body in (b"", b"null"):
        return web.json_response([description])
    is_object = re.match(rb"\s*{", body) and await json_bodies.is_json(body)
    joined = json_bodies.with_member(
        description, "customizedMetadata", body if is_object else b"{}"
    )
    return Response(b"[%s]" % joined, media.JSON)


def _status(message: str, status: int = 200) -> Response:
    response = web.json_response({"status": message})
    response.status = status
    return response


async def _log_failure(loading: Awaitable[None]) -> None:
    try:
        await loading
    except RequestError as error:
        log.error("A model could not be registered: %r", error.message)
