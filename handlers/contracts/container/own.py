"""Code shared by the contracts for custom containers: finding their code, and passing headers."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...interface import OPENAI_PATHS, Handler, Request, Response
from ...planning.archive import Archive

# These headers describe a single connection or server, so they are not forwarded.
_NOT_PASSED_ON = {
    "connection", "content-length", "date", "expect", "host", "keep-alive", "server", "te",
    "transfer-encoding", "upgrade",
}  # fmt: skip


class OwnServer(Handler):
    """A model with its own HTTP routes. Callers can reach only /invocations and OpenAI's routes."""

    facts: dict[str, Any] = {}

    def serves(self, method: str, path: str) -> bool:
        return method == "POST" and path in ("", *OPENAI_PATHS)

    def get(self, path: str) -> Response:
        """Send the model a GET and return the whole reply. This is used only during loading."""
        reply = self.handle(Request(method="GET", path=path))
        reply.body += b"".join(reply.chunks) if isinstance(reply.chunks, Iterable) else b""
        return reply

    def ask_for_parameters(self, env: Mapping[str, str]) -> None:
        """Query /execution-parameters, as SageMaker does before a batch transform.

        Most models have no such route, so failures are ignored.
        """
        if env.get("SAGEMAKER_BATCH") != "true":
            return
        with suppress(Exception):
            if (reply := self.get("/execution-parameters")).status == 200:
                self.facts = {"executionParameters": dict(json.loads(reply.body))}


def path_of(request: Request) -> str:
    return request.path or "/invocations"


def code_folders(archive: Archive) -> list[Path]:
    """Where the container's own code may be, the likeliest first."""
    tops = [archive.root]
    if archive.script:
        tops.insert(0, archive.script if archive.script.is_dir() else archive.script.parent)
    return [folder for top in tops for folder in (top, top / "code") if folder.is_dir()]


def passed_on(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name.lower(), value) for name, value in headers if name.lower() not in _NOT_PASSED_ON]


def headers_of(request: Request) -> list[tuple[str, str]]:
    own = [("host", "localhost"), ("content-length", str(len(request.body)))]
    return [*own, *passed_on(request.headers.items())]


def environ_of(request: Request) -> dict[str, Any]:
    """The request as WSGI presents it."""
    found: dict[str, Any] = {
        "REQUEST_METHOD": request.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": path_of(request),
        "QUERY_STRING": request.query,
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "8080",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "REMOTE_ADDR": "127.0.0.1",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(request.body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": False,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
    for name, value in headers_of(request):
        # Drop names with underscores, as nginx does: in WSGI they could spoof the hyphenated
        # header.
        if "_" not in name:
            key = name.upper().replace("-", "_")
            found[key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"] = value
    return found


def response_of(status: int, headers: Iterable[tuple[str, str]]) -> Response:
    kept = passed_on(headers)
    return Response(b"", dict(kept).get("content-type"), status, kept)
