"""What every fast path needs in order to decline a model, or to give it up later."""

from __future__ import annotations

import re
import sys
from typing import Callable

OnDisabled = Callable[[str], None]  # is told why a fast path was turned off after its install


class Unsuited(Exception):
    """A model keeps the stock path, for the reason given."""


def version_of(library: str) -> tuple[int, ...]:
    """The major and minor version of a library that has been imported."""
    return tuple(map(int, re.findall(r"\d+", sys.modules[library].__version__)[:2]))


def has_transformers_5() -> bool:
    return version_of("transformers") >= (5,)


def require_version(library: str, oldest: tuple[int, int], subject: str = "a fast path") -> None:
    if version_of(library) < oldest:
        raise Unsuited(f"{subject} needs {library} {oldest[0]}.{oldest[1]} or later")
