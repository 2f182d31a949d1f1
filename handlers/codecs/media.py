"""Content-Type and Accept headers."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from ..errors import NotAcceptable, UnsupportedContentType

JSON = "application/json"
CSV = "text/csv"
NPY = "application/x-npy"
NPZ = "application/x-npz"
OCTET_STREAM = "application/octet-stream"
FORM = "application/x-www-form-urlencoded"

_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+*-]+(\s*;.*)?", re.ASCII)


def essence(header: str | None) -> str:
    """The type without parameters, in lower case."""
    return (header or "").partition(";")[0].strip().lower()


@lru_cache(256)
def charset(header: str | None) -> str | None:
    found = re.search(r';\s*charset\s*=\s*"?([\w.:-]+)', header or "", re.IGNORECASE)
    return found[1] if found else None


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
    """The supported type that the caller likes best. Among wildcards the first supported wins."""
    ranges = _ranges(accept or "*/*")
    refused = {pattern for pattern, weight in ranges if weight == 0}
    for pattern, weight in ranges:
        for candidate in supported:
            matches = pattern in (candidate, "*/*", f"{candidate.partition('/')[0]}/*")
            if matches and weight > 0 and candidate not in refused:
                return candidate
    raise NotAcceptable(
        f"Accept type {accept} is not supported by this framework. "
        f"Set Accept to one of: {', '.join(supported)}."
    )


def label(accept: str, fallback: str) -> str:
    """A Content-Type for a body that user code wrote in answer to `accept`."""
    if not re.search(r"[,*]|;\s*q=", accept):
        return accept
    return next((name for name, weight in _ranges(accept) if weight and "*" not in name), fallback)


@lru_cache(256)
def _ranges(accept: str) -> list[tuple[str, float]]:
    """The entries of an Accept header, best first; equal weights keep their order."""
    ranges = []
    for entry in re.sub(r'"[^"]*"', "", accept).split(","):
        weight = re.search(r";\s*q\s*=\s*(\d*\.?\d+)", entry, re.IGNORECASE)
        if name := essence(entry):
            ranges.append(("*/*" if name == "*" else name, float(weight[1]) if weight else 1))
    return sorted(ranges, key=lambda entry: (-entry[1], entry[0].count("*")))
