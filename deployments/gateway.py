"""The ingress: one address that routes to every model by name."""

import gc
from urllib.parse import parse_qs

from ..handlers import Request, RequestError
from ..handlers.errors import Unavailable
from . import logs, routing, transform, web
from .access import ApiKey
from .fleet import Fleet
from .management import Management
from .reply import refusal
from .routing import Route
from .runtime_api import TARGET_MODEL, RuntimeApi, as_aws_error

_INVOKED = {
    200: "The model's answer",
    400: "The request is malformed",
    404: "No such model",
    413: "The body is over max_body_mb",
    500: "The model failed",
    502: "The model's process ended",
    503: "The model is loading, failed to load, or has a full queue",
    504: "No answer within timeout_s",
}


class Ingress:
    async def __init__(self, allow_sources: list[str]) -> None:  # pyright: ignore[reportGeneralTypeIssues]
        logs.start("ingress")
        logs.warn_if_slow_path()
        # As Ray's own proxy does: at the default, each burst's objects are scanned many times.
        gc.set_threshold(10_000)
        self._key = ApiKey()
        self._fleet = Fleet()
        self._catalog = self._fleet.catalog
        target = {TARGET_MODEL: "header"}
        self._routes = [
            Route("POST", "/models/{name}/invoke", self._invoke, _INVOKED, open_ended=True),
            Route(
                "POST",
                "/invocations",
                self._invocations,
                _INVOKED,
                target | {"model_name": "query"},
            ),
            *RuntimeApi(self._fleet).routes,
            *Management(self._fleet, allow_sources).routes,
            Route("GET", "/ping", self._ping, {200: "A model can serve", 503: "None can"}),
            Route("GET", "/execution-parameters", self._parameters, {200: "The settings"}, target),
            Route("GET", "/openapi.json", self._openapi, {200: "This description"}),
        ]
        await self._catalog.fresh()

    async def __call__(self, incoming: web.Incoming) -> web.Outgoing:
        request = web.read_head(incoming)
        from_boto3 = request.path.startswith("/endpoints/")
        try:
            if request.path != "/ping":
                self._key.check(request)
            answer = await routing.dispatch(self._routes, incoming, request)
        except RequestError as error:
            response = refusal(error, request.id)
            answer = web.Answer(as_aws_error(response) if from_boto3 else response)
        return web.outgoing(answer, request.id)

    async def _invoke(
        self, incoming: web.Incoming, request: Request, name: str, rest: str
    ) -> web.Answer:
        """Call a model."""
        request.path = rest
        return await self._fleet.invoke(await self._catalog.named(name), incoming, request)

    async def _invocations(self, incoming: web.Incoming, request: Request) -> web.Answer:
        """Call the only model, or the one that the Target-Model header names."""
        request.path = ""
        return await self._fleet.invoke(
            await self._catalog.targeted(_target(request)), incoming, request
        )

    async def _ping(self, incoming: web.Incoming, request: Request) -> web.Answer:
        """Tell whether any model can serve."""
        if any(state.status in ("ready", "idle") for state in self._catalog.models.values()):
            return web.json_answer({"status": "Healthy"})
        self._catalog.hurry()
        raise Unavailable("No model can serve yet. GET /models shows the state of each.")

    async def _parameters(self, incoming: web.Incoming, request: Request) -> web.Answer:
        """Give the settings for SageMaker's batch transform."""
        state = await self._catalog.targeted(_target(request))
        (description,) = await self._fleet.describe([state], live=False)
        return transform.parameters(description, len(state.replicas), state.card.max_body_mb)

    async def _openapi(self, incoming: web.Incoming, request: Request) -> web.Answer:
        """Describe these routes."""
        return web.json_answer(routing.openapi(self._routes))


def _target(request: Request) -> str | None:
    return (
        request.headers.get(TARGET_MODEL.lower())
        or parse_qs(request.query).get("model_name", [None])[0]
    )
