"""Checks access to a model's own route against the ingress's `keys`, which may change."""

import asyncio
import logging
import time

from starlette.types import Scope

from ...configs import ConfigError
from ...configs.keys import Key, Right
from ...handlers import Request
from ...handlers.errors import Forbidden
from ..cluster import keys as published
from ..protocols.access import Access, Network
from ..requests.background import spawn
from ..requests.rights import Rights

log = logging.getLogger("rehost")

_FRESH_S, _ANSWER_S = 5, 1


class ModelAccess:
    def __init__(self, name: str, network: Network, keys: dict[str, Key]) -> None:
        self._name, self._network = name, network
        self._use(keys)
        self._asked_at = time.monotonic()
        self._asking: asyncio.Task[None] | None = None

    async def rights(self, request: Request, scope: Scope, in_path: bytes | None) -> Rights:
        if time.monotonic() - self._asked_at > _FRESH_S and not self._asking:
            self._asked_at, self._asking = time.monotonic(), spawn(self._refresh())
        # Wait only briefly, so that the last known keys apply while the head node is down.
        if self._asking and (left_s := self._asked_at + _ANSWER_S - time.monotonic()) > 0:
            await asyncio.wait([self._asking], timeout=left_s)
        return self._access.check(request, scope.get("client"), in_path)

    def require(self, rights: Rights, right: Right) -> None:
        rights.require(right)
        if not rights.covers(self._name):
            raise Forbidden(f"This model is not among the `names` of the key {rights.key}.")

    async def _refresh(self) -> None:
        try:
            if (keys := await asyncio.to_thread(published.learn)) != self._keys:
                self._use(keys)
        except Exception as error:
            log.warning("The ingress's keys cannot be read, so the last ones hold: %s", error)
        finally:
            self._asking = None

    def _use(self, keys: dict[str, Key]) -> None:
        self._keys = keys
        try:
            self._access = Access(self._network, keys)
        except ConfigError as error:  # The model still answers through the ingress.
            log.warning("This model's own route refuses all of the ingress's `keys`: %s", error)
            self._access = Access(self._network, {}, needs_key=True)
