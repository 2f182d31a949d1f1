"""The routes for the figures' history, failed and slow requests, and Prometheus's metrics."""

import asyncio
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

from ...configs.keys import API_KEY_VARIABLE
from ...handlers import Request, Response
from ...handlers.errors import BadRequest, Forbidden, ModelNotFound
from ..cluster.state import canary_of
from ..requests.rights import Rights
from ..telemetry.history import DAY_S, Key
from . import descriptions, web
from .caller import Caller
from .control import kind_of
from .models import History, Models, Router
from .names import Names
from .routing import Protocol, Route

_DEFAULT_WINDOW_S, _SHORTEST_WINDOW_S = 3600, 60


class FiguresApi(Protocol):
    def __init__(self, router: Router, models: Models, history: History) -> None:
        self._router, self._models, self._history = router, models, history
        self._names = Names(router, models)
        name, kind, window = "/control/names/{name}", {"kind": "query"}, {"window": "query"}
        only = {"name": "query"}
        away, unknown = {503: "The reconciler is out of reach"}, {404: "No such name"}
        self.routes = [
            Route("GET", "/metrics", self._metrics, {200: "Prometheus's text format"}),
            Route(
                "GET",
                "/control/figures",
                self._overview,
                {200: "The overview"} | away,
                window | only,
            ),
            Route(
                "GET",
                f"{name}/figures",
                self._graphs,
                {200: "The figures"} | unknown | away,
                kind | window,
            ),
            Route(
                "GET",
                f"{name}/requests",
                self._requests,
                {200: "The requests"} | unknown | away,
                kind,
            ),
        ]

    async def _metrics(self, caller: Caller, request: Request) -> Response:
        """Give the metrics of the models and endpoints."""
        rights = caller.rights
        text = await self._history.metrics(None if rights.has_all_names else rights.covers)
        return Response(text, "text/plain; version=0.0.4; charset=utf-8")

    async def _overview(self, caller: Caller, request: Request) -> Response:
        """Give each name's state and counts, and the unknown names that callers asked for."""
        rights, window_s = caller.rights, _window_s(request)
        only = dict(parse_qsl(request.query)).get("name")

        def shown(names: Iterable[str]) -> list[str]:
            return [each for each in names if only in (None, each) and rights.covers(each)]

        states = {
            ("endpoint", e): self._of_endpoint(e, rights) for e in shown(self._router.endpoints)
        }
        states |= {("model", each): self._of_model(each) for each in shown(self._models.states)}
        found = await self._history.ask("overview", list(states), window_s)
        found["names"] = [
            {"kind": key[0], "name": key[1], **states[key], **counts}
            for key, counts in found["names"].items()
        ]
        unknown = [] if rights.is_anonymous else await self._history.ask("unknown_names")
        found["unknownNames"] = [
            each
            for each in unknown
            if shown([each["name"]]) and not self._names.exact(each["name"])
        ]
        found["caller"] = {
            "key": rights.key,
            "may": [right for right in ("invoke", "read", "deploy") if rights.may(right)],
            "anonymous": rights.is_anonymous,
        }
        return await asyncio.to_thread(web.compact_json_response, found)

    async def _graphs(self, caller: Caller, request: Request, name: str) -> Response:
        """Give a name's figures over the last `window` seconds, in all and for each revision."""
        window_s, key = _window_s(request), await self._key(name, request)
        found = await self._history.ask("graphs", key, window_s, about=[name])
        return await asyncio.to_thread(web.compact_json_response, found)

    async def _requests(self, caller: Caller, request: Request, name: str) -> Response:
        """Give a name's latest failed and slow requests, the newest first."""
        require_known(caller.rights)
        events = await self._history.ask("events", await self._key(name, request), about=[name])
        return web.json_response({"requests": events[::-1]})

    def _of_model(self, name: str) -> dict[str, Any]:
        state = self._models.states[name]
        canary = self._models.state_of(canary_of(name))
        return {
            "status": self._history.status_of(state),
            "contract": state.info.contract,
            "revision": state.revision,
            "canary": canary and canary.revision,
            "update": state.update,
            "replicas": len(state.replicas),
            "wantedReplicas": state.wanted_replicas,
            "error": state.error,
            "waitingFor": state.waiting_for,
        }

    def _of_endpoint(self, name: str, rights: Rights) -> dict[str, Any]:
        found = descriptions.of_endpoint(self._router, name, rights)
        return {
            "status": found["status"],
            "models": list(found["models"]),
            "error": found["lastError"],
        }

    async def _key(self, name: str, request: Request) -> Key:
        """Find a name's key in the history. Without `kind`, a model wins over an endpoint."""
        kind = kind_of(request)
        if not self._names.exact(name):
            await self._models.fresh()
        for key in reversed(self._names.exact(name)):
            if kind in (None, key[0]):
                return key
        raise ModelNotFound(f"There is no {kind or 'model or endpoint'} named {name[:200]!r}.")


def require_known(rights: Rights) -> None:
    """Refuse anonymous callers, since logs mention other callers and may hold their data."""
    if rights.is_anonymous:
        raise Forbidden(
            "With no key, logs are shown only to a caller who is known to be on the server's "
            f"own machine. Set {API_KEY_VARIABLE} before Ray starts."
        )


def _window_s(request: Request) -> int:
    query = dict(parse_qsl(request.query))
    window_s = web.count(query, "window") if "window" in query else _DEFAULT_WINDOW_S
    if not _SHORTEST_WINDOW_S <= window_s <= DAY_S:
        raise BadRequest(f"window must be from {_SHORTEST_WINDOW_S} to {DAY_S} seconds.")
    return window_s
