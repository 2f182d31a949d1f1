"""HTTP calls that send exactly the headers they are given."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

import urllib3

from ..handlers import secrets
from .output import Unable


@dataclass(frozen=True)
class Reply:
    status: int  # 0 if no reply came, and then the body says why
    content_type: str | None
    body: bytes
    seconds: float = 0


class Client:
    def __init__(self, timeout_s: float, connections: int = 1, with_key: bool = True) -> None:
        self._pool = urllib3.PoolManager(maxsize=connections, retries=False, timeout=timeout_s)
        key = os.environ.get("REHOST_API_KEY") if with_key else None
        secrets.register([key or ""])
        self._headers = {"authorization": f"Bearer {key}"} if key else {}

    def send(
        self,
        url: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        method: str | None = None,
    ) -> Reply:
        """By default a POST if there is a body, else a GET."""
        if not url.startswith(("http://", "https://")):
            raise Unable(f"{url} is not a URL. Start it with http:// or https://.")
        method, started = method or ("GET" if body is None else "POST"), time.perf_counter()
        try:
            reply = self._pool.request(
                method, url, body=body, headers={**(headers or {}), **self._headers}
            )
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            return Reply(0, None, str(error).rpartition("): ")[2].encode())
        seconds = time.perf_counter() - started
        return Reply(reply.status, reply.headers.get("content-type"), reply.data, seconds)


def require_reached(reply: Reply, url: str) -> None:
    if not reply.status:
        raise Unable(f"{url} does not answer ({reply.body.decode()}). Is the server running?")
    if reply.status == 403 and b"REHOST_ALLOW_ANONYMOUS" in reply.body:
        raise Unable(
            f"{url} has no key, and so serves only its own machine. Set REHOST_API_KEY on both."
        )
    if reply.status == 401:
        raise Unable(f"{url} refused the API key. Set REHOST_API_KEY to your key for it.")
