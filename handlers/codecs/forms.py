"""URL-encoded and multipart forms, read by Starlette's parsers."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import parse_qsl

from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData, Headers
from starlette.formparsers import FormParser, MultiPartException, MultiPartParser

from ..errors import BadRequest
from ..interface import Request
from . import media


class _InMemoryParser(MultiPartParser):
    # Never spool an upload to disk: that needs an event loop, and the body is in memory already.
    # Starlette's releases for Python 3.8 use the name `max_file_size`.
    spool_max_size = max_file_size = 0


class _FileParser(_InMemoryParser):
    """Treats every part as a file, so that Starlette does not decode its bytes as text."""

    def on_headers_finished(self) -> None:
        part: Any = self._current_part
        if b"filename" not in parse_options_header(part.content_disposition)[1]:
            part.content_disposition = (part.content_disposition or b"") + b'; filename="-"'
            part.item_headers = []  # The original servers give a content type only to real files.
        super().on_headers_finished()


def is_form(content_type: str | None) -> bool:
    return media.essence(content_type).startswith(("multipart/form", media.FORM))


def looks_url_encoded(body: bytes) -> bool:
    return re.match(rb"[\w.%+-]+=", body) is not None


def raw_fields(request: Request) -> dict[str, tuple[bytes, str | None]]:
    """Return each field's raw bytes and content type. `read` would decode the fields as text."""
    if media.essence(request.content_type) == media.FORM:
        pairs = parse_qsl(request.body.decode("latin-1"), True, encoding="latin-1")
        return {
            name.encode("latin-1").decode(errors="replace"): (value.encode("latin-1"), None)
            for name, value in pairs
        }
    return {
        name: (value.file.read(), value.content_type)
        for name, value in read(request, _FileParser).items()
        if not isinstance(value, str)
    }


def read(request: Request, multipart: type[MultiPartParser] = _InMemoryParser) -> FormData:
    async def stream() -> AsyncGenerator[bytes, None]:
        yield request.body
        yield b""

    headers = Headers({"content-type": request.content_type or ""})
    is_url_encoded = media.essence(request.content_type) == media.FORM
    parser: Any = (FormParser if is_url_encoded else multipart)(headers, stream())
    parser.max_part_size = len(request.body) + 1
    parsing = parser.parse()
    try:
        # The parser never awaits I/O, so one step runs the coroutine to its end.
        parsing.send(None)
    except StopIteration as finished:
        return finished.value
    except (MultiPartException, ValueError) as error:
        raise BadRequest(f"The form cannot be read: {getattr(error, 'message', error)}") from None
    raise RuntimeError("The form parser waited for an event loop.")
