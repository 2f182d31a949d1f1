"""One process that holds one model. Callers reach it through the ingress or by its own route."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from ray import serve

from ..configs import LoadError, ModelArgs
from ..handlers import Request, RequestError, loading, planning, secrets
from ..handlers.contract import Placement
from ..handlers.errors import Unavailable
from . import logs, resources, scaling, transform, web
from .access import ApiKey
from .frames import Frame, Outbox
from .jobs import RayJobs
from .metrics import ModelMetrics
from .reply import Reply, refusal
from .worker import Worker

log = logging.getLogger("rehost")


class ModelReplica:
    async def __init__(self, args: ModelArgs | LoadError) -> None:  # pyright: ignore[reportGeneralTypeIssues]
        name = serve.get_replica_context().app_name
        logs.start_for_user_code(name)
        if isinstance(args, LoadError):
            log.error("%s", args)
            raise args
        logs.warn_if_slow_path()
        secrets.register(args.secrets(), args.private_values())
        self._key = ApiKey()
        started = time.monotonic()
        # The model is built on the thread that will call it: some libraries are bound to theirs.
        thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._args, self._loaded = await _load(args, resources.placement(name), thread)
        self._load_seconds = time.monotonic() - started
        self._metrics = ModelMetrics(name)
        self._worker = Worker(self._loaded.handler, thread, self._args, self._metrics)
        self._forwarded: dict[str, Reply] = {}
        log.info("Ready after %.1f s.", self._load_seconds)

    async def __call__(self, incoming: web.Incoming) -> web.Outgoing:
        request = web.read_head(incoming)
        try:
            answer = await self._route(incoming, request)
        except RequestError as error:
            self._metrics.answered(error.status)
            answer = web.Answer(refusal(error, request.id))
        return web.outgoing(answer, request.id)

    async def answer(self, requests: dict[str, Request]) -> AsyncIterator[Frame]:
        """Serves the requests that the ingress put into one call."""
        outbox = Outbox(len(requests))
        for index, (key, request) in enumerate(requests.items()):
            reply = self._forwarded[key] = Reply(request, partial(outbox.put, index))
            self._worker.submit(reply)
        try:
            async for frame in outbox.frames():
                yield frame
        finally:
            for key in requests:
                self._forwarded.pop(key).abandon()

    async def drop(self, keys: list[str]) -> None:
        """Drops requests whose callers have left the ingress."""
        for key in keys:
            if reply := self._forwarded.get(key):
                reply.fail(RequestError("The caller left.", 499))

    async def describe(self) -> dict[str, Any]:
        return {
            **self._loaded.description,
            **await asyncio.to_thread(loading.memory),
            "requests": self._worker.depth,
            "loadSeconds": round(self._load_seconds, 1),
            "lastError": self._worker.last_error,
        }

    async def check_health(self) -> None:
        self._metrics.gauges(self._worker.depth, self._load_seconds)
        if fault := self._worker.fault():
            raise RuntimeError(fault)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {scaling.REQUESTS_METRIC: self._worker.depth}

    async def reconfigure(self, config: Any) -> None:
        """Serve requires this of a deployment with a `user_config`. Only the ingress reads it."""

    def __del__(self) -> None:
        if worker := getattr(self, "_worker", None):
            worker.close()
            self._loaded.handler.close()
            self._loaded.workspace.remove()

    async def _route(self, incoming: web.Incoming, request: Request) -> web.Answer:
        if request.path == "/ping" and request.method in ("GET", "HEAD"):
            if fault := self._worker.fault():
                raise Unavailable(f"The model is being restarted: {fault}.")
            return web.json_answer({"status": "Healthy"})
        self._key.check(request)
        if (request.method, request.path) == ("GET", "/execution-parameters"):
            replicas = serve.get_replica_context().world_size
            return transform.parameters(self._loaded.description, replicas, self._args.max_body_mb)
        if request.path == "/invocations":
            request.path = ""
        self._worker.refuse_if_full()  # Before the body takes up memory.
        request.body = await web.read_body(incoming, self._args.max_body_mb)
        return await web.exchange(request, self._worker.submit)


async def _load(
    args: ModelArgs, placement: Placement, thread: ThreadPoolExecutor
) -> tuple[ModelArgs, loading.Loaded]:
    def load() -> tuple[ModelArgs, loading.Loaded]:
        plan = planning.plan(args)
        jobs = RayJobs(placement.name, args, resources.wanted(plan.args))
        return plan.args, loading.load(plan, replace(placement, jobs=jobs))

    try:
        return await asyncio.wait_for(asyncio.wrap_future(thread.submit(load)), args.load_timeout_s)
    except TimeoutError:
        message = f"Loading took longer than load_timeout_s ({args.load_timeout_s:g} s). Raise it."
    except LoadError as error:
        message = secrets.hidden(str(error))
    log.error("%s", message)
    raise LoadError(secrets.for_caller(message))
