"""Explains differences by sending the same requests again, one at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ...handlers.comparing import CONTENT_TYPE, STATUS, Comparison, Difference
from ..client import Reply
from .captures import Recorded

Verdict = Literal["same", "differs", "differs under load", "random"]
Sender = Callable[[Recorded], Reply]

_REQUESTS_RETRIED, _REPEATS = 8, 4
# A difference this many times larger than the observed random variation counts as wrong.
_MARGIN = 10


@dataclass(frozen=True)
class Mismatch:
    request: Recorded
    expected: Reply
    differences: list[Difference]


class Chance:
    """Tracks the fields that vary when the same request is sent several times, one at a time."""

    def __init__(self) -> None:
        # The largest variation by field, or infinity if it is not a float.
        self._widest: dict[str, float] = {}

    @property
    def fields(self) -> list[str]:
        return sorted(self._widest)

    def observe(self, replies: list[Reply], compare: Comparison) -> None:
        for each in (each for reply in replies[1:] for each in compare(replies[0], reply)):
            # Intermittent failures do not count as randomness.
            if each.field not in (STATUS, CONTENT_TYPE):
                self._widest[each.field] = max(self._widest.get(each.field, 0), _gap(each))

    def explains(self, difference: Difference) -> bool:
        widest = self._widest.get(difference.field)
        return widest is not None and _gap(difference) <= _MARGIN * widest


def judge(
    mismatches: Sequence[Mismatch], compare: Comparison, send: Sender, reference: Sender | None
) -> tuple[Verdict, Chance]:
    chance, right_alone = Chance(), True
    for mismatch in _of_every_kind(mismatches):
        lone = [send(mismatch.request) for _ in range(_REPEATS)]
        right_alone &= not any(compare(mismatch.expected, reply) for reply in lone)
        chance.observe(lone, compare)
        if reference:
            chance.observe([reference(mismatch.request) for _ in range(_REPEATS)], compare)
    if not mismatches:
        return "same", chance
    if all(chance.explains(each) for mismatch in mismatches for each in mismatch.differences):
        return "random", chance
    return "differs under load" if right_alone else "differs", chance


def _gap(difference: Difference) -> float:
    if isinstance(difference.expected, float) and isinstance(difference.found, float):
        return abs(difference.expected - difference.found)
    return math.inf


def _of_every_kind(mismatches: Sequence[Mismatch]) -> list[Mismatch]:
    """Pick a few mismatches to retry, preferring those that differ in a new field."""
    seen: set[str] = set()
    novel, others = [], []
    for mismatch in mismatches:
        fields = {each.field for each in mismatch.differences}
        (others if fields <= seen else novel).append(mismatch)
        seen |= fields
    return [*novel, *others][:_REQUESTS_RETRIED]
