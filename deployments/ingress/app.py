"""The ingress's Serve deployment: it checks who calls, and hands each request to its protocol."""

import asyncio
import gc
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from starlette import responses

from ...configs import IngressArgs, LoadError
from ...handlers import Request, RequestError, Response
from ..cluster.stopping import Gate
from ..protocols import credentials, network, routing, web
from ..protocols.access import Access
from ..protocols.caller import Caller
from ..protocols.console import ConsoleApi
from ..protocols.container import ContainerApi
from ..protocols.control import ControlApi
from ..protocols.cortex import CortexApi
from ..protocols.figures import FiguresApi
from ..protocols.hosting import api as hosting
from ..protocols.logs import LogsApi
from ..protocols.names import Names
from ..protocols.native import NativeApi
from ..protocols.open_inference import OpenInferenceApi
from ..protocols.openai import OpenAiApi
from ..protocols.own_routes import OwnRoutes
from ..protocols.routing import Protocol, Route
from ..protocols.sagemaker_runtime import RuntimeApi
from ..protocols.torchserve.inference import TorchServeApi
from ..protocols.torchserve.management import TorchServeManagement
from ..requests import targets
from ..requests.background import spawn
from ..requests.budget import Budget
from ..requests.pending import PendingRequest
from ..telemetry import logs, tracing
from .control import ControlClient
from .endpoints.router import EndpointRouter
from .loader import ModelLoader
from .registry import ModelRegistry

log = logging.getLogger("rehost")

# These need no key. The method matters, since /ping may also be an endpoint's own route.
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
        # Collect garbage less often, as Ray's proxy does. At the default threshold, the objects of
        # a burst of requests are scanned many times.
        gc.set_threshold(10_000)
        self._access = Access(network.of_this_replica(), settings.keys)
        self._budget = Budget(settings.max_buffer_mb)
        self._gate = Gate()
        control = ControlClient(handle, built_at)
        await control.started()
        self._set_up_protocols(control, settings)
        self._models.telemetry.start()

    def _set_up_protocols(self, control: ControlClient, settings: IngressArgs) -> None:
        models = self._models = ModelRegistry(control)
        router = self._router = EndpointRouter(control.table.endpoints, models, self._budget)
        control.listen(lambda table: router.update(table.endpoints))
        loader = ModelLoader(models, control, settings)
        self._hosting = hosting.HostingApi(control)
        self._console = ConsoleApi(router)
        self._protocols = [
            NativeApi(router, models),
            RuntimeApi(router, models),
            ContainerApi(router, models, loader),
            torchserve := TorchServeApi(router, models),
            OpenInferenceApi(router, models, torchserve),
            TorchServeManagement(models, loader),
            OpenAiApi(router, models),
            self._hosting,
            ControlApi(control),
            LogsApi(router, models, control, models.telemetry),
            FiguresApi(router, models, models.telemetry),
            CortexApi(router),
            self._console,
        ]
        self._models_routes, self._names = OwnRoutes(models), Names(router, models)
        self._own_route = Route(
            "GET", "/openapi.json", self._openapi, {200: "This description"}, right=None
        )

    async def __call__(self, incoming: web.HttpRequest) -> responses.Response:
        request = web.read_head(incoming)
        in_path = credentials.take_from_path(request, incoming.scope)
        caller = Caller(incoming, request, self._budget)
        caller.aws_region = credentials.aws_region(request)
        # Save these, since a route rewrites them for the model.
        method, path = request.method, request.path
        below_key = path if in_path is not None and path != "/ping" else ""
        try:
            self._gate.admit()
            routes: Iterable[Route] = self._routes(below_key)
            if in_path is None and self._console.serves(method, path):
                routes = self._console.routes  # Only the console's routes skip the access check.
            elif (method, path) not in _PINGS:
                caller.rights = self._access.check(request, incoming.scope.get("client"), in_path)
                caller.pending.key = caller.rights.key
            response = await routing.dispatch(routes, caller, request)
        except RequestError as error:
            if not error.is_logged:
                pending = caller.pending
                pending.called = (
                    pending.called
                    or routing.name_called(self._routes(below_key), method, path)
                    or request.headers.get(targets.MODEL)
                )
                self._record(pending, error, self._access.address_of(incoming))
            response = self._formatter(path, request).error_response(error, request.id)
        return caller.reply(response, request.id)

    async def refuse_new_requests(self) -> int:
        """`rehost serve` calls this until no request is in flight, and then shuts Serve down."""
        if not (in_flight := self._gate.close()):
            # Stop the asynchronous requests while their models are still running.
            await self._close()
        return in_flight

    async def __del__(self) -> None:
        await self._close()

    async def _close(self) -> None:
        """Shut down once.

        Every call waits for the same task, which continues if a caller gives up.
        """
        if router := vars(self).pop("_router", None):
            self._closing = spawn(self._finish(router))
        if self._closing:
            await asyncio.shield(self._closing)

    async def _finish(self, router: EndpointRouter) -> None:
        await router.close()
        await asyncio.gather(self._models.telemetry.close(), asyncio.to_thread(tracing.flush))

    def _record(self, pending: PendingRequest, error: RequestError, address: str | None) -> None:
        """Record a call that failed before it reached a model or an endpoint."""
        if not pending.called:
            return
        telemetry = self._models.telemetry
        outcome = pending.outcome(error.status, 0, {}, error.message)
        match self._names.find(pending.called):
            case [("endpoint", name), *_]:
                telemetry.endpoint_answered(name, False, outcome)
            case [("model", name), *_]:
                telemetry.answered_for(self._models.states[name], outcome)
            case _:
                telemetry.asked_for(pending.called, pending.key, address)

    def _formatter(self, path: str, request: Request) -> Protocol:
        if hosting.is_call(path, request.headers):
            return self._hosting
        return next((each for each in self._protocols if each.formats_errors(path)), Protocol())

    def _routes(self, below_key: str = "") -> Iterator[Route]:
        """Yield the routes. They are not cached, since endpoints' routes change with the table."""
        if below_key:  # Models' own routes come first, as they do in Serve's proxy.
            yield from self._models_routes.along(below_key)
        for protocol in self._protocols:
            yield from protocol.routes
        yield self._own_route

    async def _openapi(self, caller: Caller, request: Request) -> Response:
        """Describe these routes."""
        routes = [each for each in self._routes() if each.is_seen_with(caller.rights)]
        return web.json_response(routing.openapi(routes))
