"""Converts a request body as the container's nginx did before passing it to TensorFlow Serving."""

from __future__ import annotations

import json
import re
from typing import Any

from ...codecs import limits, media, tables, text
from ...errors import BadRequest, UnsupportedContentType

_JSON_TYPES = (media.JSON, media.JSON_LINES, "application/jsons")
_REQUEST_KEYS = {"instances", "inputs", "examples"}
_NUMBER = re.compile(r"\s*-?(0|[1-9][0-9]{0,400})(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*")
_SPACE = re.compile(r"\s*")


def to_request(body: bytes, content_type: str | None) -> Any:
    kind = media.essence(content_type)
    if kind == media.CSV:
        return {"instances": _from_csv(body, content_type)}
    if kind not in _JSON_TYPES:
        raise UnsupportedContentType(f"Unsupported Media Type: {content_type or 'Unknown'}")
    first, *others = values = json_values(body, content_type)
    if isinstance(first, dict) and first.keys() & _REQUEST_KEYS:
        if others:  # TensorFlow Serving answered the first request and silently dropped the rest.
            raise BadRequest(
                "The body holds several whole requests. Send one, or one instance a line."
            )
        return first
    is_batch = not others and isinstance(first, list) and first and isinstance(first[0], list)
    return {"instances": first if is_batch else values}


def json_values(body: text.Body, content_type: str | None = None) -> list[Any]:
    content, decoder = text.decode(body, content_type).strip(), json.JSONDecoder()
    if not content:
        raise BadRequest("JSON Parse error: The document is empty")
    limits.require_values(content, ",[{:\n")
    found, offset = [], 0
    try:
        while offset < len(content):
            value, end = decoder.raw_decode(content, offset)
            offset = _SPACE.match(content, end).end()  # pyright: ignore[reportOptionalMemberAccess]
            # Require white space after a scalar, or "1-2" and "01" would each parse as two numbers.
            if offset == end < len(content) and not isinstance(value, (list, dict)):
                raise json.JSONDecodeError("Extra data", content, end)
            found.append(value)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"JSON Parse error: {error}") from None
    return found


def _from_csv(body: bytes, content_type: str | None) -> list[Any]:
    table = tables.rows(body, content_type, others="")
    tables.require_even(table)
    rows = [list(map(_cell, cells)) for _, cells in table]
    return rows if len(rows[0]) > 1 else [row[0] for row in rows]


def _cell(cell: str) -> Any:
    """Return the cell as a number if it is a valid JSON number, and otherwise as a string."""
    return json.loads(cell.strip()) if _NUMBER.fullmatch(cell) else cell
