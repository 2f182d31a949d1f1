"""Text and JSON."""

from __future__ import annotations

import datetime
import json
from typing import Any, Union

from ...sources.compat import removeprefix
from ..errors import BadRequest
from . import limits, media

Body = Union[bytes, bytearray, str]

_SEND_UTF_8 = (
    "Send UTF-8 that is not compressed with gzip, or name the encoding in Content-Type, as in "
    "`charset=utf-16` or `charset=windows-1252`."
)


def decode(body: Body, content_type: str | None = None) -> str:
    """The body as text, in its declared charset or else UTF-8, without a byte-order mark."""
    charset = media.charset(content_type) or "utf-8"
    try:
        content = body if isinstance(body, str) else body.decode(charset)
    except (LookupError, ValueError) as error:
        raise BadRequest(f"The body is not {charset} text ({error}). {_SEND_UTF_8}") from None
    if "\0" in content[:2]:  # Without a byte-order mark, UTF-16 can also be valid UTF-8.
        raise BadRequest(f"The body holds zero bytes, as UTF-16 text does. {_SEND_UTF_8}")
    return removeprefix(content, "\ufeff")


def require_content(body: Body) -> None:
    if not body or body.isspace():
        raise BadRequest("The request body is empty.")


def read_json(body: Body, content_type: str | None = None) -> Any:
    text = decode(body, content_type)
    require_content(text)
    limits.require_values(text, ",[{:")
    try:
        return json.loads(text)
    except RecursionError:
        raise BadRequest("The JSON is nested too deeply: the limit is about 900 levels.") from None
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None


def plain(value: Any) -> Any:
    """The `default` for `json.dumps`, which converts tensors, numpy values and dates."""
    if hasattr(value, "asnumpy"):
        value = value.asnumpy()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


def write_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=plain)


def as_bytes(value: Any) -> bytes:
    """Encode a handler's result as Multi Model Server does."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    return (value if isinstance(value, str) else write_json(value, indent=2)).encode()
