"""Writes TGI's JSON and its server-sent events."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ... import secrets
from ...codecs import media
from ...errors import BadRequest
from ...interface import Response
from ...runtimes.generation import streamed
from .errors import Refused, as_tgi_error
from .generating import Generation
from .releases import Release


def whole(value: Any, generations: Sequence[Generation] = ()) -> Response:
    counts = {
        "x-prompt-tokens": sum(len(each.request.prompt) for each in generations),
        "x-generated-tokens": sum(len(each.tokens) for each in generations),
    }
    headers = [(name, str(count)) for name, count in counts.items() if count]
    return Response(_json(value), media.JSON, headers=headers)


def failure(error: Refused) -> Response:
    return Response(_json(_described(error)), media.JSON, error.status)


def events(values: Iterable[Any], release: Release, is_openai: bool = False) -> Response:
    """Stream events.

    As in TGI, the status is 200, and even a validation error is sent as an event.
    """
    start = b"data: " if release.since(2, 1) else b"data:"

    def chunks() -> Iterator[bytes]:
        try:
            for value in values:
                yield start + _json(value) + b"\n\n"
        except Exception as error:
            found = _described(as_tgi_error(error))
            if is_openai and release.since(2, 4, 1):
                found = {"error": {"message": found["error"], "http_status_code": 422}}
            yield start + _json(found) + b"\n\n"
            if not isinstance(error, BadRequest):
                raise  # Let the worker log and count the failure.
        if is_openai and release.since(2, 2):
            yield start + b"[DONE]\n\n"

    return streamed(chunks(), "text/event-stream")


def _described(error: Refused) -> dict[str, Any]:
    return {"error": secrets.for_caller(error.message), "error_type": error.error_type}


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
