"""Bounds the bytes that one process holds for its callers: their bodies, and unread replies."""

import asyncio
import time
from collections.abc import Callable

from ...handlers.errors import Unavailable

# A body above this size counts as large. A caller must also transfer this much to make progress.
BLOCK = 1 << 16
# Large bodies may fill only this share, which leaves room for small ones and for replies.
_LARGE_SHARE = 0.75
# When memory is needed, a caller who has not transferred a block for this long is dropped.
_STALLED_S = 2
_SWEEP_S = 0.1


class Budget:
    def __init__(self, megabytes: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit, self.used, self.clock = megabytes * 2**20, 0, clock
        # For each caller being waited for, a function that drops it.
        self.waiting: dict[Hold, Callable[[], None]] = {}
        self._is_sweeping = False

    def fit_bodies_of(self, megabytes: float) -> None:
        """Raise the limit if needed, so that any body that `max_body_mb` allows can fit."""
        self.limit = max(self.limit, 3 * megabytes * 2**20)

    def wait_for(self, hold: "Hold", seconds: float, drop: Callable[[], None]) -> None:
        """Call `drop` if the caller transfers no block for `seconds`.

        One periodic sweep covers all callers, since a timer for each would cost more.
        """
        self.waiting[hold], hold.moved_at, hold.timeout_s = drop, self.clock(), seconds
        if not self._is_sweeping:
            self._sweep()

    def _sweep(self) -> None:
        now = self.clock()
        for hold, drop in self.waiting.items():
            if now - hold.moved_at > hold.timeout_s:
                drop()
        self._is_sweeping = bool(self.waiting)
        if self._is_sweeping:
            asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)

    def has_room(self, size: int, share: float) -> bool:
        """Return whether `size` bytes fit in this share of the limit.

        If dropping stalled callers makes enough room, drop them, longest stalled first.
        """
        missing = self.used + size - self.limit * share
        if missing <= 0:
            return True
        since = self.clock() - _STALLED_S
        stalled = [hold for hold in self.waiting if hold.size and hold.moved_at < since]
        if sum(hold.size for hold in stalled) < missing:
            return False
        for hold in sorted(stalled, key=lambda hold: hold.moved_at):
            if missing > 0:
                missing -= hold.size
                hold.release()
                self.waiting.pop(hold)()
        return True


class Hold:
    """One request's part of a budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.size = budget, 0
        self.moved_at, self.timeout_s, self._moved = budget.clock(), 0.0, 0

    def take_for_body(self, size: int) -> None:
        share = _LARGE_SHARE if self.size + size > BLOCK else 1
        self._take(size, self._budget.has_room(size, share))

    def take_for_reply(self, size: int) -> None:
        """Count a reply.

        It is already in memory, so it is refused only if the budget is already exceeded.
        """
        self._take(size, self._budget.has_room(0, 1))

    def release(self, size: int | None = None) -> None:
        size = self.size if size is None else min(size, self.size)
        self.size -= size
        self._budget.used -= size

    def moved(self, size: int) -> None:
        """Notes bytes that came from the caller or went there."""
        self._moved += size
        if self._moved >= BLOCK:
            self.moved_at, self._moved = self._budget.clock(), 0

    def _take(self, size: int, has_room: bool) -> None:
        if not has_room:
            raise Unavailable(
                f"Bodies and unread replies fill max_buffer_mb ({self._budget.limit / 2**20:g} "
                "MB). Try again shortly, or raise it."
            )
        self.size += size
        self._budget.used += size
