"""The ingress's Serve deployment: it checks who calls, and hands each request to its protocol."""

import asyncio
import gc
import logging
from collections.abc import Iterator
from typing import Any

from starlette import responses

from ...configs import IngressArgs, LoadError
from ...handlers import Request, RequestError, Response
from ..cluster.stopping import Gate
from ..protocols import credentials, network, routing, web
from ..protocols.access import Access
from ..protocols.caller import Caller
from ..protocols.container import ContainerApi
from ..protocols.control import ControlApi
from ..protocols.cortex import CortexApi
from ..protocols.hosting import api as hosting
from ..protocols.logs import LogsApi
from ..protocols.native import NativeApi
from ..protocols.open_inference import OpenInferenceApi
from ..protocols.openai import OpenAiApi
from ..protocols.own_routes import OwnRoutes
from ..protocols.routing import Protocol, Route
from ..protocols.sagemaker_runtime import RuntimeApi
from ..protocols.torchserve.inference import TorchServeApi
from ..protocols.torchserve.management import TorchServeManagement
from ..requests.background import spawn
from ..requests.budget import Budget
from ..telemetry import logs
from .control import ControlClient
from .endpoints.router import EndpointRouter
from .loader import ModelLoader
from .registry import ModelRegistry

log = logging.getLogger("rehost")

# These need no key. With another method, /ping could be an endpoint's own route.
_PINGS = (("GET", "/ping"), ("HEAD", "/ping"))


class Ingress:
    _closing: asyncio.Task[None] | None = None

    async def __init__(
        self, settings: IngressArgs | LoadError, handle: Any, built_at: float
    ) -> None:  # pyright: ignore[reportGeneralTypeIssues]
        logs.start("ingress")
        if isinstance(settings, LoadError):
            log.error("%s", settings)
            raise settings
        logs.warn_if_slow_path()
        # As Ray's own proxy does: at the default, each burst's objects are scanned many times.
        gc.set_threshold(10_000)
        self._access = Access(network.of_this_replica(), settings.keys)
        self._budget = Budget(settings.max_buffer_mb)
        self._gate = Gate()
        control = ControlClient(handle, built_at)
        await control.started()
        self._set_up_protocols(control, settings)

    def _set_up_protocols(self, control: ControlClient, settings: IngressArgs) -> None:
        models = ModelRegistry(control)
        router = self._router = EndpointRouter(control.table.endpoints, models, self._budget)
        control.listen(lambda table: router.update(table.endpoints))
        loader = ModelLoader(models, control, settings)
        self._hosting = hosting.HostingApi(control)
        self._protocols = [
            NativeApi(router, models),
            ControlApi(control),
            LogsApi(models, control),
            RuntimeApi(router, models),
            ContainerApi(router, models, loader),
            torchserve := TorchServeApi(router, models),
            OpenInferenceApi(router, models, torchserve),
            TorchServeManagement(models, loader),
            OpenAiApi(router, models),
            self._hosting,
            CortexApi(router),
        ]
        self._models_routes = OwnRoutes(models)
        self._own_route = Route(
            "GET", "/openapi.json", self._openapi, {200: "This description"}, right=None
        )

    async def __call__(self, incoming: web.HttpRequest) -> responses.Response:
        request = web.read_head(incoming)
        in_path = credentials.take_from_path(request, incoming.scope)
        caller = Caller(incoming, request, self._budget)
        caller.aws_region = credentials.aws_region(request)
        path = request.path  # A route changes it to the path below the model.
        try:
            self._gate.admit()
            if (request.method, path) not in _PINGS:
                caller.rights = self._access.check(request, incoming.scope.get("client"), in_path)
            routes = self._routes(path if in_path is not None and path != "/ping" else "")
            response = await routing.dispatch(routes, caller, request)
        except RequestError as error:
            response = self._formatter(path, request).error_response(error, request.id)
        return caller.reply(response, request.id)

    async def refuse_new_requests(self) -> int:
        """`rehost serve` calls this until no request is in flight, and then shuts Serve down."""
        if not (in_flight := self._gate.close()):
            await self._close()  # Asynchronous requests must be put back before their models go.
        return in_flight

    async def __del__(self) -> None:
        await self._close()

    async def _close(self) -> None:
        """Every call waits for the same close, which goes on if a caller gives up."""
        if router := vars(self).pop("_router", None):
            self._closing = spawn(router.close())
        if self._closing:
            await asyncio.shield(self._closing)

    def _formatter(self, path: str, request: Request) -> Protocol:
        if hosting.is_call(path, request.headers):
            return self._hosting
        return next((each for each in self._protocols if each.formats_errors(path)), Protocol())

    def _routes(self, below_key: str = "") -> Iterator[Route]:
        """Read anew for each request, since endpoints' own routes follow the routing table."""
        if below_key:  # Models' own routes come first, as they do in Serve's proxy.
            yield from self._models_routes.along(below_key)
        for protocol in self._protocols:
            yield from protocol.routes
        yield self._own_route

    async def _openapi(self, caller: Caller, request: Request) -> Response:
        """Describe these routes."""
        routes = [each for each in self._routes() if each.is_seen_with(caller.rights)]
        return web.json_response(routing.openapi(routes))
