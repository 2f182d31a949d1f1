"""TorchServe's inference API, including its KServe routes.

Its other KServe route, /v2/models/NAME/infer, is in the module `open_inference`.
"""

from functools import partial

from ....handlers import Request, Response
from ....handlers.errors import BadRequest
from ..caller import Caller
from ..models import Models, Router
from ..routing import INVOKE_STATUSES, Protocol, Route
from ..visible import VisibleModels
from . import versions


class TorchServeApi(Protocol):
    def __init__(self, router: Router, models: Models) -> None:
        self._router, self._models = router, models
        route = partial(Route, right="invoke")
        self.routes = [
            route("POST", "/predictions/{name}", self.predict, INVOKE_STATUSES, open_ended=True),
            route("POST", "/explanations/{name}", self._explain, INVOKE_STATUSES, open_ended=True),
            *(
                route("POST", template, serve, INVOKE_STATUSES, any_method=True)
                for template, serve in [
                    ("/v1/models/{name}:predict", self.predict),
                    ("/v1/models/{name}:explain", self._explain),
                    ("/v2/models/{name}/explain", self._explain),
                ]
            ),
        ]

    async def predict(
        self, caller: Caller, request: Request, name: str, rest: str | None = None
    ) -> Response:
        """Call a model, with any method, as TorchServe's callers do."""
        request.headers["explain"] = "False"
        return await self._invoke(caller, request, name, rest)

    async def _explain(
        self, caller: Caller, request: Request, name: str, rest: str | None = None
    ) -> Response:
        """Ask a TorchServe handler for an explanation."""
        request.headers["explain"] = "True"
        return await self._invoke(caller, request, name, rest)

    async def _invoke(
        self, caller: Caller, request: Request, name: str, rest: str | None
    ) -> Response:
        version = None
        if rest is not None:  # KServe's addresses have nothing after the name.
            version, _, request.headers["url_path"] = rest[1:].partition("/")
        if version or name not in self._router.endpoints:
            models = VisibleModels(self._models, caller.rights)
            name = (await versions.find(models, name, version or None)).name
        # Any other contract would ignore the header, and answer with a prediction.
        if request.headers["explain"] == "True" and not self._explains(name):
            raise BadRequest(f"{name} is not a TorchServe handler, and gives no explanations.")
        request.method, request.path = "POST", ""
        return await self._router.invoke(name, caller.pending)

    def _explains(self, name: str) -> bool:
        names, states = self._router.dispatcher.models_of(name), self._models.states
        return all(states[each].info.contract in ("mms", None) for each in names if each in states)
