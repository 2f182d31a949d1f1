"""Reads request headers and builds small replies, for the ingress and a model's own route."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request as HttpRequest

from ...handlers import Request, RequestError, Response
from ...handlers.errors import BadRequest

_USABLE_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)


def read_head(incoming: HttpRequest) -> Request:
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


def count(query: Mapping[str, str], name: str) -> int:
    value = query.get(name, "0")
    if not (value.isascii() and value.isdigit() and len(value) < 10):
        raise BadRequest(f"{name} must be a whole number.")
    return int(value)


def json_response(value: Any) -> Response:
    return Response(json.dumps(value, indent=2).encode() + b"\n", "application/json")


def compact_json_response(value: Any) -> Response:
    """Encode JSON without indentation, which would make long series several times larger."""
    return Response(json.dumps(value, separators=(",", ":")).encode(), "application/json")


def error_response(error: RequestError, request_id: str) -> Response:
    """Render rehost's own error, which is the same for every contract, by ingress or own route."""
    response = Response.of_error(error, request_id)
    if error.status == 401:
        response.headers.append(("www-authenticate", "Bearer"))
    return response


def raw_headers(response: Response, request_id: str) -> list[tuple[bytes, bytes]]:
    headers = [*response.headers, ("x-amzn-requestid", request_id)]
    if response.content_type:
        headers.append(("content-type", response.content_type))
    return [(name.lower().encode(), _header_bytes(value)) for name, value in headers]


def _header_bytes(value: str) -> bytes:
    # Latin-1 first, so that a header echoed from the request keeps its bytes.
    try:
        return value.strip(" \t").encode("latin-1")
    except UnicodeEncodeError:
        return value.strip(" \t").encode(errors="replace")
