"""Calls a WSGI application one request at a time, as a gunicorn worker does."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import RequestError
from ...interface import Request, Response
from . import own


class Wsgi(own.OwnServer):
    def __init__(self, app: Any) -> None:
        self._app = app

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def describe(self) -> dict[str, Any]:
        return {"interface": "WSGI", **self.facts}

    def handle(self, request: Request) -> Response:
        head: list[Any] = []
        written: list[bytes] = []

        def start_response(status: str, headers: Any, exc_info: Any = None) -> Callable[..., None]:
            head[:] = int(status.split()[0]), headers
            return written.append

        chunks = _chunks(self._app(own.environ_of(request), start_response))
        # An application may delay start_response until its first chunk.
        written.append(next(chunks, b""))
        if not head:
            raise RequestError("The application returned without starting a response.")
        response = own.response_of(*head)
        if any(name.lower() == "content-length" for name, _ in head[1]):
            written += chunks
        else:
            response.chunks = chunks
        response.body = b"".join(written)
        return response


def _chunks(result: Any) -> Iterator[bytes]:
    try:
        yield from filter(None, result)
    finally:
        if hasattr(result, "close"):
            result.close()
