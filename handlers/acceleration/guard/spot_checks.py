"""Picks the calls to compare with the stock model, and turns off a fast path that differs."""

from __future__ import annotations

import itertools

from ..suitability import OnDisabled

_EARLY_CHECKS, _CHECK_EVERY = (1, 4, 16, 64, 256), 2000


class SpotChecks:
    def __init__(self, on_disabled: OnDisabled) -> None:
        self._on_disabled, self._calls, self.is_off = on_disabled, itertools.count(1), False

    def wants_check(self) -> bool:
        """Whether to compare this call with the stock model, to catch undetected changes."""
        number = next(self._calls)
        return number in _EARLY_CHECKS or number % _CHECK_EVERY == 0

    def note(self, is_same: bool) -> bool:
        if not is_same:
            self.turn_off("a call gave another result than the stock model")
        return is_same

    def turn_off(self, reason: str) -> None:
        if not self.is_off:
            self.is_off = True
            self._on_disabled(reason)
