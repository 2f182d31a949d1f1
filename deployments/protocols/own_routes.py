"""Models' own routes below /key/KEY, where Serve's proxy sends them to the ingress."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from ...handlers import Request, Response
from ...handlers.errors import Unavailable
from ..cluster.state import State
from . import container
from .caller import Caller
from .models import Models
from .routing import INVOKE_STATUSES, Route, bind


class OwnRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._states: Mapping[str, State] | None = None
        self._names: dict[str, str] = {}  # model names by route prefix
        self._routes = lru_cache(1024)(self._routes_of)  # A route is slow to compile.

    def along(self, path: str) -> Iterator[Route]:
        """Yield the routes that may match `path`, longest prefix first as in the proxy.

        The prefix "/" is skipped, since only the ingress can have it.
        """
        if self._states is not self._models.states:
            self._states = self._models.states
            self._names = {each.route_prefix or "/": name for name, each in self._states.items()}
        while len(path) > 1:
            if name := self._names.get(path):
                yield from self._routes(name, path)
            path = path.rpartition("/")[0]

    def _routes_of(self, name: str, prefix: str) -> list[Route]:
        ping, parameters, invoke = (
            bind(name, serve) for serve in (self._ping, self._parameters, self._invoke)
        )
        return [
            Route("GET", f"{prefix}/ping", ping, {200: "It can serve"}, right=None, owner=name),
            Route(
                "GET",
                f"{prefix}/execution-parameters",
                parameters,
                {200: "The parameters"},
                owner=name,
            ),
            Route(
                "POST", prefix, invoke, INVOKE_STATUSES, open_ended=True, right="invoke", owner=name
            ),
        ]

    async def _ping(self, name: str, caller: Caller, request: Request) -> Response:
        """Tell whether this model can serve."""
        if (await self._models.named(name)).status not in ("ready", "idle"):
            raise Unavailable("The model cannot serve yet. GET /models/NAME says why.")
        return container.healthy()

    async def _parameters(self, name: str, caller: Caller, request: Request) -> Response:
        """Give this model's settings for SageMaker's batch transform."""
        return await container.parameters_of(self._models, await self._models.named(name))

    async def _invoke(self, name: str, caller: Caller, request: Request, rest: str) -> Response:
        """Call this model."""
        request.path = "" if rest == "/invocations" else rest
        return await self._models.invoke(await self._models.named(name), caller.pending)
