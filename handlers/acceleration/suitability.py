"""What every fast path needs in order to decline a model, or to give it up later."""

from __future__ import annotations

import re
import sys
from typing import Callable

# Called with the reason when an installed fast path is turned off.
OnDisabled = Callable[[str], None]


class Unsuited(Exception):
    """A fast path does not suit the model, which runs unmodified. The message says why."""


def version_of(library: str) -> tuple[int, ...]:
    """The major and minor version of a library that has been imported."""
    return tuple(map(int, re.findall(r"\d+", sys.modules[library].__version__)[:2]))


def has_transformers_5() -> bool:
    return version_of("transformers") >= (5,)


def require_version(library: str, oldest: tuple[int, int], subject: str = "a fast path") -> None:
    if version_of(library) < oldest:
        raise Unsuited(f"{subject} needs {library} {oldest[0]}.{oldest[1]} or later")
