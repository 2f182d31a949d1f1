"""Content-Type and Accept headers."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from email.message import Message
from functools import lru_cache

import mimeparse

from ..errors import NotAcceptable, UnsupportedContentType

JSON = "application/json"
JSON_LINES = "application/jsonlines"
CSV = "text/csv"
RECORDIO = "application/x-recordio-protobuf"
NPY = "application/x-npy"
NPZ = "application/x-npz"
PARQUET = "application/vnd.apache.parquet"
OCTET_STREAM = "application/octet-stream"
FORM = "application/x-www-form-urlencoded"

_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+*-]+(\s*;.*)?", re.ASCII)


def essence(header: str | None) -> str:
    """The type without parameters, in lower case."""
    return (header or "").partition(";")[0].strip().lower()


@lru_cache(256)
def charset(header: str | None) -> str | None:
    headers = Message()
    headers["Content-Type"] = header or ""
    return headers.get_content_charset()


def is_media_type(value: object) -> bool:
    return isinstance(value, str) and _MEDIA_TYPE.fullmatch(value) is not None


def require(header: str | None, supported: Collection[str]) -> str:
    """The request's type, if it is one of `supported`."""
    if (found := essence(header)) in supported:
        return found
    problem = f"Content type {found} is not supported by this framework."
    if not found:
        problem = "The request has no Content-Type."
    elif found == FORM:
        problem += " It is what curl sends when no type is given."
    raise UnsupportedContentType(f"{problem} Set Content-Type to one of: {', '.join(supported)}.")


def choose(accept: str | None, supported: Sequence[str]) -> str:
    """Return the supported type that Accept prefers. A wildcard picks the first of `supported`."""
    if chosen := _best(accept or "*/*", tuple(supported)):
        return chosen
    raise NotAcceptable(
        f"Accept type {accept} is not supported by this framework. "
        f"Set Accept to one of: {', '.join(supported)}."
    )


def label(accept: str, fallback: str) -> str:
    """A Content-Type for a body that user code wrote in answer to `accept`."""
    if not re.search(r"[,*]|;\s*q=", accept):
        return accept
    named = (essence(entry) for entry in accept.split(","))
    return _best(accept, tuple(kind for kind in named if kind and "*" not in kind)) or fallback


@lru_cache(256)
def _best(accept: str, offered: tuple[str, ...]) -> str | None:
    accept = accept.lower()
    # On a tie the toolkits chose the type that comes first in the header. mimeparse chooses the
    # last one offered, so offer them in reverse header order.
    ordered = sorted(offered, key=accept.find)[::-1]
    with suppress(mimeparse.MimeTypeParseException):
        return mimeparse.best_match(ordered, accept) if offered else None
