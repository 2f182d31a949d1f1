"""A lock for an S3 prefix, which expires if its holder is killed."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from contextlib import suppress

from ..errors import InUse, Outage, SourceError
from .place import Lock, Place

RENEW_S = 2.0
_MAX_OUTAGE_S = 600


class Lease(Lock):
    """An S3 object that its holder keeps renewing with conditional writes.

    A contender takes it over after seeing the same version for `expiry_s`, so no two machines'
    clocks are compared. The holder releases it by emptying it, which needs no permission to delete.
    """

    def __init__(self, place: Place, key: str, expiry_s: float) -> None:
        self._place, self._key, self._expiry_s = place, key, expiry_s
        self._address, self._id = place.address(key), os.urandom(8).hex()
        self._etag: str | None = None
        self._first_seen_at = self._renewed_at = 0.0
        self._ended = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self) -> None:
        if self._first_seen_at or not self._renew():
            self._take_over()
        self._renewing.start()

    def check(self) -> None:
        if self._ended.is_set():
            raise InUse(self._address)
        # Within half of the expiry, no contender can have taken the lease.
        if (age_s := time.monotonic() - self._renewed_at) >= self._expiry_s / 2:
            kind = Outage if age_s < _MAX_OUTAGE_S else SourceError
            raise kind(f"The lock {self._address} cannot be renewed. Try again once S3 answers.")

    def release(self) -> None:
        self._ended.set()
        if self._renewing.is_alive():
            self._renewing.join(self._expiry_s)  # After that long, the lease has expired anyway.

    def _take_over(self) -> None:
        etag, holder = self._current()
        was_renewed = bool(self._first_seen_at) and etag != self._etag
        if was_renewed or not self._first_seen_at:
            self._first_seen_at = time.monotonic()
        self._etag = etag
        has_expired = time.monotonic() - self._first_seen_at >= self._expiry_s
        if holder and holder.get("id") != self._id and not has_expired:
            raise InUse(self._address, holder.get("holder", ""), may_expire=not was_renewed)
        if not self._renew():
            raise InUse(self._address)

    def _keep_renewing(self) -> None:
        while not self._ended.wait(RENEW_S):
            # Until a renewal succeeds, `check` guards the holder's writes.
            with suppress(SourceError):
                if not self._renew():
                    self._ended.set()
                    return
        with suppress(SourceError):
            self._place.swap(self._key, b"", self._etag)

    def _renew(self) -> bool:
        began, this = time.monotonic(), f"process {os.getpid()} on {socket.gethostname()}"
        content = json.dumps({"id": self._id, "holder": this, "renewal": began})
        if etag := self._place.swap(self._key, content.encode(), self._etag):
            self._etag, self._renewed_at = etag, began
            return True
        # An earlier write of this holder may have taken effect although its reply was lost.
        etag, holder = self._current()
        if holder.get("id") != self._id:
            return False
        self._etag = etag
        return self._renew()

    def _current(self) -> tuple[str | None, dict[str, str]]:
        """Return the lease's ETag and content.

        The ETag is read first, so the content is never older than the ETag.
        """
        if not (found := self._place.find(self._key)):
            return None, {}
        try:
            return found.etag, dict(json.loads(self._place.read(self._key) or "{}"))
        except (TypeError, ValueError):
            raise SourceError(f"{self._address} is not a lock of rehost's. Remove it.") from None
