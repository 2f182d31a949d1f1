"""Explains differences by sending the same requests again, one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..client import Reply
from .captures import Recorded
from .comparing import CONTENT_TYPE, STATUS, Comparison, Difference

Verdict = Literal["same", "differs", "differs under load", "random"]
Sender = Callable[[Recorded], Reply]

_REQUESTS_RETRIED, _REPEATS = 8, 4


@dataclass(frozen=True)
class Mismatch:
    request: Recorded
    expected: Reply
    differences: list[Difference]


def judge(
    mismatches: Sequence[Mismatch], compare: Comparison, send: Sender, reference: Sender | None
) -> tuple[Verdict, set[str]]:
    """The verdict, and the fields that change between two lone answers to one request."""
    varying: set[str] = set()
    right_alone = True
    for mismatch in _of_every_kind(mismatches):
        lone = [send(mismatch.request) for _ in range(_REPEATS)]
        right_alone &= not any(compare(mismatch.expected, reply) for reply in lone)
        varying |= _changing(lone, compare)
        if reference:
            varying |= _changing([reference(mismatch.request) for _ in range(_REPEATS)], compare)
    if not mismatches:
        return "same", varying
    if all(is_random(each, varying) for mismatch in mismatches for each in mismatch.differences):
        return "random", varying
    return "differs under load" if right_alone else "differs", varying


def is_random(difference: Difference, varying: set[str]) -> bool:
    return difference.field in varying


def _changing(replies: list[Reply], compare: Comparison) -> set[str]:
    fields = {each.field for reply in replies[1:] for each in compare(replies[0], reply)}
    return fields - {STATUS, CONTENT_TYPE}  # A server that fails now and then is not random.


def _of_every_kind(mismatches: Sequence[Mismatch]) -> list[Mismatch]:
    """A few mismatches, those that bring a new field first."""
    seen: set[str] = set()
    novel, others = [], []
    for mismatch in mismatches:
        fields = {each.field for each in mismatch.differences}
        (others if fields <= seen else novel).append(mismatch)
        seen |= fields
    return [*novel, *others][:_REQUESTS_RETRIED]
