"""Who may call: anyone with a key or, where there is none, only Ray's own machines."""

import ipaddress
import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256

from starlette.requests import Request as HttpRequest

from ...configs.keys import API_KEY_VARIABLE, Key, read_values
from ...handlers import Request, secrets
from ...handlers.errors import Forbidden, Unauthorized
from ..requests.rights import Rights
from . import browsers, credentials

ANONYMOUS_VARIABLE = "REHOST_ALLOW_ANONYMOUS"
CALLER_HEADER = "x-rehost-caller"  # HAProxy appends the caller's address to this header.

_ADVICE = (
    f"Set {API_KEY_VARIABLE} before Ray starts, and send it as `Authorization: Bearer KEY`; or "
    f"set {ANONYMOUS_VARIABLE}=1 to serve anyone who can reach the port."
)
_ADDRESS_CACHE_S, _LONGEST_ADDRESS = 10, 64
_LOCAL, _ANONYMOUS = Rights(), Rights(is_anonymous=True)

Peer = tuple[str, int] | None


@dataclass(frozen=True)
class Network:
    """How requests reach this process."""

    # The addresses of this machine and of the other nodes.
    own_addresses: Callable[[], Collection[str]]
    proxy_names_caller: bool = False  # whether the proxy sets `CALLER_HEADER`
    proxy_hides_caller: bool = False  # whether remote requests look like local ones
    proxy_logs_paths: bool = False


class Access:
    def __init__(self, network: Network, keys: Mapping[str, Key], needs_key: bool = False) -> None:
        """Raises `ConfigError` if one of `keys` has no usable value on this node."""
        by_value = {
            value: Rights(name, frozenset(keys[name].may), tuple(keys[name].names))
            for name, value in read_values(keys).items()
        }
        if value := os.environ.get(API_KEY_VARIABLE):
            by_value[value] = Rights(API_KEY_VARIABLE)
        secrets.register(by_value)
        # Look keys up by digest, so that the lookup's timing reveals nothing about any key.
        self._rights = {sha256(os.fsencode(k)).digest(): each for k, each in by_value.items()}
        self._network, self._needs_key = network, needs_key or bool(by_value)
        self._is_open = os.environ.get(ANONYMOUS_VARIABLE) == "1"
        self._own: Collection[str] = ()
        self._asked_at = -float("inf")

    def check(self, request: Request, peer: Peer, in_path: bytes | None = None) -> Rights:
        """Refuses a caller who may not call, and removes the key so that no script sees it."""
        named = request.headers.pop(CALLER_HEADER, None)
        if self._needs_key:
            return self._rights_of_key(request, in_path)
        # The caller's address makes no difference here, and checking it may take a call to Ray.
        if self._is_open and not _may_manage(request):
            return _ANONYMOUS
        is_local = self._is_local(peer, named, request.headers.get("x-forwarded-for"))
        # On an open server, another site's page may read like any anonymous caller, but may change
        # nothing.
        is_foreign = browsers.is_from_another_site(request)
        if is_local and not is_foreign:
            return _LOCAL
        if self._is_open and (request.method == "GET" or not is_foreign):
            return _ANONYMOUS
        if is_foreign and (is_local or self._is_open):
            raise Forbidden(
                "This server has no key, so it serves a browser only at localhost, and no page of "
                f"another site. {_ADVICE}"
            )
        if self._network.proxy_hides_caller:
            raise Forbidden(
                "This server has no key, and HAProxy does not tell it who is calling. To serve "
                "this machine, copy RAY_SERVE_HAPROXY_RETRY_ON from rehost's serve_config.yaml. "
                + _ADVICE
            )
        raise Forbidden(f"This server has no key, so it serves only its own machine. {_ADVICE}")

    def address_of(self, incoming: HttpRequest) -> str | None:
        """Return the caller's address as the nearest proxy reports it. It is only for display."""
        names = ["x-forwarded-for", *[CALLER_HEADER] * self._network.proxy_names_caller]
        chains = [chain for name in names for chain in incoming.headers.getlist(name)[-1:]]
        found = chains[0].rpartition(",")[2] if chains else incoming.client and incoming.client.host
        return secrets.hidden(found.strip())[:_LONGEST_ADDRESS] if found else None

    def _rights_of_key(self, request: Request, in_path: bytes | None) -> Rights:
        in_headers = credentials.take_from_headers(request)
        if in_path is not None and self._network.proxy_logs_paths:
            raise Forbidden(
                "This server takes no key in the path, since HAProxy sends each path to syslog. "
                "Copy RAY_SERVE_HAPROXY_RETRY_ON from rehost's serve_config.yaml, or send the key "
                "as `Authorization: Bearer KEY`."
            )
        if rights := self._rights.get(sha256(in_headers if in_path is None else in_path).digest()):
            return rights
        raise Unauthorized(
            "The API key is missing or wrong. Send `Authorization: Bearer KEY`, or start the path "
            "with /key/KEY, where the key is percent-encoded."
        )

    def _is_local(self, peer: Peer, named: str | None, forwarded: str | None) -> bool:
        if self._network.proxy_hides_caller:
            return False
        # Each proxy appends its caller. All must be local, so a forged header cannot grant access.
        chains = [
            peer[0] if peer else "",
            forwarded,
            named if self._network.proxy_names_caller else None,
        ]
        last = (chain.rpartition(",")[2].strip() for chain in chains if chain is not None)
        return all(map(self._is_own, last))

    def _is_own(self, address: str) -> bool:
        if is_loopback(address):
            return True
        # The cluster's addresses change, but are cached so that refusals cost no calls to Ray.
        if time.monotonic() - self._asked_at > _ADDRESS_CACHE_S:
            self._own, self._asked_at = self._network.own_addresses(), time.monotonic()
        return address.removeprefix("::ffff:") in self._own


def _may_manage(request: Request) -> bool:
    """Whether the request may be for a route that changes what is deployed, or reads logs."""
    return (
        request.path.startswith(("/control/", "/torchserve/"))
        or request.path == "/models"
        or request.method == "DELETE"
        or "x-amz-target" in request.headers
    )


@lru_cache(256)
def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    return host == "localhost"


def is_closed() -> bool:
    """Whether other machines are refused because the server has no key."""
    return not os.environ.get(API_KEY_VARIABLE) and os.environ.get(ANONYMOUS_VARIABLE) != "1"
