"""A shorter way from a replica's HTTP server to its deployment, for a plain POST.

Serve's own way starts two tasks and builds a context for each request, which costs more than a
quick model. This one keeps what Serve counts: ongoing requests, by which it drains and scales, and
its request metrics, whose latencies it samples. Whatever needs more takes Serve's way.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ray.serve._private.common import RequestMetadata, RequestProtocol
from ray.serve._private.constants import SERVE_LOGGER_NAME
from ray.serve._private.replica import Replica, ReplicaMetricsManager
from ray.serve._private.tracing_utils import is_tracing_enabled
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...telemetry.metrics import sample

Deployment = Callable[[Request], Awaitable[Response]]

NO_LIMIT = 1_000_000  # as `max_ongoing_requests`
# Seeing a caller leave takes a task, which a request that is answered sooner is spared.
_WATCH_AFTER_S = 0.1
# Ray's agent replays each observation of a histogram, which takes a tenth of a quick model's CPU.
_LATENCIES_A_REPORT = 40
_OVER_HTTP = RequestMetadata("", "", _request_protocol=RequestProtocol.HTTP, is_direct_ingress=True)
_serve_log = logging.getLogger(SERVE_LOGGER_NAME)


def install(deployment: Deployment) -> None:
    """From the deployment's constructor, since Serve starts the HTTP server after that."""
    serves_way = Replica._direct_ingress_asgi
    report_all = ReplicaMetricsManager._report_cached_metrics

    async def handle(self: Any, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_plain(self, scope):
            await serves_way(self, scope, receive, send)
            return
        scope["root_path"] = self._route_prefix.rstrip("/")
        call, started, failure = _Call(self, receive, send), time.monotonic(), None
        self._metrics_manager.inc_num_ongoing_requests(_OVER_HTTP)
        try:
            await call.run(deployment, scope)
        except (asyncio.CancelledError, ClientDisconnect):
            call.status, failure = 499, "CancelledError"
        except Exception as error:
            failure = type(error).__name__
            _serve_log.exception("Request failed.")
            raise  # uvicorn then answers 500, or cuts a reply that has begun.
        finally:
            self._metrics_manager.dec_num_ongoing_requests(_OVER_HTTP)
            _record(self, call.status, failure, (time.monotonic() - started) * 1000)

    def report(self: Any) -> None:
        over_http = getattr(self, "_cached_ingress_processing_latencies", {})  # if it has a route
        for by_labels in self._cached_latencies, *over_http.values():
            for labels, latencies in by_labels.items():
                by_labels[labels] = sample(list(latencies), _LATENCIES_A_REPORT)
        report_all(self)

    Replica._direct_ingress_asgi, ReplicaMetricsManager._report_cached_metrics = handle, report


def _is_plain(replica: Any, scope: Scope) -> bool:
    return (
        scope.get("method") == "POST"
        and not scope["root_path"]
        and replica._route_prefix is not None
        and scope["path"].startswith(replica._route_prefix)
        and not replica._user_callable_wrapper._run_user_code_in_separate_thread
        and replica._parse_request_timeout(dict(scope["headers"])) is None
        and replica.max_queued_requests == -1
        and replica.max_ongoing_requests >= NO_LIMIT
        and not (is_tracing_enabled() or _serve_log.isEnabledFor(logging.INFO))  # its access log
    )


def _record(replica: Any, status: int, failure: str | None, latency_ms: float) -> None:
    metrics, route, name = replica._metrics_manager, replica._route_prefix, replica._deployment_id
    metrics.record_request_metrics(
        route=route, latency_ms=latency_ms, is_error=bool(failure), exception_type=failure
    )
    metrics.record_ingress_request_metrics(
        protocol=RequestProtocol.HTTP,
        method="POST",
        route=route,
        app_name=name.app_name,
        deployment_name=name.name,
        latency_ms=latency_ms,
        is_error=status >= 400,
        status_code=str(status),
    )


class _Call:
    """One request, whose task is cancelled if the caller leaves."""

    def __init__(self, replica: Any, receive: Receive, send: Send) -> None:
        self.status = 500
        self._replica, self._receive, self._send = replica, receive, send
        self._task: Any = asyncio.current_task()
        self._watch: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._is_answered = False

    async def run(self, deployment: Deployment, scope: Scope) -> None:
        joined = None
        try:
            response = await deployment(Request(scope, self.receive))
            self.status = response.status_code
            cycle = getattr(self._receive, "__self__", None)  # unless a middleware has wrapped it
            if type(response) is Response and hasattr(cycle, "transport"):
                joined = _OneWrite(cycle, self._replica)
            await response(scope, self.receive, self.send)
        finally:
            if joined:
                joined.end()
            if self._watch:
                self._watch.cancel()
            self._watch = None  # It refers back to this object.

    async def receive(self) -> Message:
        message = await self._receive()
        if not (message.get("more_body") or self._watch):  # From here on no piece can be lost.
            self._watch = self._task.get_loop().call_later(_WATCH_AFTER_S, self._start_watching)
        return message

    async def send(self, message: Message) -> None:
        await self._send(message)
        self._is_answered = "body" in message and not message.get("more_body")

    def _start_watching(self) -> None:
        self._watch = asyncio.create_task(self._cancel_on_leaving())

    async def _cancel_on_leaving(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._is_answered:  # uvicorn reports a complete reply in the same words.
            self._task.cancel()


class _OneWrite:
    """Stands in for uvicorn's transport, which is given a whole reply's head and then its body.

    Each write wakes HAProxy, at a cost of a twentieth of a quick model's rate. So a reply is one
    write, and a batch's writes follow each other in the event loop's next turn.
    """

    def __init__(self, cycle: Any, replica: Any) -> None:
        self._cycle, self._replica, self._head = cycle, replica, b""
        self._transport, cycle.transport = cycle.transport, self

    def write(self, data: bytes) -> None:
        if not self._head:
            self._head = data
            return
        self.end()
        if self._cycle.keep_alive and not self._replica._shutting_down:
            asyncio.get_running_loop().call_soon(self._write, self._head + data)
        else:  # uvicorn may close the connection before then.
            self._write(self._head + data)

    def end(self) -> None:
        self._cycle.transport = self._transport

    def _write(self, reply: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(reply)
