"""The routes that OpenAI's clients call. The body's `model` says where each goes."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from ...configs import Address
from ...handlers import Request, RequestError, Response
from ...handlers.codecs import media
from ...handlers.errors import BadRequest, ModelNotFound
from ...handlers.interface import OPENAI_PATHS
from ..requests.streams import StreamBroken, read_whole
from . import json_bodies, web
from .caller import Caller
from .models import Dispatcher, Models, Router
from .routing import INVOKE_STATUSES, Protocol, Route
from .visible import VisibleModels

_MAX_ERROR_MB, _LONGEST_NAME = 1, 400


class OpenAiApi(Protocol):
    def __init__(self, router: Router, models: Models) -> None:
        self._router, self._models = router, models
        self.routes = [
            Route("GET", "/v1/models", self._list, {200: "The models and endpoints"}),
            # A name on the Hub has a slash, which arrives decoded even if it was sent as %2F. The
            # parameter is not called `name`, since `Route` would check that against the key's
            # names.
            *(
                Route(
                    "GET",
                    f"/v1/models/{name}",
                    self._describe,
                    {200: "The model", 404: "No such model"},
                )
                for name in ("{model}", "{owner}/{model}")
            ),
            *(
                Route("POST", path, self._invoke, INVOKE_STATUSES, right="invoke")
                for path in OPENAI_PATHS
            ),
        ]

    def formats_errors(self, path: str) -> bool:
        return path.startswith("/v1/") and not path.endswith((":predict", ":explain"))

    def error_response(self, error: RequestError, request_id: str) -> Response:
        response = web.error_response(error, request_id)
        response.body = _error(error, f"{error.message} (request {request_id})")
        return response

    async def _list(self, caller: Caller, request: Request) -> Response:
        """List the names that `model` may have, for OpenAI's clients."""
        names = sorted({*await self._models.fresh(), *self._router.endpoints})
        data = [_model(name) for name in names if caller.rights.covers(name)]
        return web.json_response({"object": "list", "data": data})

    async def _describe(self, caller: Caller, request: Request, *parts: str) -> Response:
        """Describe a model, for OpenAI's clients."""
        await self._models.fresh()
        await self._resolve(caller, name := "/".join(parts), self._router.dispatcher)
        return web.json_response(_model(name))

    async def _invoke(self, caller: Caller, request: Request) -> Response:
        """Call the model that the body names, as OpenAI's clients do."""
        dispatcher = self._router.dispatcher
        if not self._models.states:
            await self._models.fresh()
        await caller.pending.read_body(dispatcher.max_body_mb(), caller.timeout_s)
        if not (name := await json_bodies.find_model(request.body, request.content_type)):
            raise BadRequest(
                'The body must be a JSON object with a "model". GET /v1/models lists them.'
            )
        caller.pending.called = name[:_LONGEST_NAME]
        response = await dispatcher.invoke(
            await self._resolve(caller, name, dispatcher), caller.pending
        )
        if response.status >= 400:
            return _as_openai_error(await read_whole(response, _MAX_ERROR_MB))
        is_events = media.essence(response.content_type) == "text/event-stream"
        if is_events and isinstance(response.chunks, AsyncIterator):
            response.chunks = _with_error_event(response.chunks)
        return response

    async def _resolve(self, caller: Caller, name: str, dispatcher: Dispatcher) -> str:
        if name in dispatcher.endpoints and caller.rights.covers(name):
            return name
        models = VisibleModels(self._models, caller.rights)
        # Clients often know a model by its name on the Hub.
        sources = {key: Address(each.info.source) for key, each in models.states.items()}
        hosts = [key for key, each in sources.items() if each.is_hub and each.repository == name]
        try:
            return hosts[0] if len(hosts) == 1 else (await models.named(name)).name
        except ModelNotFound:
            if name not in self._router.endpoints:  # `named` has refreshed the routing table.
                raise
            return name


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "rehost"}


def _error(error: RequestError, message: str) -> bytes:
    codes = {401: "invalid_api_key"} | (
        {404: "model_not_found"} if isinstance(error, ModelNotFound) else {}
    )
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    found = {"message": message, "type": kind, "param": None, "code": codes.get(error.status)}
    return json.dumps({"error": found}).encode()


def _as_openai_error(response: Response) -> Response:
    """Gives a model's error OpenAI's format, unless it has that format already."""
    message = response.body[:2000].decode(errors="replace")
    with suppress(ValueError, AttributeError, RecursionError):
        # A larger error is cut short, fails to parse, and is passed on as text.
        given = json.loads(response.body[: json_bodies.SMALL])
        if isinstance(given.get("error"), dict):
            return response
        message = str(given.get("message") or given.get("error") or message)
    response.body = _error(RequestError("", response.status), message)
    response.content_type = media.JSON
    return response


async def _with_error_event(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Ends a broken stream with an error event. Without one, clients take it as complete."""
    try:
        async for chunk in chunks:
            yield chunk
    except StreamBroken as broken:
        yield b"\n\ndata: " + _error(RequestError(""), str(broken)) + b"\n\n"
