"""The release of TGI that a model's image names, which decides its defaults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Tuple, TypeVar

Version = Tuple[int, ...]
T = TypeVar("T")

OLDEST, LATEST = (0, 6, 0), (3, 3, 7)
EXAMPLE = "huggingface-pytorch-tgi-inference:2.4.0-tgi3.0.1"
# Sample releases to compare. Between each and the next, a prompt's tokens, the default length or
# the EOS tokens changed.
_DISTINCT_RELEASES = ((1, 1, 0), (1, 4, 1), (2, 0, 0), (2, 3, 0), LATEST)


class Undecided(Exception):
    """TGI's releases would answer differently, and the image names none."""


class Release:
    def __init__(self, version: Sequence[int]) -> None:
        self.is_known = tuple(version) >= OLDEST and tuple(version[:2]) <= LATEST[:2]
        # An unknown release counts as the latest, but only for the format of replies.
        self.version: Version = (*version, 0)[:3] if self.is_known else LATEST
        self.name = ".".join(map(str, self.version))

    def since(self, *version: int) -> bool:
        return self.version >= version

    def decide(self, rule: Callable[[Version], T], subject: str) -> T:
        """Return the rule's result for this release.

        If the release is unknown, all releases must agree on the result, or this raises
        `Undecided`.
        """
        first, *others = map(rule, [self.version] if self.is_known else _DISTINCT_RELEASES)
        if any(other != first for other in others):
            raise Undecided(
                f"TGI's releases differ in {subject}. Set `image` to the endpoint's, such as "
                f"{EXAMPLE}."
            )
        return first


def default_length(version: Version) -> int | None:
    """Return the default max_new_tokens. None means as many as fit in the context."""
    if version < (1, 1, 1):
        return 20
    return 100 if (1, 3, 3) <= version < (3,) else None
