"""The ingress's real protocols on loopback, in front of one model in this process, without Ray."""

import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn
from rehost.deployments.protocols import web
from rehost.deployments.protocols.caller import Caller
from rehost.deployments.protocols.openai import OpenAiApi
from rehost.deployments.protocols.own_routes import OwnRoutes
from rehost.deployments.protocols.routing import dispatch
from rehost.deployments.protocols.sagemaker_runtime import RuntimeApi
from rehost.deployments.requests.budget import Budget
from rehost.handlers import Response


class _OneModel:
    """In the place of the router, its table and the registry."""

    def __init__(self, model):
        info = SimpleNamespace(source="m")
        self.states = {"m": SimpleNamespace(name="m", route_prefix="/m", info=info)}
        self.table, self.endpoints, self._model = self, {}, model

    def max_body_mb(self, name=None):
        return 10

    async def named(self, name):
        return self.states["m"]

    async def invoke(self, name, pending):
        await pending.read_body(10, 60)
        (answer,) = self._model.together([pending.request])

        async def chunks():
            for chunk in answer.chunks:
                yield chunk

        body, rest = (b"", chunks()) if answer.chunks else (answer.body, None)
        return Response(body, answer.content_type, answer.status, [*answer.headers.items()], rest)


@contextmanager
def over_http(model):
    """Yields the server's address. The model is called `m`, and its own route is /m."""
    one = _OneModel(model)
    routes = [*RuntimeApi(one, one).routes, *OpenAiApi(one, one).routes]

    async def app(scope, receive, send):
        request = web.read_head(incoming := web.HttpRequest(scope, receive))
        caller = Caller(incoming, request, Budget(100))
        response = await dispatch([*OwnRoutes(one).along(request.path), *routes], caller, request)
        await caller.reply(response, request.id)(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
