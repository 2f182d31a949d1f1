"""Inference Endpoints' `handler.py`."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from .. import fast, media, timing, usercode
from ..codecs import text
from ..contract import Archive
from ..errors import BadRequest, RequestError
from ..interface import Handler, Request, Response
from . import payloads


class EndpointAdapter(Handler):
    batching = "not batched: EndpointHandler may rely on running alone"

    def __init__(self, script: Path, archive: Archive) -> None:
        self._endpoint = usercode.import_file(script).EndpointHandler(str(archive.root))
        self._speedup = fast.accelerate(getattr(self._endpoint, "__dict__", None), archive.args)
        if self._speedup.merging:
            self.joins_requests, self.batching = True, self._speedup.merging

    def serves(self, method: str, path: str) -> bool:
        return (method, path) in (("POST", ""), ("POST", "/predict"), ("GET", "/health"))

    def handle(self, request: Request) -> Response:
        if request.path == "/health":
            return Response(b"Ok", "text/plain")
        timing.stage("decode")
        data = payloads.decode(request.body, request.content_type)
        if not isinstance(data, dict) or "inputs" not in data:
            raise BadRequest('The body must be a JSON object with the key "inputs".')
        if request.query and "parameters" not in data:
            data["parameters"] = {name: _typed(value) for name, value in parse_qsl(request.query)}
        timing.stage("model")
        prediction = self._endpoint(data)
        timing.stage("encode")
        chosen = payloads.choose(prediction, request.headers.get("accept"))
        return Response(text.as_bytes(payloads.encode(prediction, chosen)), chosen)

    def describe(self) -> dict[str, Any]:
        return {"hooks": {"EndpointHandler": "script"}, **self._speedup.describe()}

    def error_response(self, error: RequestError, request: Request) -> Response:
        body = json.dumps({"error": f"{error.message} (request {request.id})"}).encode()
        return Response(body, media.JSON, 400 if error.status in (406, 415) else error.status)


def _typed(value: str) -> Any:
    """A query string holds only text, where parameters are mostly numbers and booleans."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        return value
