"""The ingress's keys and protocols on loopback, in front of models in this process, without Ray."""

import socket
import threading
from contextlib import contextmanager
from functools import cache

import uvicorn
from rehost.configs import IngressArgs, ModelArgs
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.cluster.state import State
from rehost.deployments.cluster.stopping import Gate
from rehost.deployments.ingress.app import Ingress
from rehost.deployments.protocols.access import Access, Network
from rehost.deployments.protocols.console import ConsoleApi
from rehost.deployments.protocols.container import ContainerApi
from rehost.deployments.protocols.native import NativeApi
from rehost.deployments.protocols.open_inference import OpenInferenceApi
from rehost.deployments.protocols.openai import OpenAiApi
from rehost.deployments.protocols.own_routes import OwnRoutes
from rehost.deployments.protocols.sagemaker_runtime import RuntimeApi
from rehost.deployments.protocols.torchserve.inference import TorchServeApi
from rehost.deployments.requests.budget import Budget
from rehost.handlers import Response
from rehost.handlers.errors import ModelNotFound
from starlette.requests import Request


class _Models:
    """In the place of the router, its dispatcher and the registry."""

    def __init__(self, models):
        self.dispatcher, self.endpoints, self._models, self.states = self, {}, models, {}
        for name, model in models.items():
            info = ModelInfo.of(ModelArgs(source=name), model._launch.plan)
            self.states[name] = State(name, "ready", info, route_prefix=f"/{name}")

    def max_body_mb(self, name=None):
        return 10

    def models_of(self, name):
        return [name]

    async def fresh(self, max_age_s=1):
        return self.states

    async def named(self, name):
        if name not in self.states:
            raise ModelNotFound(name)
        return self.states[name]

    async def invoke(self, target, pending):
        """The router is given a name, and the registry a state."""
        state = target if isinstance(target, State) else await self.named(target)
        await pending.read_body(10, 60)
        (answer,) = self._models[state.name].together([pending.request])

        async def chunks():
            for chunk in answer.chunks:
                yield chunk

        body, rest = (b"", chunks()) if answer.chunks else (answer.body, None)
        return Response(body, answer.content_type, answer.status, [*answer.headers.items()], rest)


class _Ingress(Ingress):
    def __init__(self, models, keys):
        self._access = Access(Network(lambda: ()), IngressArgs.parse({"keys": keys}).keys)
        self._budget, self._gate, self._models_routes = Budget(100), Gate(), OwnRoutes(models)
        self._console = ConsoleApi(models)
        self._protocols = [
            NativeApi(models, models),
            RuntimeApi(models, models),
            ContainerApi(models, models, loader=None),
            OpenInferenceApi(models, models, TorchServeApi(models, models)),
            OpenAiApi(models, models),
        ]

    def __del__(self):
        """Only Serve can await the ingress's own."""

    def _record(self, *_):
        """There is no history here."""

    def _routes(self, below_key=""):
        """There is no proxy here, so the ingress always has the models' own routes."""
        for name in self._models_routes._models.states:
            yield from self._models_routes.along(f"/{name}")
        for protocol in self._protocols:
            yield from protocol.routes


def over_http(model, keys=None, **others):
    """As `serving`. The first model is called `m`, and its own route is /m."""
    ingress = _Ingress(_Models({"m": model, **others}), keys or {})
    return serving(lambda: ingress)


@contextmanager
def serving(make):
    """Yields the address of an ingress, which is made within the server's event loop."""
    made = cache(make)

    async def app(scope, receive, send):
        await (await made()(Request(scope, receive)))(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
