"""Detects cross-site requests: those that a page of another site made a browser send.

Through a browser on the server's machine, such a page would get the rights of a local caller.
"""

import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from ...handlers import Request

# This gives a model's HTML reply its own origin, so it cannot reach the console or its key.
SANDBOX = "content-security-policy", "sandbox allow-scripts allow-forms allow-downloads"


def is_from_another_site(request: Request) -> bool:
    headers = request.headers
    # A browser sends Origin with every request but a GET, and always sends Accept-Language. Node's
    # `fetch` sends "*" there.
    is_reading = request.method in ("GET", "HEAD") and headers.get("accept-language", "*") != "*"
    if not (is_reading or "origin" in headers or "sec-fetch-site" in headers):
        return False
    try:
        return _is_foreign(headers)
    except ValueError:
        return True


def _is_foreign(headers: Mapping[str, str]) -> bool:
    host = headers.get("host", "").lower()
    # DNS rebinding: a site can point its own name at this machine, and so become same-origin.
    if not _cannot_be_rebound(name := urlsplit(f"//{host}").hostname or ""):
        return True
    if site := headers.get("sec-fetch-site"):  # Browsers send this only over HTTPS or to loopback.
        return site not in ("same-origin", "none")
    if page := headers.get("origin") or headers.get("referer"):
        return urlsplit(page.lower()).netloc != host
    # A site can suppress the Referer of a GET. That is ruled out only on loopback, where a browser
    # would have sent Sec-Fetch-Site.
    return name not in ("localhost", "127.0.0.1", "::1")


def _cannot_be_rebound(name: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return f".{name}".endswith(".localhost") or name == socket.gethostname().lower()
