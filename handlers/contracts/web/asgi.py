"""Calls an ASGI application as uvicorn did: many requests at once, on the main thread's loop."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Dict

from ....configs import LoadError
from ...errors import RequestError
from ...interface import Request, Response
from ..container import own

log = logging.getLogger("rehost")

Message = Dict[str, Any]


class Asgi(own.OwnServer):
    threads = 16
    batching = f"not batched: up to {threads} requests run at once on the application's event loop"
    stop_s = 30

    def __init__(self, app: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._app, self._loop = app, loop
        asyncio.set_event_loop(loop)  # An asyncio.run() during the import may have unset the loop.
        self._state: dict[str, Any] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._lifespan_events: asyncio.Queue[Message] = asyncio.Queue()
        self._lifespan_replies: asyncio.Queue[Message] = asyncio.Queue()
        self._lifespan = self._loop.create_task(self._run_lifespan())
        outcome = self._send_lifespan_event("startup")
        if outcome.get("type") == "lifespan.startup.failed":
            lines = str(outcome.get("message", "")).strip().splitlines()
            log.error("%s", "\n".join(lines))
            raise LoadError(f"The application's start-up failed. {''.join(lines[-1:])}")

    def host(self, serve: Callable[[], None]) -> None:
        self._run_in_thread_with_loop(serve)

    def handle(self, request: Request) -> Response:
        return self._call(request, own.path_of(request))

    def get(self, path: str) -> Response:
        return self._run_in_thread_with_loop(
            lambda: self._call(Request(method="GET"), path, streams=False)
        )

    def pause(self, seconds: float) -> None:
        self._loop.run_until_complete(asyncio.sleep(seconds))

    def describe(self) -> dict[str, Any]:
        return {"interface": "ASGI", **self.facts}

    def close(self) -> None:
        if self._tasks:  # Wait for background tasks that outlive their response.
            self._loop.run_until_complete(asyncio.wait(self._tasks, timeout=self.stop_s / 2))
        self._send_lifespan_event("shutdown")

    def _run_in_thread_with_loop(self, work: Callable[[], Any]) -> Any:
        with ThreadPoolExecutor(1) as thread:
            return self._loop.run_until_complete(self._loop.run_in_executor(thread, work))

    async def _run_lifespan(self) -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self._state}
        try:
            await self._app(scope, self._lifespan_events.get, self._lifespan_replies.put)
        except Exception:
            # In ASGI, an application raises to say that it does not support the lifespan protocol.
            log.debug("The lifespan has ended.", exc_info=True)
        finally:
            self._lifespan_replies.put_nowait({})

    def _send_lifespan_event(self, phase: str) -> Message:
        if self._lifespan.done():
            return {}
        self._lifespan_events.put_nowait({"type": f"lifespan.{phase}"})
        return self._loop.run_until_complete(self._lifespan_replies.get())

    def _call(self, request: Request, path: str, streams: bool = True) -> Response:
        exchange = _Exchange(self._loop, request.body)
        self._loop.call_soon_threadsafe(self._start, exchange, self._scope(request, path))
        start = exchange.take()
        headers = [(k.decode("latin-1"), v.decode("latin-1")) for k, v in start.get("headers", [])]
        response, chunks = own.response_of(start["status"], headers), exchange.chunks()
        if streams and all(name.lower() != "content-length" for name, _ in headers):
            response.body, response.chunks = next(chunks, b""), chunks
        else:
            response.body = b"".join(chunks)
        return response

    def _start(self, exchange: _Exchange, scope: Message) -> None:
        task = self._loop.create_task(exchange.run(self._app, scope))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _scope(self, request: Request, path: str) -> Message:
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": "http",
            "path": path,
            "raw_path": path.encode(),
            "root_path": "",
            "query_string": request.query.encode(),
            "headers": [
                (name.encode(), value.encode("latin-1", "replace"))
                for name, value in own.headers_of(request)
            ],
            "client": ("127.0.0.1", 0),
            "server": ("localhost", 8080),
            "state": dict(self._state),
        }


class _Exchange:
    """Carries one request's messages from the loop to the thread that answers it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, body: bytes) -> None:
        self._loop, self._body = loop, [body]
        self._sent: SimpleQueue[Message | BaseException] = SimpleQueue()
        self._is_over = loop.create_future()

    async def run(self, app: Any, scope: Message) -> None:
        try:
            await app(scope, self._receive, self._send)
        except BaseException as error:
            if self._is_over.done():  # The response is over, so no request will report the error.
                log.error("The application failed.", exc_info=error)
            self._sent.put(error)
        else:
            self._sent.put(RequestError("The application returned before its response was whole."))

    def take(self) -> Message:
        message = self._sent.get()
        if isinstance(message, BaseException):
            raise message
        return message

    def chunks(self) -> Iterator[bytes]:
        try:
            while True:
                message = self.take()
                if message.get("body"):
                    yield bytes(message["body"])
                if not message.get("more_body"):
                    return
        finally:
            self._loop.call_soon_threadsafe(self._end)

    def _end(self) -> None:
        if not self._is_over.done():
            self._is_over.set_result(None)

    async def _receive(self) -> Message:
        if self._body:
            return {"type": "http.request", "body": self._body.pop(), "more_body": False}
        await asyncio.shield(self._is_over)
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if not self._is_over.done():
            self._sent.put(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._end()
        elif message.get("more_body"):
            # Yield to the loop, so that a stream that never awaits still sees the client
            # disconnect.
            await asyncio.sleep(0)
