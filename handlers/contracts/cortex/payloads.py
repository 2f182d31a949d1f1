"""Decodes payloads by their content type, and encodes replies by the predictor's return type."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from starlette import responses
from starlette.datastructures import Headers, QueryParams

from ....configs.cortex import Dialect
from ...codecs import forms, media, text
from ...errors import BadRequest, UnsupportedContentType
from ...interface import Request, Response

CORS = ("access-control-allow-origin", "*")


class MalformedJson(BadRequest):
    pass


def arguments(request: Request, names: frozenset[str], dialect: Dialect) -> dict[str, Any]:
    """Build the predictor's arguments in `names`. The body is parsed only if `payload` is one."""
    found: dict[str, Any] = {"batch_id": None}
    if "payload" in names:
        found["payload"] = _payload(request, dialect)
    if "query_params" in names:
        found["query_params"] = QueryParams(request.query)
    if "headers" in names:
        found["headers"] = Headers(request.headers)
    return found


def _payload(request: Request, dialect: Dialect) -> Any:
    kind = media.essence(request.content_type)
    if dialect.always_json or kind.startswith(media.JSON):
        try:
            return text.read_json(request.body, request.content_type)
        except BadRequest as error:
            raise MalformedJson(error.message) from None
    if forms.is_form(kind):
        return forms.read(request)
    if kind.startswith("text/plain") and dialect.text_payloads is None:
        raise UnsupportedContentType(
            "Cortex passed text/plain as bytes before 0.25 and as str since, and the YAML fits "
            'both. Set `cortex.release` in the model\'s args, such as "0.25".'
        )
    if kind.startswith("text/plain") and dialect.text_payloads:
        return text.decode(request.body, request.content_type)
    return request.body


def reply(result: Any, dialect: Dialect) -> Response:
    if isinstance(result, responses.Response):
        return _from_starlette(result)
    if isinstance(result, bytes):
        return Response(result, media.OCTET_STREAM, headers=[CORS])
    if isinstance(result, str) and dialect.raw_replies:
        return Response(result.encode(), "text/plain; charset=utf-8", headers=[CORS])
    if dialect.json_tricks:
        import json_tricks  # It is installed only for the Cortex releases that used it.

        written: Any = json_tricks.dumps(result, primitives=True, allow_nan=True)
        return Response(written.encode(), media.JSON, headers=[CORS])
    return Response(text.write_json(result).encode(), media.JSON, headers=[CORS])


def _from_starlette(built: responses.Response) -> Response:
    headers = built.headers.items()
    response = Response(b"", built.headers.get("content-type"), built.status_code, headers)
    if CORS[0] not in built.headers:
        response.headers.append(CORS)
    if isinstance(built, responses.StreamingResponse):
        response.chunks = _chunks(built.body_iterator)
    elif isinstance(built, responses.FileResponse):
        response.body = Path(built.path).read_bytes()
    else:
        response.body = bytes(built.body)
    if background := built.background:
        task: Callable[[], Any] = background
        response.afterwards = [lambda: asyncio.run(task())]
    return response


def _chunks(stream: AsyncIterable[Any]) -> Iterator[bytes]:
    iterator = stream.__aiter__()

    async def next_chunk() -> Any:
        return await iterator.__anext__()

    with closing(asyncio.new_event_loop()) as loop, suppress(StopAsyncIteration):
        try:
            while True:
                yield text.as_bytes(loop.run_until_complete(next_chunk()))
        finally:
            loop.run_until_complete(loop.shutdown_asyncgens())
