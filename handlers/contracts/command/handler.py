"""Passes requests on to a model's program, and watches its health."""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from ....configs import LoadError
from ...errors import RequestError, TimedOut, Unhealthy, summary
from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...worker.placement import LoadInputs
from ..container import own
from ..container.process import enter_container
from . import words
from .program import Program

log = logging.getLogger("rehost")

_AT_ONCE = 64
_USUAL_PORT = 8080
_TICK_S, _PING_EVERY_S, _PING_TIMEOUT_S = 0.05, 1, 2
_FAILED_PINGS = 5


def load(given: LoadInputs) -> Handler:
    archive = given.archive
    enter_container(given)
    handler = Supervisor(Program(archive, given.workspace.fixed_paths), archive)
    handler.wait_until_healthy()
    handler.ask_for_parameters(archive.env)
    return handler


class Supervisor(own.OwnServer):
    starts_a_program = True
    stop_s = 30  # as SageMaker allows

    def __init__(self, program: Program, archive: Archive) -> None:
        self._program, self._timeout_s = program, archive.options.timeout_s
        self.threads = archive.options.batch.max_size or _AT_ONCE
        self.batching = f"left to the program, which gets up to {self.threads} requests at once"
        self._heard_at = time.monotonic()
        self._fault: str | None = None

    def wait_until_healthy(self) -> None:
        """The replica ends this wait after `load_timeout_s`."""
        program, misses = self._program, 0
        while self._ping() != 200:
            if (code := program.exit_code) is not None:
                # The worker ends likewise, so that the replica reports the program's last words.
                if code < 0 and -code in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT):
                    os.kill(os.getpid(), -code)
                os._exit(code if code >= 0 else 128 - code)
            ports = {port for _, port in program.addresses()}
            misses = misses + 1 if _USUAL_PORT in ports and program.port not in ports else 0
            if misses > 20:
                raise LoadError(
                    f"{program.name} listens on {_USUAL_PORT}, which models cannot share. It must "
                    f"take its port from {words.PORT_VARIABLE}, or from ${words.PORT_VARIABLE} in "
                    "`command`. For a Flask or FastAPI application, set `app` instead."
                )
            time.sleep(0.2)
        if {("0.0.0.0", program.port), ("::", program.port)} & program.addresses():
            log.warning(
                "%s listens on all interfaces, where port %d needs no API key. Have it listen on "
                "127.0.0.1.",
                program.name,
                program.port,
            )

    def host(self, serve: Callable[[], None]) -> None:
        serving = threading.Thread(target=serve, daemon=True)
        serving.start()
        threading.Thread(target=self._watch_health, daemon=True).start()
        while serving.is_alive():
            if (code := self._program.exit_code) is not None:
                how = f"exited with status {code}" if code >= 0 else f"got signal {-code}"
                raise Unhealthy(f"{self._program.name} {how}")
            if self._fault:
                self._program.stop(_PING_TIMEOUT_S)
                raise Unhealthy(f"{self._program.name} {self._fault}")
            serving.join(_TICK_S)

    def handle(self, request: Request) -> Response:
        # Just within `timeout_s`, past which one slow request would end the program for all.
        connection = self._connection(max(self._timeout_s - 0.25, self._timeout_s / 2))
        with ExitStack() as stack, self._failures_named():
            stack.enter_context(closing(connection))
            path = own.path_of(request) + (f"?{request.query}" if request.query else "")
            connection.request(request.method, path, request.body, dict(own.headers_of(request)))
            reply = connection.getresponse()
            self._heard_at = time.monotonic()
            response = own.response_of(reply.status, reply.getheaders())
            if reply.length is None:
                response.chunks = self._chunks(reply, stack.pop_all())
            else:
                response.body = reply.read()
            return response

    def describe(self) -> dict[str, Any]:
        return {"program": self._program.name, **self.facts}

    def close(self) -> None:
        self._program.stop(self.stop_s)

    def _chunks(self, reply: HTTPResponse, stack: ExitStack) -> Iterator[bytes]:
        with stack, reply, self._failures_named():
            while chunk := reply.read1(1 << 16):
                self._heard_at = time.monotonic()
                yield chunk

    @contextmanager
    def _failures_named(self) -> Iterator[None]:
        try:
            yield
        except socket.timeout:
            raise TimedOut(
                f"The program was silent for timeout_s ({self._timeout_s:g} s)."
            ) from None
        except (OSError, HTTPException) as error:
            raise RequestError(f"The program gave no whole answer: {summary(error)}", 502) from None

    def _watch_health(self) -> None:
        failures, self._heard_at = 0, time.monotonic()
        while not self._fault:
            time.sleep(_PING_EVERY_S)
            status = self._ping()
            if status is not None:
                failures, self._heard_at = 0 if status == 200 else failures + 1, time.monotonic()
            if failures >= _FAILED_PINGS:
                self._fault = (
                    f"answered /ping with {status or 'a closed port'} {failures} times in a row"
                )
            # A program with one thread cannot answer /ping while it works on a request.
            elif time.monotonic() - self._heard_at > self._timeout_s + _PING_TIMEOUT_S:
                self._fault = (
                    f"answered nothing, not even /ping, for timeout_s ({self._timeout_s:g} s)"
                )

    def _ping(self) -> int | None:
        """The status; 0 if the connection fails, and None if the answer is late."""
        try:
            with closing(self._connection(_PING_TIMEOUT_S)) as connection:
                connection.request("GET", "/ping")
                with connection.getresponse() as reply:
                    reply.read(1 << 16)
                    return reply.status
        except socket.timeout:
            return None
        except (OSError, HTTPException):
            return 0

    def _connection(self, timeout_s: float) -> HTTPConnection:
        # One a request: a kept connection would hold up a program that has one thread.
        return HTTPConnection("127.0.0.1", self._program.port, timeout=timeout_s)
