"""rehost's own routes: a model or endpoint called by its name, and the endpoints."""

from ...configs.errors import suggest
from ...handlers import Request, Response
from ...handlers.errors import ModelNotFound, NotFound
from . import descriptions, web
from .caller import Caller
from .models import Models, Router
from .routing import INVOKE_STATUSES, Protocol, Route
from .visible import VisibleModels


class NativeApi(Protocol):
    def __init__(self, router: Router, models: Models) -> None:
        self._router, self._models = router, models
        self.routes = [
            Route(
                "POST",
                "/models/{name}/invoke",
                self._invoke,
                INVOKE_STATUSES,
                open_ended=True,
                right="invoke",
            ),
            Route("GET", "/endpoints", self._list, {200: "The endpoints"}),
            Route(
                "GET",
                "/endpoints/{name}",
                self._describe,
                {200: "The endpoint", 404: "No such endpoint"},
            ),
        ]

    async def _invoke(self, caller: Caller, request: Request, name: str, rest: str) -> Response:
        """Call a model or an endpoint."""
        request.path = rest
        try:
            return await self._router.invoke(name, caller.pending)
        except ModelNotFound:
            # Raise an error that suggests a name the key may see.
            if name not in self._router.endpoints:
                await VisibleModels(self._models, caller.rights).named(name)
            raise

    async def _list(self, caller: Caller, request: Request) -> Response:
        """List the endpoints."""
        if self._router.endpoints:
            await self._models.fresh()
        names = filter(caller.rights.covers, self._router.endpoints)
        found = [descriptions.of_endpoint(self._router, name, caller.rights) for name in names]
        return web.json_response({"endpoints": found})

    async def _describe(self, caller: Caller, request: Request, name: str) -> Response:
        """Describe an endpoint."""
        if name in self._router.endpoints:
            await self._models.fresh()
        if name not in self._router.endpoints:
            known = filter(caller.rights.covers, self._router.endpoints)
            raise NotFound(
                f"There is no endpoint named {name[:200]!r}. {suggest(name[:200], known)}"
            )
        return web.json_response(descriptions.of_endpoint(self._router, name, caller.rights))
