"""Who may call: anyone with the key or, where there is none, only Ray's own machines."""

import hmac
import ipaddress
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from ...handlers import Request, secrets
from ...handlers.errors import Forbidden, Unauthorized

KEY_VARIABLE, ANONYMOUS_VARIABLE = "REHOST_API_KEY", "REHOST_ALLOW_ANONYMOUS"
CALLER_HEADER = "x-rehost-caller"  # HAProxy adds its caller's address, after any that was sent.

_ADVICE = (
    f"Set {KEY_VARIABLE} before Ray starts, and send it as `Authorization: Bearer KEY`; or set "
    f"{ANONYMOUS_VARIABLE}=1 to serve anyone who can reach the port."
)
_ADDRESS_CACHE_S = 10


@dataclass(frozen=True)
class Network:
    """How requests reach this process."""

    own_addresses: Callable[[], Collection[str]]  # of this machine and the cluster's other nodes
    proxy_names_caller: bool = False  # in `CALLER_HEADER`
    proxy_hides_caller: bool = False  # Other machines' requests then look like local ones.


class Access:
    def __init__(self, network: Network) -> None:
        self._key, self._network = os.environ.get(KEY_VARIABLE, ""), network
        self._is_open = os.environ.get(ANONYMOUS_VARIABLE) == "1"
        self._own: Collection[str] = ()
        self._asked_at = -float("inf")
        secrets.register([self._key])

    def check(self, request: Request, peer: tuple[str, int] | None) -> bool:
        """Refuses a caller who may not call, and removes the key so that no script sees it.

        Returns whether a caller of the control routes is anonymous: without a key, and from afar.
        """
        named = request.headers.pop(CALLER_HEADER, None)
        if self._key:
            self._require_key(request)
        elif not self._is_open:
            self._require_local(peer, named, request.headers.get("x-forwarded-for"))
        elif request.path.startswith("/control/"):
            try:
                self._require_local(peer, named, request.headers.get("x-forwarded-for"))
            except Forbidden:
                return True
        return False

    def _require_key(self, request: Request) -> None:
        scheme, _, bearer = request.headers.pop("authorization", "").partition(" ")
        session_token = request.headers.pop("x-amz-security-token", "")
        offered = bearer.strip() if scheme.lower() == "bearer" else session_token
        if not hmac.compare_digest(offered.encode("latin-1"), self._key.encode()):
            raise Unauthorized(
                "The API key is missing or wrong. Send `Authorization: Bearer KEY`, or with "
                "boto3 pass it as aws_session_token."
            )

    def _require_local(
        self, peer: tuple[str, int] | None, named: str | None, forwarded: str | None
    ) -> None:
        if self._network.proxy_hides_caller:
            raise Forbidden(
                "This server has no key, and HAProxy does not tell it who is calling. To serve "
                "this machine, copy RAY_SERVE_HAPROXY_RETRY_ON from rehost's serve_config.yaml. "
                + _ADVICE
            )
        # Each proxy appends its caller. All must be local, so a forged header cannot grant access.
        chains = [
            peer[0] if peer else "",
            forwarded,
            named if self._network.proxy_names_caller else None,
        ]
        last = (chain.rpartition(",")[2].strip() for chain in chains if chain is not None)
        if not all(map(self._is_own, last)):
            raise Forbidden(f"This server has no key, so it serves only its own machine. {_ADVICE}")

    def _is_own(self, address: str) -> bool:
        if is_loopback(address):
            return True
        # The cluster's addresses change, but are cached so that refusals cost no calls to Ray.
        if time.monotonic() - self._asked_at > _ADDRESS_CACHE_S:
            self._own, self._asked_at = self._network.own_addresses(), time.monotonic()
        return address.removeprefix("::ffff:") in self._own


@lru_cache(256)
def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    return host == "localhost"


def is_closed() -> bool:
    """Whether other machines are refused because the server has no key."""
    return not os.environ.get(KEY_VARIABLE) and os.environ.get(ANONYMOUS_VARIABLE) != "1"
