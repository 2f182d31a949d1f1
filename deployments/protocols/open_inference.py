"""The Open Inference protocol's routes, below /v2. Models that support it get the calls as is."""

import json
from functools import partial

from ...handlers import Request, RequestError, Response
from ...handlers.errors import BadRequest, Conflict, ModelNotFound, Unavailable
from ...handlers.interface import CALLED_AS, INFERENCE_SERVER
from . import web
from .caller import Caller
from .models import Models, Router
from .routing import INVOKE_STATUSES, Protocol, Route
from .torchserve import versions
from .torchserve.inference import TorchServeApi
from .visible import VisibleModels

_SERVING = ("ready", "idle")


class OpenInferenceApi(Protocol):
    def __init__(self, router: Router, models: Models, torchserve: TorchServeApi) -> None:
        self._router, self._models, self._torchserve = router, models, torchserve
        # As for /ping, any key may ask whether the server, or a model of its own, can serve.
        ask, call = partial(Route, "GET", right=None), partial(Route, "POST", right="invoke")
        described = {200: "The model's answer", 404: "No such model"}
        self.routes = [
            Route("GET", "/v2", self._server, {200: "The server's name and extensions"}),
            ask("/v2/health/live", self._live, {200: "The server is up"}),
            ask("/v2/health/ready", self._any_ready, {200: "A model can serve", 503: "None can"}),
        ]
        # The parameter is not called `name`, since `Route` would check that against the key's
        # names, and this may be a model inside a repository.
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            self.routes += [
                Route("GET", model, self._describe, described),
                Route("GET", f"{model}/config", self._describe, described),
                ask(f"{model}/ready", self._ready, {200: "It can serve", 400: "It cannot"}),
                call(f"{model}/infer", self._infer, INVOKE_STATUSES, any_method=True),
                call(f"{model}/generate", self._generate, INVOKE_STATUSES),
                call(f"{model}/generate_stream", self._generate, INVOKE_STATUSES),
            ]

    def formats_errors(self, path: str) -> bool:
        return f"{path}/".startswith("/v2/") and not path.endswith("/explain")

    def error_response(self, error: RequestError, request_id: str) -> Response:
        """Add `error`, which this protocol's clients read, to the keys that TorchServe's read."""
        response = web.error_response(error, request_id)
        usual = json.loads(response.body)
        response.body = web.json_response({**usual, "error": usual["message"]}).body
        return response

    async def _server(self, caller: Caller, request: Request) -> Response:
        """Describe the server, for the Open Inference protocol's clients."""
        return web.json_response(INFERENCE_SERVER)

    async def _live(self, caller: Caller, request: Request) -> Response:
        """Tell that the server is up."""
        return web.json_response({"live": True})

    async def _any_ready(self, caller: Caller, request: Request) -> Response:
        """Tell whether any model can serve."""
        states = await VisibleModels(self._models, caller.rights).fresh()
        if not any(each.status in _SERVING for each in states.values()):
            raise Unavailable("No model can serve yet. GET /models shows the state of each.")
        return web.json_response({"ready": True})

    async def _ready(self, caller: Caller, request: Request, name: str, *version: str) -> Response:
        """Tell whether a model, or one version of it, can serve."""
        await self._models.fresh()
        host = await self._host(caller, name, BadRequest)
        states = [self._models.states.get(each) for each in self._router.dispatcher.models_of(host)]
        if not (states and all(each and each.status in _SERVING for each in states)):
            raise BadRequest(f"{name} cannot serve yet. GET /models/{host} says why.")
        if host != name or (version and self._supports_protocol(host)):
            return await self._forward(caller, request, name, host)
        return web.json_response({"name": name, "ready": True})

    async def _describe(self, caller: Caller, request: Request, name: str, *_: str) -> Response:
        """Describe a model's tensors, or give its config."""
        return await self._forward(caller, request, name, await self._host(caller, name))

    async def _infer(self, caller: Caller, request: Request, name: str, *version: str) -> Response:
        """Call a model with tensors. One of another contract gets the body as it is."""
        host = self._find(caller, name)
        if not (host or self._is_torchserves(caller, name)):
            await self._models.fresh()
            host = self._find(caller, name)
        if host and self._supports_protocol(host):
            return await self._forward(caller, request, name, host)
        caller.rights.require_name(name)
        return await self._torchserve.predict(
            caller, request, name, *(f"/{each}" for each in version)
        )

    async def _generate(self, caller: Caller, request: Request, name: str, *_: str) -> Response:
        """Call a model with an object that has a key for each input."""
        return await self._forward(caller, request, name, await self._host(caller, name))

    async def _forward(self, caller: Caller, request: Request, name: str, host: str) -> Response:
        if not self._supports_protocol(host):
            raise BadRequest(f"{name} has no tensors to describe or fill. Call it at its /infer.")
        request.headers[CALLED_AS] = host
        return await self._router.invoke(host, caller.pending)

    async def _host(
        self, caller: Caller, name: str, unknown: type[RequestError] = ModelNotFound
    ) -> str:
        if not self._find(caller, name):
            await self._models.fresh()
        if host := self._find(caller, name):
            return host
        caller.rights.require_name(name)
        raise unknown(f"There is no model named {name[:200]!r}. GET /models lists them.")

    def _find(self, caller: Caller, name: str) -> str | None:
        """Return the endpoint or model of this name, or else the model whose repository has it."""
        states = VisibleModels(self._models, caller.rights).states
        if name in states or (name in self._router.endpoints and caller.rights.covers(name)):
            return name
        hosts = [key for key, each in states.items() if name in each.info.inference_names]
        if not hosts or self._is_torchserves(caller, name):
            return None
        if len(hosts) > 1:
            raise Conflict(
                f"{', '.join(hosts[:40])} all have a model named {name}. Call one by its own name, "
                f"or give the client the address /models/{hosts[0]}/invoke."
            )
        return hosts[0]

    def _is_torchserves(self, caller: Caller, name: str) -> bool:
        return bool(versions.versions(name, VisibleModels(self._models, caller.rights).states))

    def _supports_protocol(self, host: str) -> bool:
        states = [self._models.states.get(each) for each in self._router.dispatcher.models_of(host)]
        return any(each and each.info.inference_names for each in states)
