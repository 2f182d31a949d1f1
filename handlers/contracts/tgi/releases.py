"""The release of TGI that a model's image names, which decides its defaults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Tuple, TypeVar

Version = Tuple[int, ...]
T = TypeVar("T")

OLDEST, LATEST = (0, 6, 0), (3, 3, 7)
EXAMPLE = "huggingface-pytorch-tgi-inference:2.4.0-tgi3.0.1"
# Between these, a prompt's tokens, the default length or the end tokens changed.
_TURNING_POINTS = ((1, 1, 0), (1, 4, 1), (2, 0, 0), (2, 3, 0), LATEST)


class Undecided(Exception):
    """TGI's releases would answer differently, and the image names none."""


class Release:
    def __init__(self, version: Sequence[int]) -> None:
        self.is_known = tuple(version) >= OLDEST and tuple(version[:2]) <= LATEST[:2]
        # Where it is not known, the latest decides only how replies are laid out.
        self.version: Version = (*version, 0)[:3] if self.is_known else LATEST
        self.name = ".".join(map(str, self.version))

    def since(self, *version: int) -> bool:
        return self.version >= version

    def decide(self, rule: Callable[[Version], T], subject: str) -> T:
        """The rule's result for this release, or else the one on which all releases agree."""
        first, *others = map(rule, [self.version] if self.is_known else _TURNING_POINTS)
        if any(other != first for other in others):
            raise Undecided(
                f"TGI's releases differ in {subject}. Set `image` to the endpoint's, such as "
                f"{EXAMPLE}."
            )
        return first


def default_length(version: Version) -> int | None:
    """None stands for all that fits."""
    if version < (1, 1, 1):
        return 20
    return 100 if (1, 3, 3) <= version < (3,) else None
