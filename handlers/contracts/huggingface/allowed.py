"""The files and URLs that a model's `allow_inputs` lets a caller name."""

from __future__ import annotations

import os
import re
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ....configs import Address
from ....sources.compat import is_relative_to
from ...errors import BadRequest, TooLarge
from ...planning.archive import Options

_PORTS = {"http": 80, "https": 443}
_SHOWN = 80


def refusal(name: str) -> BadRequest:
    """Return one error whether or not the file exists, so that callers cannot probe for files."""
    shown = name if len(name) <= _SHOWN else f"{name[:_SHOWN]}..."
    return BadRequest(
        f"{shown!r} is neither data that the model can read, nor a file or URL under its "
        "`allow_inputs`. Send the content itself, or add its folder or URL prefix to that key."
    )


class Allowed(urllib.request.HTTPRedirectHandler):
    def __init__(self, options: Options) -> None:
        self._options = options
        self._prefixes = [each for each in options.allow_inputs if not Address(each).is_local]
        self._folders = [each for each in options.allow_inputs if Address(each).is_local]

    def has(self, name: str) -> bool:
        try:
            if name.startswith(("http://", "https://")):
                return any(_is_below(name, prefix) for prefix in self._prefixes)
            return any(_is_in(name, folder) for folder in self._folders)
        except ValueError:  # A bad port, or a character that no path has.
            return False

    @contextmanager
    def file(self, name: str) -> Iterator[str]:
        """Yield a local path for an allowed file or URL. A URL is downloaded first."""
        if not self.has(name):
            raise refusal(name)
        if not name.startswith(("http://", "https://")):
            yield os.path.realpath(name)
            return
        # The file gets its own folder, since a playlist can make ffmpeg read the files beside it.
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "input")).write_bytes(self._fetched(name))
            yield str(path)

    def content(self, name: str) -> bytes:
        with self.file(name) as path:
            return Path(path).read_bytes()

    def redirect_request(
        self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> Any:
        if not any(_is_below(newurl, prefix) for prefix in self._prefixes):
            fp.close()
            raise BadRequest(
                "The URL redirects to one that is not under the model's `allow_inputs`."
            )
        return urllib.request.Request(newurl, headers=req.headers)

    # urllib follows this status only from Python 3.11 on.
    http_error_308 = urllib.request.HTTPRedirectHandler.http_error_302

    def _fetched(self, url: str) -> bytes:
        limit = int(self._options.max_body_mb * 2**20)
        try:
            request = urllib.request.Request(
                quote(url, safe="%/:?#[]@!$&'()*+,;="), headers={"User-Agent": "rehost"}
            )
            # Use half of `timeout_s`, so that the caller gets this error before the worker is taken
            # for hung.
            seconds = self._options.timeout_s / 2
            with urllib.request.build_opener(self).open(request, timeout=seconds) as reply:
                content = reply.read(limit + 1)
                if len(content) > limit:
                    raise TooLarge("What the URL holds is larger than the model's `max_body_mb`.")
                reply.read()  # It raises if the content was cut short.
        except (OSError, HTTPException, ValueError) as error:
            raise BadRequest(f"The URL cannot be fetched: {error}") from None
        return content


def _is_in(name: str, folder: str) -> bool:
    # Resolving base64 data as a path would take long, so the cheap test comes first.
    return os.path.isfile(name) and is_relative_to(Path(name).resolve(), Path(folder).resolve())


def _is_below(url: str, prefix: str) -> bool:
    given, allowed = urlsplit(url), urlsplit(prefix)
    origins = {(e.scheme, e.hostname, e.port or _PORTS.get(e.scheme)) for e in (given, allowed)}
    if len(origins) > 1 or "@" in given.netloc or re.search(r"[\x00-\x1f]", url):
        return False
    # Servers differ in how often they decode a path, and in what they take for a separator.
    path = given.path
    while path != (decoded := unquote(path)):
        path = decoded
    if re.search(r"[/\\]\.\.([/\\;?#\s\x00]|$)", path):
        return False
    return f"{unquote(given.path)}/".startswith(f"{unquote(allowed.path).rstrip('/')}/")
