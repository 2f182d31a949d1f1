"""The API of a SageMaker container: invoke and ping, and list, describe, load and unload."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs, parse_qsl

from ...configs.model import NAME
from ...handlers import Request, Response
from ...handlers.errors import BadRequest, Unavailable
from ..cluster.state import State
from ..requests import targets
from . import descriptions, json_bodies, web
from .caller import Caller
from .models import Loader, Models, Router
from .routing import INVOKE_STATUSES, Protocol, Route
from .visible import VisibleModels

TARGET_MODEL = "X-Amzn-SageMaker-Target-Model"

_PAGE = 100
# This is batch transform's default. It allows 100 MB across all of its concurrent calls.
_DEFAULT_PAYLOAD_MB = 6


class ContainerApi(Protocol):
    def __init__(self, router: Router, models: Models, loader: Loader) -> None:
        self._router, self._models, self._loader = router, models, loader
        target = {TARGET_MODEL: "header"}
        either_target = target | {"model_name": "query"}
        paging = {"limit": "query", "next_page_token": "query"}
        unknown, refused = {404: "No such model"}, {403: "The source is not under allow_sources"}
        loaded = {
            200: "Loaded",
            404: "No such source",
            409: "The name is taken",
            500: "Loading failed",
            507: "Out of memory",
        }
        self.routes = [
            Route(
                "POST", "/invocations", self._invoke, INVOKE_STATUSES, either_target, right="invoke"
            ),
            Route("GET", "/models", self._list, {200: "A page of models"}, paging),
            Route("GET", "/models/{name}", self._describe, {200: "The model"} | unknown),
            Route("POST", "/models", self._load, loaded | refused),
            Route("DELETE", "/models/{name}", self._unload, {200: "Unloaded"} | unknown | refused),
            Route(
                "GET", "/ping", self._ping, {200: "A model can serve", 503: "None can"}, right=None
            ),
            Route("GET", "/execution-parameters", self._parameters, {200: "The settings"}, target),
        ]

    async def _invoke(self, caller: Caller, request: Request) -> Response:
        """Call the only model, or the one that the Target-Model header names."""
        request.path = ""
        target = caller.pending.called = _target(request)
        if target and target in self._router.endpoints and caller.rights.covers(target):
            request.headers.pop(targets.MODEL, None)
            return await self._router.invoke(target, caller.pending)
        name = await self._model_for(target, VisibleModels(self._models, caller.rights))
        return await self._router.invoke(name, caller.pending)

    async def _model_for(self, target: str | None, models: VisibleModels) -> str:
        """Return the model to call for a target.

        A target that names no model is taken as an archive, if exactly one model has `multi_model`.
        """
        states = models.states
        hosts = [name for name, state in states.items() if state.info.multi_model]
        if target and target not in states and len(hosts) == 1:
            ending = f"/{target.strip('/')}"
            if not any(state.info.source.rstrip("/").endswith(ending) for state in states.values()):
                return hosts[0]
        return (await models.targeted(target)).name

    async def _ping(self, caller: Caller, request: Request) -> Response:
        """Tell whether any model can serve, or be loaded."""
        statuses = {state.status for state in self._models.states.values()}
        # SageMaker loads no model into a multi-model container until it is healthy.
        if statuses & {"ready", "idle"} or self._loader.is_enabled:
            return healthy()
        # The ingress may reach a new replica before control has told it the model's state.
        if any(map(self._models.can_serve, self._models.states)):
            return healthy()
        self._models.refresh_soon()
        raise Unavailable("No model can serve yet. GET /models shows the state of each.")

    async def _parameters(self, caller: Caller, request: Request) -> Response:
        """Give the settings for SageMaker's batch transform."""
        state = await VisibleModels(self._models, caller.rights).targeted(_target(request))
        return await parameters_of(self._models, state)

    async def _list(self, caller: Caller, request: Request) -> Response:
        """List the models, by name."""
        query = dict(parse_qsl(request.query))
        start = web.count(query, "next_page_token")
        end = start + min(web.count(query, "limit") or _PAGE, _PAGE)
        states = list((await VisibleModels(self._models, caller.rights).fresh()).values())
        page = await self._models.describe(states[start:end], live=query.get("live") == "true")
        more = {"nextPageToken": str(end)} if end < len(states) else {}
        return web.json_response({**more, "models": page})

    async def _describe(self, caller: Caller, request: Request, name: str) -> Response:
        """Describe a model."""
        await self._models.fresh()
        if name in self._router.endpoints and name not in self._models.states:
            found = descriptions.of_endpoint(self._router, name, caller.rights)
            return web.json_response({"modelName": name, **found})
        state = await VisibleModels(self._models, caller.rights).named(name)
        (description,) = await self._models.describe([state], live=True)
        return web.json_response(description)

    async def _load(self, caller: Caller, request: Request) -> Response:
        """Load the model at `url` under `model_name`, given as JSON or in the query."""
        self._loader.require_enabled()
        given = json_bodies.read_settings(await caller.read_body(1))
        fields = dict(parse_qsl(request.query)) | (given if isinstance(given, dict) else {})
        name, url = fields.get("model_name"), fields.get("url")
        if not (isinstance(url, str) and isinstance(name, str) and NAME.fullmatch(name)):
            raise BadRequest(
                'Send {"model_name": ..., "url": ...}. A name has up to 128 letters, digits, '
                "dots, dashes and underscores."
            )
        await self._loader.load(caller.rights, name, url)
        return web.json_response({"status": "Workers scaled"})

    async def _unload(self, caller: Caller, request: Request, name: str) -> Response:
        """Unload a model, once its requests in flight are answered."""
        self._loader.require_enabled()
        await self._loader.unload(caller.rights, name)
        return web.json_response({"status": f'Model "{name}" unregistered'})


def healthy() -> Response:
    return web.json_response({"status": "Healthy"})


async def parameters_of(models: Models, state: State) -> Response:
    (description,) = await models.describe([state], live=False)
    return execution_parameters(description, len(state.replicas), state.info.max_body_mb)


def execution_parameters(
    description: Mapping[str, Any], replicas: int, max_body_mb: float
) -> Response:
    """Build the reply to GET /execution-parameters, which batch transform asks for first."""
    workers = max(replicas, 1) * (description.get("maxWorkers") or 1)
    defaults = {
        "MaxConcurrentTransforms": min(workers, 100 // _DEFAULT_PAYLOAD_MB),
        "BatchStrategy": "MULTI_RECORD",
        "MaxPayloadInMB": max(min(int(max_body_mb), _DEFAULT_PAYLOAD_MB), 1),
    }
    return web.json_response(description.get("executionParameters") or defaults)


def _target(request: Request) -> str | None:
    in_query = parse_qs(request.query).get("model_name", [None])[0]
    return request.headers.get(TARGET_MODEL.lower()) or in_query
