"""The real ingress, protocols and control operations, on a simulated Serve and without HTTP."""

import json
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from rehost.configs import IngressArgs, ModelArgs
from rehost.deployments.cluster import peers, ray_private, replica_logs
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.cluster.stopping import Gate
from rehost.deployments.control.collector import Collector
from rehost.deployments.ingress.app import Ingress
from rehost.deployments.ingress.endpoints.outputs import KnownOutputs
from rehost.deployments.protocols.access import Access, Network
from rehost.deployments.requests.budget import Budget
from rehost.deployments.telemetry import metrics, series
from rehost.handlers.worker.protocol import Begun, Responded
from starlette.requests import Request

from . import JSON
from .local import Answer


class Replica:
    """In a link's place. It answers with its name, and with the path and headers that it got."""

    is_open, is_silent, is_full, load, used_at = True, False, False, 0, 0
    has_news = False

    def __init__(self, name):
        self.name = name

    def submit(self, pending):
        asked = pending.request
        body = json.dumps({"by": self.name, "path": asked.path, "headers": asked.headers})
        pending.put(Begun(0))
        pending.put(Responded(0, 200, JSON, [], body.encode(), False, {}))

    def send(self, message):
        pass

    async def ask(self, topic, *_):
        # A script chooses its metric's name, and may give it any label but `model`.
        labels = {"model": self.name, "endpoint": "churn"}
        metric = "user_" + self.name.replace("-", "_")
        families = [(metric, "", "gauge", [(metric, labels, 1)])]
        return {"replica": self.name, "families": families} if topic == "metrics" else None


class Control:
    def __init__(self, world):
        self.world, self.calls = world, []
        states = {}
        for name, state in world.table.states.items():
            entry = world.record(name).revisions[-1].entry
            info = ModelInfo.of(ModelArgs.parse(entry["args"]))
            states[name] = replace(state, info=info, route_prefix=entry.get("route_prefix"))
        self.table = replace(world.table, states=states)
        self.collector = Collector(
            Path(tempfile.mkdtemp(dir=world.folder), "h"), lambda: self.table
        )
        self.add_reports, self.history = self.collector.add, self.collector.ask

    def listen(self, listener):
        listener(self.table)

    def refresh_soon(self):
        pass

    async def count(self, *_):
        pass

    async def fresh(self, _):
        pass

    async def call(self, operation, **arguments):
        return getattr(self.world.operations, operation)(**arguments)

    async def hosting(self, call):
        self.calls.append(call)
        return b"{}"


class Keyed(Ingress):
    """Make it within the event loop that calls it."""

    def __init__(self, world, monkeypatch, **args):
        settings = IngressArgs.parse({"allow_sources": ["s3://models"], **args})
        monkeypatch.setattr(ray_private, "watch_replicas", lambda *_: lambda: None)
        monkeypatch.setattr(peers, "own_id", lambda: "ingress")
        monkeypatch.setattr(replica_logs, "replicas", lambda _: [])
        monkeypatch.setattr(KnownOutputs, "update", lambda *_: {})  # It would start Ray.
        monkeypatch.setattr(series, "_ALL", [])
        monkeypatch.setattr(metrics, "own", cache(metrics.own.__wrapped__))
        self._access = Access(Network(lambda: ()), settings.keys)
        self._budget, self._gate, self.control = Budget(100), Gate(), Control(world)
        self._set_up_protocols(self.control, settings)
        for name, client in self._router._models._clients.items():
            client._links["only"] = Replica(name)

    def __del__(self):
        """Only Serve can await the ingress's own."""

    async def send(self, key, method, target, body=None, headers=None):
        path, _, query = target.partition("?")
        given = {"content-type": JSON, "x-request-id": "id", **(headers or {})}
        given |= {"authorization": f"Bearer {key}"} if key else {}
        scope = {
            "type": "http",
            "method": method,
            "path": unquote(path),
            "raw_path": path.encode(),
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in given.items()],
            "client": ("127.0.0.1", 5000),
        }

        async def receive():
            return {"type": "http.request", "body": json.dumps(body or {}).encode()}

        reply = await self(Request(scope, receive))
        return Answer(reply.status_code, getattr(reply, "body", b""), None, dict(reply.headers), [])
