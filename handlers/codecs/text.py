"""Text and JSON."""

import codecs
import datetime
import json
from typing import Any

from .. import media
from ..errors import BadRequest
from . import floats

Body = bytes | bytearray | str


def decode(body: Body, content_type: str | None = None) -> str:
    """The body as text, by its byte order mark, else its declared charset, else as UTF-8."""
    if isinstance(body, str):
        return body.removeprefix("\ufeff")
    encoding = media.charset(content_type) or "utf-8"
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        return body.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise BadRequest(f"The charset {encoding!r} is unknown. Send UTF-8.") from None
    except UnicodeError as error:
        raise BadRequest(
            f"The body is not {encoding} text ({error}). Send UTF-8, or name the charset "
            "in Content-Type."
        ) from None


def require_content(body: Body) -> None:
    if not body or body.isspace():
        raise BadRequest("The request body is empty.")


def read_json(body: Body, content_type: str | None = None) -> Any:
    text = decode(body, content_type)
    require_content(text)
    try:
        return json.loads(text)
    except RecursionError:
        raise BadRequest("The JSON is nested too deeply: the limit is about 900 levels.") from None
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None


def plain(value: Any) -> Any:
    """`json.dumps`'s fallback, which reaches tensors and numpy values at any depth."""
    if hasattr(value, "asnumpy"):
        value = value.asnumpy()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


def write_json(value: Any, indent: int | None = None) -> str:
    encoder = json.JSONEncoder(indent=indent, default=plain)
    return floats.encode(value, encoder) if indent is None else encoder.encode(value)


def as_bytes(value: Any) -> bytes:
    """What Multi Model Server sends for a handler's result."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return (value if isinstance(value, str) else write_json(value, indent=2)).encode()
