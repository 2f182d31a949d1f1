"""URL-encoded and multipart forms, read by Starlette's parsers."""

import re
from collections.abc import AsyncGenerator
from typing import Any

from starlette.datastructures import FormData, Headers
from starlette.formparsers import FormParser, MultiPartException, MultiPartParser

from .. import media
from ..errors import BadRequest
from ..interface import Request


class _InMemoryParser(MultiPartParser):
    # A spooled upload would need an event loop, and the body is in memory already.
    spool_max_size = 0


def is_form(content_type: str | None) -> bool:
    return media.essence(content_type).startswith(("multipart/form", media.FORM))


def looks_url_encoded(body: bytes) -> bool:
    return re.match(rb"[\w.%+-]+=", body) is not None


def read(request: Request) -> FormData:
    async def stream() -> AsyncGenerator[bytes, None]:
        yield request.body
        yield b""

    headers = Headers({"content-type": request.content_type or ""})
    limit = len(request.body) + 1
    parser: Any = (
        FormParser if media.essence(request.content_type) == media.FORM else _InMemoryParser
    )
    parsing = parser(headers, stream(), max_part_size=limit).parse()
    try:
        parsing.send(None)  # It never waits, so one step runs it to its end.
    except StopIteration as finished:
        return finished.value
    except (MultiPartException, ValueError) as error:
        raise BadRequest(f"The form cannot be read: {getattr(error, 'message', error)}") from None
    raise RuntimeError("The form parser waited for an event loop.")
