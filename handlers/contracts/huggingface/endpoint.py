"""Inference Endpoints' `handler.py`."""

from __future__ import annotations

import base64
import json
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import orjson

from ... import acceleration, timing
from ...codecs import media, text
from ...errors import BadRequest, RequestError
from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...worker import usercode
from ...worker.placement import LoadInputs
from ..container.process import enter_container
from . import payloads, settings

_AUDIO_TASKS = ("automatic-speech-recognition", "audio-classification")
_JSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS


def load(given: LoadInputs) -> Handler:
    assert given.script
    enter_container(given)
    return EndpointAdapter(given.script, given.archive)


class EndpointAdapter(Handler):
    batching = "not batched: EndpointHandler may rely on running alone"

    def __init__(self, script: Path, archive: Archive) -> None:
        module = usercode.import_file(script)
        self._name = settings.endpoint_class(script)
        self._endpoint = getattr(module, self._name)(str(archive.root))
        self._takes_audio = archive.env.get("HF_TASK") in _AUDIO_TASKS
        self._speedup = acceleration.accelerate(self._endpoint, archive.options, module)
        if self._speedup.merging:
            self.batched, self.batching = True, self._speedup.merging

    def serves(self, method: str, path: str) -> bool:
        return (method, path) in (("POST", ""), ("POST", "/predict"), ("GET", "/health"))

    def handle(self, request: Request) -> Response:
        if request.path == "/health":
            return Response(b"Ok", "text/plain")
        timing.stage("decode")
        data = payloads.decode(request.body, request.content_type)
        if not isinstance(data, dict) or not {"inputs", "instances"} & data.keys():
            raise BadRequest('The body must be a JSON object with the key "inputs".')
        if self._takes_audio and "parameters" in data:
            try:
                data["inputs"] = base64.b64decode(data["inputs"], validate=True)
            except (KeyError, TypeError, ValueError):
                raise BadRequest('Beside "parameters", "inputs" must be base64 audio.') from None
        if request.query and "parameters" not in data:
            query = parse_qsl(request.query, keep_blank_values=True)
            data["parameters"] = {name: _typed(value) for name, value in query}
        timing.stage("model")
        prediction = self._endpoint(data)
        timing.stage("encode")
        chosen = payloads.choose(prediction, request.headers.get("accept"))
        if chosen == media.JSON:
            return Response(orjson.dumps(prediction, payloads.plain, _JSON_OPTIONS), chosen)
        return Response(text.as_bytes(payloads.encode(prediction, chosen)), chosen)

    def describe(self) -> dict[str, Any]:
        return {"hooks": {self._name: "script"}, **self._speedup.describe()}

    def error_response(self, error: RequestError, request: Request) -> Response:
        body = json.dumps({"error": f"{error.message} (request {request.id})"}).encode()
        return Response(body, media.JSON, 400 if error.status in (406, 415) else error.status)


def _typed(value: str) -> Any:
    """Inference Endpoints converts only whole numbers, `true` and `false`."""
    return int(value) if value.isdecimal() else {"true": True, "false": False}.get(value, value)
