"""A model's Serve deployment. Callers reach it through the ingress or by its own route."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import ray.util
from ray import serve
from starlette import responses
from starlette.types import Scope

from ...configs import LoadError, ModelArgs
from ...handlers import Request, RequestError, Response, secrets
from ...handlers.errors import Unavailable
from ...handlers.jobs import Jobs
from ...handlers.planning import planner
from ...handlers.planning.plan import Plan
from ..channel.server import ChannelServer
from ..cluster import admission, autoscaling, keys, peers, resources
from ..cluster.model_info import ModelInfo, Origin
from ..cluster.state import model_of
from ..cluster.stopping import Gate
from ..protocols import container, credentials, network, web
from ..protocols.caller import Caller
from ..requests.budget import Budget
from ..telemetry import logs, series, tracing
from ..telemetry.metrics import Exporter
from ..telemetry.recorder import Recorder
from . import pins
from .access import ModelAccess
from .gauges import Gauges
from .model import RunningModel
from .multi_model import MultiModel

log = logging.getLogger("rehost")


class ModelReplica:
    async def __init__(  # pyright: ignore[reportGeneralTypeIssues]
        self,
        plan: Plan | ModelArgs | LoadError,
        origin: Origin,
        info: ModelInfo | None = None,
        jobs: Callable[[str, Plan], Jobs] | None = None,
    ) -> None:
        name = serve.get_replica_context().app_name
        logs.start(name)
        admitted = await admission.wait(name, origin)
        if isinstance(plan, LoadError):
            log.error("%s", plan)
            raise plan
        logs.warn_if_slow_path()
        args = plan if isinstance(plan, ModelArgs) else ModelArgs.parse(plan.settings)
        # This hides the keys' variables, so it must come first.
        known = await asyncio.to_thread(keys.learn)
        self._access = ModelAccess(model_of(name), network.of_this_replica(), known)
        planner.hide_secrets(args)
        self._gate, self._info = Gate(), info
        self._exporter = Exporter(name)
        self._recorder = Recorder(name, admitted.revision, self._exporter, args.log_requests)
        gc.set_threshold(10_000)  # Collect garbage less often, as the ingress does.
        try:
            self._model = await self._started(name, plan, jobs, admitted.workers)
        except LoadError as error:
            log.error("%s", error)
            raise LoadError(secrets.for_caller(str(error))) from None
        await admission.wait(name, origin)
        self._queue = self._model.queue
        self._gauges = Gauges(self._model, has_gpu=bool(args.gpus_per_replica))
        self._budget = Budget(args.max_buffer_mb)
        self._budget.fit_bodies_of(args.max_body_mb)
        self._demand = autoscaling.Demand(args.replicas)
        topics = {
            "description": self._describe,
            "report": self._report,
            "metrics": self._families,
            "resize": self._resize,
        }
        self._channel = ChannelServer(self._queue, self._budget, topics)
        self._address = await self._channel.listen(ray.util.get_node_ip_address())
        log.info("Ready after %.1f s.", self._model.load_seconds)

    async def __call__(self, incoming: web.HttpRequest) -> responses.Response:
        request = web.read_head(incoming)
        caller = Caller(incoming, request, self._budget)
        try:
            response = await self._route(caller, request, incoming.scope)
        except RequestError as error:
            response = web.error_response(error, request.id)
        return caller.reply(response, request.id)

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Give Serve the metadata for the ingress and control.

        Ray's token protects the secret in it.
        """
        limits = self._info.as_user_config() if self._info else {}
        return {"channel": asdict(self._address), **limits}

    async def refuse_new_requests(self) -> int:
        """`rehost serve` calls this until no request is in flight, and then shuts Serve down."""
        return self._gate.close()

    async def wake(self) -> None:
        """Do nothing. The ingress calls this because a waiting call makes Serve start a replica."""

    async def check_health(self) -> None:
        self._export_gauges()
        # Fail the health check, so that Ray can replace the replica on another node.
        if self._model.lasting_fault and serve.get_replica_context().world_size > 1:
            raise RuntimeError(self._model.lasting_fault)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        unanswered = self._queue.depth + self._channel.backlog
        return {autoscaling.REQUESTS_METRIC: self._demand.sample(self._queue.admitted, unanswered)}

    async def reconfigure(self, config: Any) -> None:
        """Do nothing. Serve requires this method for a `user_config`, which only control reads."""

    async def __del__(self) -> None:
        if channel := vars(self).pop("_channel", None):
            await channel.drain()  # Serve does not wait for the requests on the channel.
        if model := vars(self).pop("_model", None):
            await model.close()
        await asyncio.to_thread(tracing.flush)

    async def _started(
        self,
        name: str,
        plan: Plan | ModelArgs,
        jobs: Callable[[str, Plan], Jobs] | None,
        workers: int | None,
    ) -> RunningModel | MultiModel:
        placement = resources.placement(model_of(name))
        await asyncio.to_thread(pins.drop_deleted)
        if isinstance(plan, ModelArgs):
            return MultiModel(plan, placement, self._recorder)
        model = await asyncio.to_thread(planner.fetch, plan)
        if jobs:  # This worker only accepts job submissions.
            placement = replace(placement, jobs=jobs(name, model.plan))
            model = model.with_args(workers=1)
        elif workers:
            model = model.with_args(workers=workers)
        running = await RunningModel.start(model, placement, self._recorder, serve.batch)
        await asyncio.to_thread(pins.keep, name)
        return running

    async def _resize(self, workers: int) -> bool:
        if isinstance(self._model, MultiModel):
            return False
        self._model.pool.resize(workers)
        return True

    async def _describe(self) -> dict[str, Any]:
        return await self._model.describe(os.getpid())

    async def _report(self, revision: int | None, of_replicas: list[str]) -> dict[str, Any]:
        """Return what has happened since the last report.

        Also update the revision number, since a later revision may reuse this replica.
        """
        recorder, gauges = self._recorder, self._gauges.read()
        gauges |= {
            "queueDepth": max(recorder.deepest, self._queue.depth),
            "isDown": self._model.is_down,
        }
        found = {"revision": recorder.revision, "replica": peers.own_id(), **recorder.take()}
        recorder.deepest = 0
        if revision and peers.own_id() in of_replicas:
            recorder.revision = max(revision, recorder.revision or 0)
        return found | {"gauges": gauges}

    async def _families(self) -> dict[str, Any]:
        self._recorder.flush()
        self._export_gauges()
        return {"replica": peers.own_id(), "families": series.families()}

    def _export_gauges(self) -> None:
        try:
            self._exporter.gauges(self._gauges.read())
        except Exception as error:
            logs.telemetry_failed("Metrics cannot be exported", error)

    async def _route(self, caller: Caller, request: Request, scope: Scope) -> Response:
        model, caller.timeout_s = self._model, self._model.args.timeout_s
        # Below a route_prefix, a path that starts with /key is the model's own.
        is_at_root = not scope.get("root_path", "").rstrip("/")
        in_path = credentials.take_from_path(request, scope) if is_at_root else None
        is_ping = request.path == "/ping" and request.method in ("GET", "HEAD")
        try:
            self._gate.admit()
            if is_ping:
                if model.is_down:  # Leave out the reason, since this route needs no key.
                    raise Unavailable("The model has no worker. GET /models/NAME says why.")
                return container.healthy()
            is_reading = (request.method, request.path) == ("GET", "/execution-parameters")
            caller.rights = await self._access.rights(request, scope, in_path)
            caller.pending.key = caller.rights.key
            self._access.require(caller.rights, "read" if is_reading else "invoke")
            if is_reading:
                return container.execution_parameters(
                    model.description | {"maxWorkers": model.max_workers},
                    serve.get_replica_context().world_size,
                    model.args.max_body_mb,
                )
            caller.calls(None, scope.get("root_path") or "/")
            if request.path == "/invocations":
                request.path = ""
            self._queue.refuse_if_unable()  # Refuse before the body takes up memory.
            request.body = await caller.read_body(model.args.max_body_mb)
        except RequestError as error:
            if not is_ping:
                self._recorder.ended(caller.pending.outcome(error.status, 0, {}, error.message))
            raise
        return await caller.pending.response(self._queue.submit)
