"""rehost's own routes: a model or endpoint called by its name, the endpoints, and the metrics."""

from ...configs.errors import suggest
from ...handlers import Request, Response
from ...handlers.errors import NotFound
from . import web
from .caller import Caller
from .models import Models, Router
from .routing import INVOKE_STATUSES, Protocol, Route


class NativeApi(Protocol):
    def __init__(self, router: Router, models: Models) -> None:
        self._router, self._models = router, models
        self.routes = [
            Route("POST", "/models/{name}/invoke", self._invoke, INVOKE_STATUSES, open_ended=True),
            Route("GET", "/endpoints", self._list, {200: "The endpoints"}),
            Route("GET", "/endpoints/{name}", self._describe, {200: "The endpoint", 404: "None"}),
            Route("GET", "/metrics", self._metrics, {200: "Prometheus's text format"}),
        ]

    async def _invoke(self, caller: Caller, request: Request, name: str, rest: str) -> Response:
        """Call a model or an endpoint."""
        request.path = rest
        return await self._router.invoke(name, caller.pending)

    async def _list(self, caller: Caller, request: Request) -> Response:
        """List the endpoints."""
        if self._router.endpoints:
            await self._models.fresh()
        return web.json_response(
            {"endpoints": list(map(self._router.describe, self._router.endpoints))}
        )

    async def _describe(self, caller: Caller, request: Request, name: str) -> Response:
        """Describe an endpoint."""
        if name in self._router.endpoints:
            await self._models.fresh()
        if name not in (known := self._router.endpoints):
            raise NotFound(
                f"There is no endpoint named {name[:200]!r}. {suggest(name[:200], known)}"
            )
        return web.json_response(self._router.describe(name))

    async def _metrics(self, caller: Caller, request: Request) -> Response:
        """Give the metrics of all models."""
        return Response(await self._models.metrics(), "text/plain; version=0.0.4; charset=utf-8")
