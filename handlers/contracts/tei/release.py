"""What differs between TEI's releases."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The first release that read each variable or request key. Earlier releases ignore it.
_FIRST_READ = {
    "DEFAULT_PROMPT": (1, 3),
    "DEFAULT_PROMPT_NAME": (1, 3),
    "encoding_format": (1, 3),
    "prompt_name": (1, 3),
    "truncation_direction": (1, 3),
    "TASK": (1, 5),
    "DENSE_PATH": (1, 8),
    "dimensions": (1, 8),
    "SERVED_MODEL_NAME": (1, 9),
}


@dataclass(frozen=True)
class Release:
    version: tuple[int, ...]  # empty if `image` names no release

    def since(self, *version: int) -> bool:
        """Whether this release is at least `version`.

        An unknown release counts as the newest. That is a guess, so do not let it decide a numeric
        result.
        """
        return not self.version or self.version >= version

    def reads(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {k: value for k, value in given.items() if self.since(*_FIRST_READ.get(k, ()))}

    def status(self, error_type: str) -> int:
        invalid = 422 if self.since(1, 9) else 413
        return {"Backend": 424, "Empty": 400, "Validation": invalid}[error_type]
