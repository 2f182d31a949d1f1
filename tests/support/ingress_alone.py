"""The ingress's real endpoints and storage, on a loop of their own, with no cluster round them."""

import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from rehost.configs import IngressArgs
from rehost.deployments.cluster import peers, ray_private
from rehost.deployments.ingress.endpoints import backlog, backlogs, capture, result_writer
from rehost.deployments.ingress.endpoints.router import EndpointRouter
from rehost.deployments.protocols.caller import Caller
from rehost.deployments.protocols.routing import dispatch
from rehost.deployments.requests import background
from rehost.deployments.requests.asynchronous import AsyncRequest
from rehost.deployments.requests.budget import Budget
from rehost.deployments.requests.pending import PendingRequest
from rehost.handlers import Request, Response


class Echo:
    """In the registry's place: one model, which repeats its input, and fails one that says so."""

    def __init__(self):
        self.states, self.seen, self.is_open, self.is_broken = {}, [], True, False
        self.outcomes = []
        self.telemetry = SimpleNamespace(endpoint_answered=lambda *told: self.outcomes.append(told))

    async def named(self, name):
        return SimpleNamespace(name=name)

    def can_serve(self, name):
        return True

    def capacity(self, name, each):
        return each or 1

    def note_backlog(self, *_):
        pass

    async def invoke(self, state, pending):
        request, body = pending.request, await pending.read_body(10, 60)
        while not self.is_open:
            await asyncio.sleep(0.01)
        self.seen.append(body)
        self.content_type = request.headers.get("content-type")
        status = 500 if self.is_broken or body.startswith(b"fail") else 200
        return Response(body, request.content_type, status)


class Upload:
    """The HTTP server's side of a request. Its body arrives once `may_end` is set."""

    def __init__(self, body, may_end=True):
        self.body, self.may_end, self.has_started = body, may_end, False

    async def receive(self):
        self.has_started = True
        while not self.may_end:
            await asyncio.sleep(0.005)
        return {"type": "http.request", "body": self.body}

    async def send_to(self, routes, request):
        return await dispatch(routes, Caller(self, request, Budget(100)), request)


class IngressAlone:
    """One replica at a time. `memory` is what a cluster would remember."""

    def __init__(self, monkeypatch, folder):
        self.model, self.memory, self.port, self.loop = Echo(), {}, 8000, None
        self._monkeypatch = monkeypatch
        monkeypatch.setenv("REHOST_CACHE", str(folder / "cache"))
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        for module, name, value in [
            (peers, "own_id", lambda: self.id),
            (peers, "if_eldest", lambda: {self.id}),
            (ray_private, "launch_folder", lambda: folder),
            (ray_private, "http_port", lambda: self.port),
            (ray_private, "remember", self.memory.__setitem__),
            (ray_private, "recall", lambda key: self.memory.get(key, "")),
            (backlog, "_SWEEP_S", 0.03),
            (backlog, "_SWEEP_SHARE", 0.5),
            (backlog, "_REQUEUE_S", 0.03),
            (backlogs, "_EVERY_S", 0.05),
            (capture, "_EVERY_S", 0.05),
            (result_writer, "PAUSES_S", (0.03,)),
        ]:
            monkeypatch.setattr(module, name, value)

    def start(self, endpoints):
        self.kill()
        self.id, self.loop, self._storage = (
            str(uuid.uuid4()),
            asyncio.new_event_loop(),
            ThreadPoolExecutor(32),
        )
        self._monkeypatch.setattr(background, "_THREADS", self._storage)
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

        async def build():
            settings = IngressArgs.parse({"endpoints": endpoints}).endpoints
            return EndpointRouter(settings, self.model, Budget(100))

        self.router = self.run(build())

    def update(self, endpoints):
        async def update():
            self.router.update(IngressArgs.parse({"endpoints": endpoints}).endpoints)

        self.run(update())

    def kill(self, release=lambda: None):
        """No further step is taken. Calls that have left still land, once `release` lets them."""
        if not self.loop:
            return
        loop, self.loop = self.loop, None
        loop.call_soon_threadsafe(loop.stop)
        self._thread.join()
        release()
        self._storage.shutdown(cancel_futures=True)
        while tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks, timeout=0.1))
        loop.close()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(60)

    def accept(self, body=b"", name="e", headers=None, **more):
        return self.run(
            self.router.accept(
                name, AsyncRequest(headers or {}, body, **more), self.router.endpoints
            )
        )

    def invoke(self, body, name="e"):
        request = Request(body, {"content-type": "text/csv"})
        return self.run(self.router.invoke(name, PendingRequest(request)))

    def describe(self, name="e"):
        return self.router.describe(name)

    @property
    def last_error(self):
        return self.router._counts.last_errors.get("e", "")
