"""Reads what a request says about its caller: a key, and the region of an AWS signature."""

import re
from urllib.parse import unquote, unquote_to_bytes

from starlette.types import Scope

from ...configs.keys import KEY_ROUTE
from ...handlers import Request

_START = f"{KEY_ROUTE}/"
_SIGNED = re.compile(r"AWS4-[\w-]+ Credential=[^,\s]{0,256}?/[0-9]{8}/([a-z0-9-]{1,32})/")


def take_from_path(request: Request, scope: Scope) -> bytes | None:
    """Removes /key/KEY from the start of the path, and returns the key if it was there."""
    if not request.path.startswith(_START):
        return None
    # Only the raw path distinguishes a slash in the key, %2F, from the slash that ends the key.
    key, _, rest = scope["raw_path"].partition(_START.encode())[2].partition(b"/")
    request.path = f"/{unquote(rest)}".rstrip("/")
    # Drop the headers that repeat the key, as Referer or X-Forwarded-Uri may.
    repeated = _START + unquote(key)
    request.headers = {k: v for k, v in request.headers.items() if repeated not in unquote(v)}
    return unquote_to_bytes(key)


def take_from_headers(request: Request) -> bytes:
    """Removes both headers that may hold a key, and returns the key or nothing."""
    scheme, _, bearer = request.headers.pop("authorization", "").partition(" ")
    session_token = request.headers.pop("x-amz-security-token", "")
    return (bearer.strip() if scheme.lower() == "bearer" else session_token).encode("latin-1")


def aws_region(request: Request) -> str | None:
    found = _SIGNED.match(request.headers.get("authorization", ""))
    return found[1] if found else None
