"""HTTP in and out, the same on the ingress and on a model's own route."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from starlette import requests, responses

from ..handlers import Request, Response
from ..handlers.answering import End, Head, Part
from ..handlers.errors import TooLarge
from .reply import Reply

Incoming = requests.Request
Outgoing = responses.Response

_USABLE_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)


class StreamBroken(Exception):
    """A reply failed after its status was sent. Raising it cuts the connection."""

    def __init__(self, end: End) -> None:
        super().__init__(end.error)
        self.timed_out = end.timed_out


@dataclass(slots=True)
class Answer:
    response: Response
    rest: AsyncIterator[bytes] | None = None


def read_head(incoming: Incoming) -> Request:
    """The request without its body, and with its path below the application's route."""
    scope = incoming.scope
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    given = headers.get("x-request-id", "")
    return Request(
        headers=headers,
        id=given if _USABLE_ID.fullmatch(given) else os.urandom(12).hex(),
        method=scope["method"],
        path=scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")).rstrip("/"),
        query=scope["query_string"].decode("latin-1"),
    )


async def read_body(incoming: Incoming, max_mb: float) -> bytes:
    limit = max_mb * 2**20
    declared = incoming.headers.get("content-length", "")
    pieces, size = [], 0
    if not (declared.isdigit() and int(declared) > limit):
        async for piece in incoming.stream():
            size += len(piece)
            if size > limit:
                break
            if piece:
                pieces.append(piece)
        else:
            return b"".join(pieces)
    raise TooLarge(f"The body is larger than max_body_mb ({max_mb:g} MB). Send less, or raise it.")


async def exchange(request: Request, submit: Callable[[Reply], None]) -> Answer:
    """Submits the request and waits for the start of its answer. A caller that leaves drops it."""
    parts: asyncio.Queue[Part] = asyncio.Queue()
    reply = Reply(request, parts.put_nowait)
    try:
        submit(reply)
        first = await parts.get()
    except BaseException:
        reply.abandon()
        raise
    if isinstance(first, Head):
        return Answer(first.response, _rest(first.response.body, parts, reply))
    assert isinstance(first, Response)
    return Answer(first)


async def _rest(start: bytes, parts: asyncio.Queue[Part], reply: Reply) -> AsyncIterator[bytes]:
    try:
        part: Part = start
        while isinstance(part, bytes):
            if part:
                yield part
            part = await parts.get()
        if isinstance(part, End) and part.error:
            raise StreamBroken(part)
    finally:
        reply.abandon()


def json_answer(value: Any, status: int = 200) -> Answer:
    return Answer(
        Response(json.dumps(value, indent=2).encode() + b"\n", "application/json", status)
    )


def outgoing(answer: Answer, request_id: str) -> Outgoing:
    response = answer.response
    if answer.rest:
        result: Outgoing = responses.StreamingResponse(answer.rest, response.status)
    else:
        result = Outgoing(response.body, response.status)
    headers = [*response.headers, ("x-amzn-requestid", request_id)]
    if response.content_type:
        headers.append(("content-type", response.content_type))
    result.raw_headers += [(name.lower().encode(), _header_bytes(value)) for name, value in headers]
    return result


def _header_bytes(value: str) -> bytes:
    # Latin-1 first, so that a header echoed from the request keeps its bytes.
    try:
        return value.strip(" \t").encode("latin-1")
    except UnicodeEncodeError:
        return value.strip(" \t").encode(errors="replace")
