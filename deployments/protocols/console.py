"""Serves the console's files. They hold no data and need no key: the page asks for one."""

import asyncio
import gzip
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ...handlers import Request, Response
from ...handlers.errors import NotFound
from .caller import Caller
from .models import Router
from .routing import Protocol, Route

ROUTE = "/ui"

_PAGE, _CHARTS = "index.html", "plotly.min.js"
_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS = [
    # Allow inline styles for the chart library, but no other scripts, and no framing by any site.
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cache-control", "no-cache"),
    ("vary", "accept-encoding"),
]


class ConsoleApi(Protocol):
    def __init__(self, router: Router) -> None:
        self._router = router
        self.routes = [
            Route("GET", ROUTE, self._file, {200: "The console"}, right=None),
            Route(
                "GET",
                ROUTE + "/{file}",
                self._file,
                {200: "The file", 404: "No such file"},
                right=None,
            ),
        ]

    def serves(self, method: str, path: str) -> bool:
        """Return whether the console serves this request. An endpoint with the same route wins."""
        if not (path.startswith(ROUTE) and method in ("GET", "HEAD")):
            return False
        prefixes = {each.route_prefix for each in self._router.endpoints.values()}
        return ROUTE in (path, path.rpartition("/")[0]) and not prefixes & {ROUTE, path}

    async def _file(self, caller: Caller, request: Request, name: str = _PAGE) -> Response:
        """Give the console, or one of its files."""
        if not (path := _files().get(name)):
            raise NotFound(f"The console has no file {name[:200]!r}. It is at {ROUTE}.")
        is_zipped = "gzip" in request.headers.get("accept-encoding", "")
        body, tag = await asyncio.to_thread(_read, path, is_zipped)
        headers = [*_HEADERS, ("etag", tag), *[("content-encoding", "gzip")] * is_zipped]
        status = 304 if request.headers.get("if-none-match") == tag else 200
        return Response(body, _TYPES[path.suffix], status, headers)


@cache
def _files() -> dict[str, Path]:
    own = (Path(__file__).parents[1] / "console").iterdir()
    found = {each.name: each for each in own if each.suffix in _TYPES}
    # Find plotly's script without importing the package.
    if (plotly := find_spec("plotly")) and plotly.origin:
        found[_CHARTS] = Path(plotly.origin).with_name("package_data") / _CHARTS
    return found


@cache
def _read(path: Path, is_zipped: bool) -> tuple[bytes, str]:
    body = gzip.compress(path.read_bytes(), 6, mtime=0) if is_zipped else path.read_bytes()
    return body, f'"{hashlib.sha256(body).hexdigest()[:32]}"'
