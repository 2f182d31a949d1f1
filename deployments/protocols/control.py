"""The routes of `rehost deploy`, `promote`, `rollback`, `reload`, `history` and `remove`.

A change is answered as soon as it is stored. The caller follows it in the name's history.
"""

import typing
from typing import Any
from urllib.parse import parse_qsl

from pydantic import Field, PositiveInt

from ...configs import ConfigError
from ...configs.settings import Settings
from ...handlers import Request, Response
from ...handlers.codecs import text
from ...handlers.errors import BadRequest, UnsupportedContentType
from ..requests.author import Author
from . import web
from .caller import Caller
from .routing import Protocol, Route

_MAX_BODY_MB = 2


class Control(typing.Protocol):
    async def call(self, operation: str, **arguments: Any) -> Any: ...


class _Promotion(Settings):
    percent: float | None = Field(default=None, ge=0, le=100)


class _Rollback(Settings):
    to: PositiveInt | None = None


class ControlApi(Protocol):
    def __init__(self, control: Control) -> None:
        self._control = control
        name, kind = "/control/names/{name}", {"kind": "query"}
        changed = {
            200: "The change is stored, and under way",
            400: "The request is malformed",
            403: "It is not under allow_sources, or the key does not allow it",
            404: "No such name",
            409: "Another change is in the way",
            503: "The store or the reconciler is out of reach",
        }
        self.routes = [
            Route("POST", "/control/deploy", self._deploy, changed),
            Route("GET", "/control/names", self._list, {200: "Each name's history"}),
            Route("GET", name, self._history, {200: "Its history", 404: "No such name"}, kind),
            Route("DELETE", name, self._remove, changed, kind),
            Route("POST", name + "/promote", self._promote, changed, kind),
            Route("POST", name + "/rollback", self._rollback, changed, kind),
            Route("POST", name + "/reload", self._reload, changed, kind),
        ]

    async def _deploy(self, caller: Caller, request: Request) -> Response:
        """Deploy models and endpoints."""
        given = await _body(caller, request)
        return await self._answer("deploy", author=Author("deploy", caller.rights), given=given)

    async def _list(self, caller: Caller, request: Request) -> Response:
        """List the names with their revisions."""
        return await self._answer("names", rights=caller.rights)

    async def _history(self, caller: Caller, request: Request, name: str) -> Response:
        """Give a name's revisions."""
        return await self._answer("history", name=name, kind=kind_of(request), rights=caller.rights)

    async def _remove(self, caller: Caller, request: Request, name: str) -> Response:
        """Take a name away."""
        return await self._change("remove", caller, request, name, Settings())

    async def _promote(self, caller: Caller, request: Request, name: str) -> Response:
        """Release the canary, or with `percent` change its share."""
        given = _parsed(_Promotion, await _body(caller, request))
        return await self._change("promote", caller, request, name, given)

    async def _rollback(self, caller: Caller, request: Request, name: str) -> Response:
        """End a canary or a release, or return to the previous revision or to revision `to`."""
        given = _parsed(_Rollback, await _body(caller, request))
        return await self._change("rollback", caller, request, name, given)

    async def _reload(self, caller: Caller, request: Request, name: str) -> Response:
        """Release the same settings with the source's latest content."""
        given = _parsed(Settings, await _body(caller, request))
        return await self._change("reload", caller, request, name, given)

    async def _change(
        self, operation: str, caller: Caller, request: Request, name: str, given: Settings
    ) -> Response:
        return await self._answer(
            operation,
            author=Author(operation, caller.rights),
            name=name,
            kind=kind_of(request),
            **dict(given),
        )

    async def _answer(self, operation: str, **arguments: Any) -> Response:
        return web.json_response(await self._control.call(operation, **arguments))


async def _body(caller: Caller, request: Request) -> dict[str, Any]:
    # A page on another site can make a browser send a form, but not JSON.
    if (request.content_type or "").partition(";")[0].strip().lower() != "application/json":
        raise UnsupportedContentType("Send a JSON object, with `Content-Type: application/json`.")
    body = await caller.read_body(_MAX_BODY_MB)
    if not isinstance(given := text.read_json(body) if body else {}, dict):
        raise BadRequest("Send a JSON object.")
    return given


def _parsed(settings: type[Settings], given: dict[str, Any]) -> Settings:
    try:
        return settings.parse(given)
    except ConfigError as error:
        raise BadRequest(str(error).removeprefix("args.")) from None


def kind_of(request: Request) -> str | None:
    if (kind := dict(parse_qsl(request.query)).get("kind")) not in (None, "model", "endpoint"):
        raise BadRequest("kind must be model or endpoint.")
    return kind
