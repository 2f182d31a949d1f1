"""The hosting API over real HTTP, with the real protocol, control and store on a simulated Serve.

No model runs. A source's file name says how it behaves, as in `simulated_serve.entry`.
"""

import socket
import threading
from contextlib import contextmanager

import boto3
import pytest
import uvicorn
from botocore.config import Config
from botocore.exceptions import ClientError
from rehost.deployments.control.hosting.service import Hosting
from rehost.deployments.protocols import credentials, web
from rehost.deployments.protocols.caller import Caller
from rehost.deployments.protocols.hosting.api import HostingApi
from rehost.deployments.protocols.routing import dispatch
from rehost.deployments.requests.budget import Budget
from rehost.deployments.requests.rights import Rights
from rehost.handlers import RequestError

from . import eventually
from .sagemaker import variant
from .simulated_serve import SETTINGS, World

IMAGE = "683313688378.dkr.ecr.us-east-1.amazonaws.com/sagemaker-scikit-learn:1.2-1-cpu-py3"
ROLE = "arn:aws:iam::123456789012:role/any"
_SESSION = boto3.Session()  # It keeps the services' models, which are slow to load.


class HostedWorld(World):
    def start_control(self):
        super().start_control()
        self.api = Hosting(SETTINGS, self.ledger)

    def step(self):
        super().step()
        self.api.step(self.operations, self.observe())

    async def hosting(self, call):
        return self.api.answer(call, self.operations, self.observe())


class Account:
    """Short forms of boto3's calls to the hosting API at `url`."""

    def __init__(self, url):
        self.url = url
        self.client = self.client_of("sagemaker")

    def client_of(self, service, url=None, **config):
        config = Config(retries={"total_max_attempts": 1}, **config)
        return _SESSION.client(service, "eu-west-1", endpoint_url=url or self.url, config=config)

    def model(self, name, *sources, env=None, image=IMAGE, **more):
        containers = [
            {"ModelDataUrl": f"s3://models/{each}"}
            | ({"Image": image} if image else {})
            | ({"Environment": env} if env else {})
            for each in sources or [name]
        ]
        given = {"Containers": containers} if sources[1:] else {"PrimaryContainer": containers[0]}
        self.client.create_model(ModelName=name, ExecutionRoleArn=ROLE, **given, **more)
        return name

    def config(self, name, *variants, **more):
        """Without variants, it has one, of a new model that has its name."""
        self.client.create_endpoint_config(
            EndpointConfigName=name,
            ProductionVariants=variants or [variant(self.model(name))],
            **more,
        )
        return name

    def create(self, name, config, **more):
        return self.client.create_endpoint(EndpointName=name, EndpointConfigName=config, **more)

    def update(self, name, config, **more):
        return self.client.update_endpoint(EndpointName=name, EndpointConfigName=config, **more)

    def describe(self, name):
        return self.client.describe_endpoint(EndpointName=name)

    def state(self, name):
        found = self.describe(name)
        return found["EndpointStatus"], found["EndpointConfigName"]


@contextmanager
def refused(text, code="ValidationException"):
    with pytest.raises(ClientError) as raised:
        yield
    error = raised.value.response["Error"]
    assert (error["Code"], text in error["Message"]) == (code, True), error


class Server(Account):
    """A caller has the `rights` that are set when it calls."""

    def __init__(self, folder, url):
        super().__init__(url)
        self.world, self.rights, self.lock = HostedWorld(folder), Rights(), threading.Lock()
        self.world.step()

    async def __call__(self, scope, receive, send):
        incoming = web.HttpRequest(scope, receive)
        request, api = web.read_head(incoming), HostingApi(self.world)
        credentials.take_from_path(request, scope)
        caller = Caller(incoming, request, Budget(100))
        caller.rights, caller.aws_region = self.rights, credentials.aws_region(request)
        try:
            with self.lock:
                response = await dispatch(api.routes, caller, request)
        except RequestError as error:
            response = api.error_response(error, request.id)
        await caller.reply(response, request.id)(scope, receive, send)


@contextmanager
def simulated(folder):
    """It takes one call at a time. Serve moves only when the test calls `world.settle`."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = Server(folder, f"http://127.0.0.1:{listening.getsockname()[1]}")
        settings = uvicorn.Config(server, lifespan="off", log_level="error", interface="asgi3")
        http = uvicorn.Server(settings)
        thread = threading.Thread(target=http.run, args=[[listening]])
        thread.start()
        try:
            eventually(lambda: http.started)
            yield server
        finally:
            http.should_exit = http.force_exit = True
            thread.join()
            server.world.ledger.close()
