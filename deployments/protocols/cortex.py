"""Serves endpoints at their own routes, like Cortex's TrafficSplitter and AsyncAPI."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from ...handlers import Request, Response
from ...handlers.codecs import media
from ...handlers.errors import BadRequest, NotFound
from ..requests.asynchronous import AsyncRequest
from . import json_bodies, web
from .caller import Caller
from .models import Dispatcher, Router
from .routing import INVOKE_STATUSES, Protocol, Route, bind

_STATUSES = {
    "waiting": "in_queue",
    "running": "in_progress",
    "answered": "completed",
    "failed": "failed",
}


class CortexApi(Protocol):
    def __init__(self, router: Router) -> None:
        self._router = router
        self._dispatcher: Dispatcher | None = None
        self._routes: list[Route] = []

    @property
    def routes(self) -> list[Route]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The routes of the current routing table."""
        if self._dispatcher is not self._router.dispatcher:
            self._dispatcher = self._router.dispatcher
            self._routes = list(self._routes_of(self._dispatcher))
        return self._routes

    def _routes_of(self, dispatcher: Dispatcher) -> Iterator[Route]:
        # The longest prefix comes first, since one may lie below another.
        named = sorted(
            dispatcher.endpoints.items(), key=lambda pair: -len(pair[1].route_prefix or "")
        )
        for name, endpoint in named:
            if not (prefix := endpoint.route_prefix):
                continue
            invoke, accept, status = (
                bind(name, f) for f in (self._invoke, self._accept, self._status)
            )
            route = partial(Route, right="invoke", owner=name)
            if endpoint.asynchronous:
                yield route("POST", prefix, accept, {200: "Its id", 503: "Full"})
                yield route("GET", prefix + "/{id}", status, {200: "Its status"})
            else:
                yield route("POST", prefix, invoke, INVOKE_STATUSES, open_ended=True)

    async def _invoke(self, name: str, caller: Caller, request: Request, rest: str) -> Response:
        """Call this endpoint."""
        request.path = rest
        return await self._router.invoke(name, caller.pending)

    async def _accept(self, name: str, caller: Caller, request: Request) -> Response:
        """Hand in a request, to be answered later."""
        headers = {k: v for k, v in request.headers.items() if k in ("content-type", "accept")}
        dispatcher = self._router.dispatcher
        queued = AsyncRequest(headers, await caller.read_body(dispatcher.max_body_mb(name)))
        await self._router.accept(name, queued, dispatcher.endpoints)
        return web.json_response({"id": queued.id})

    async def _status(
        self, name: str, caller: Caller, request: Request, request_id: str
    ) -> Response:
        """Give a request's status, and its result once there is one."""
        progress = await self._router.progress(name, request_id)
        if progress.state == "unknown":
            raise NotFound(f"{name} has no request {request_id[:200]!r}.")
        found = {"id": request_id, "status": _STATUSES[progress.state]}
        if progress.state != "answered":
            return web.json_response(found)
        if not await json_bodies.is_json(progress.result):
            raise BadRequest("The result is not JSON. Read it from the output path.")
        found["timestamp"] = f"{datetime.fromtimestamp(progress.ended_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
        return Response(json_bodies.with_member(found, "result", progress.result), media.JSON)
