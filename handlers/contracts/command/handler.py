"""Passes requests on to a model's program."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from http.client import HTTPResponse
from typing import Any

from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...runtimes.program import Program
from ...worker.placement import LoadInputs
from ..container import own
from ..container.process import enter_container
from .program import start

_DEFAULT_CONCURRENCY = 64


def load(given: LoadInputs) -> Handler:
    archive = given.archive
    enter_container(given)
    handler = Supervisor(start(archive, given.workspace.fixed_paths), archive)
    handler.ask_for_parameters(archive.env)
    return handler


class Supervisor(own.OwnServer):
    starts_a_program = True
    stop_s = 30  # SageMaker's grace period between SIGTERM and SIGKILL

    def __init__(self, program: Program, archive: Archive) -> None:
        self._program, self._timeout_s = program, archive.options.timeout_s
        self.threads = archive.options.batch.max_size or _DEFAULT_CONCURRENCY
        self.batching = f"left to the program, which gets up to {self.threads} requests at once"

    def host(self, serve: Callable[[], None]) -> None:
        self._program.host(serve)

    def handle(self, request: Request) -> Response:
        # Time out just before `timeout_s`. Past it, one slow request would get the program killed,
        # failing every other request too.
        connection = self._program.connection(max(self._timeout_s - 0.25, self._timeout_s / 2))
        with ExitStack() as stack, self._program.failures_named():
            stack.enter_context(closing(connection))
            path = own.path_of(request) + (f"?{request.query}" if request.query else "")
            connection.request(request.method, path, request.body, dict(own.headers_of(request)))
            reply = connection.getresponse()
            self._program.heard_at = time.monotonic()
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
        with stack, reply, self._program.failures_named():
            while chunk := reply.read1(1 << 16):
                self._program.heard_at = time.monotonic()
                yield chunk
