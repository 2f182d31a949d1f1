"""SageMaker's multi-model container API: list, describe, load and unload."""

import asyncio
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

from ray import serve

from ..configs import ModelArgs
from ..handlers import Request, RequestError, secrets
from ..handlers.codecs import text
from ..handlers.errors import BadRequest, Conflict, Forbidden, ModelNotFound, TimedOut, reason
from . import ray_private, states, web
from .access import allowed_source
from .fleet import Fleet
from .routing import Route

_PAGE = 100
_AT_ONCE = 64
_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


class Management:
    def __init__(self, fleet: Fleet, allow_sources: Sequence[str]) -> None:
        self._fleet, self._catalog, self._allowed = fleet, fleet.catalog, allow_sources
        self._loading: dict[str, asyncio.Future[None]] = {}
        # Not the loop's own few threads, which the catalog needs.
        self._threads = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="management")
        refused = {403: "The source is not under allow_sources"}
        paging = {"limit": "query", "next_page_token": "query"}
        loaded = {
            200: "Loaded",
            404: "No such source",
            409: "The name is taken",
            500: "Loading failed",
        }
        self.routes = [
            Route("GET", "/models", self._list, {200: "A page of models"}, paging),
            Route(
                "GET", "/models/{name}", self._describe, {200: "The model", 404: "No such model"}
            ),
            Route("POST", "/models", self._load, loaded | refused | {507: "Out of memory"}),
            Route(
                "DELETE",
                "/models/{name}",
                self._unload,
                {200: "Unloaded", 404: "No such model"} | refused,
            ),
        ]

    async def _list(self, incoming: web.Incoming, request: Request) -> web.Answer:
        """List the models, by name."""
        query = dict(parse_qsl(request.query))
        start, limit = (
            _count(query, "next_page_token", 0),
            min(_count(query, "limit", 0) or _PAGE, _PAGE),
        )
        models = list((await self._catalog.fresh()).values())
        page = await self._fleet.describe(
            models[start : start + limit], live=query.get("live") == "true"
        )
        more = {"nextPageToken": str(start + limit)} if start + limit < len(models) else {}
        return web.json_answer({**more, "models": page})

    async def _describe(self, incoming: web.Incoming, request: Request, name: str) -> web.Answer:
        """Describe a model."""
        await self._catalog.fresh()
        (description,) = await self._fleet.describe([await self._catalog.named(name)], live=True)
        return web.json_answer(description)

    async def _load(self, incoming: web.Incoming, request: Request) -> web.Answer:
        """Load the model at `url` under `model_name`, given as JSON or in the query."""
        self._require_enabled()
        body = await web.read_body(incoming, 1)
        given = text.read_json(body) if body else {}
        fields = dict(parse_qsl(request.query)) | (given if isinstance(given, dict) else {})
        name, url = fields.get("model_name"), fields.get("url")
        if not (isinstance(url, str) and isinstance(name, str) and _NAME.fullmatch(name)):
            raise BadRequest(
                'Send {"model_name": ..., "url": ...}. A name has up to 128 letters, digits, '
                "dots, dashes and underscores."
            )
        source = await asyncio.to_thread(allowed_source, url, self._allowed)
        if name in self._loading:
            raise Conflict(f"The model {name!r} is already being loaded.")
        # It finishes, or cleans up, even if the caller leaves.
        work = self._loading[name] = asyncio.wrap_future(
            self._threads.submit(_deploy, name, source)
        )
        work.add_done_callback(lambda _: self._loading.pop(name))
        if not (await asyncio.wait([work], timeout=ModelArgs(source=source).load_timeout_s))[0]:
            raise TimedOut(
                f"The model is still not loaded. GET /models/{name} says what it waits for."
            )
        work.result()
        await self._catalog.fresh(0)
        return web.json_answer({"status": "Workers scaled"})

    async def _unload(self, incoming: web.Incoming, request: Request, name: str) -> web.Answer:
        """Unload a model, once its requests in flight are answered."""
        self._require_enabled()
        state = await self._catalog.named(name)
        await asyncio.to_thread(allowed_source, state.card.source, self._allowed)
        await asyncio.wrap_future(self._threads.submit(ray_private.delete, [name]))
        await self._catalog.fresh(0)
        return web.json_answer({"status": f'Model "{name}" unregistered'})

    def _require_enabled(self) -> None:
        if not self._allowed:
            raise Forbidden(
                "Loading a model runs its code, so loading and unloading are off. List the "
                "permitted source prefixes in the ingress's args as allow_sources."
            )


def _deploy(name: str, source: str) -> None:
    from .builders import planned_model

    if name in serve.status().applications:
        raise Conflict(f"The name {name!r} is taken. Unload that model first, or choose another.")
    try:
        application = planned_model({"source": source})
    except Exception as error:
        missing = "does not exist" in str(error) and not os.path.exists(source)
        raise (ModelNotFound if missing else RequestError)(secrets.hidden(reason(error))) from None
    try:
        serve.run(application, name=name, route_prefix=None)
    except Exception as error:
        state = states.read().get(name)
        cause = (state and state.error) or states.reason(str(error))
        ray_private.delete([name])
        raise RequestError(cause, 507 if "MemoryError" in cause else 500) from None


def _count(query: dict[str, str], name: str, default: int) -> int:
    value = query.get(name, str(default))
    if not (value.isascii() and value.isdigit() and len(value) < 10):
        raise BadRequest(f"{name} must be a whole number.")
    return int(value)
