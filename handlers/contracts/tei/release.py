"""What differs between TEI's releases."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The release that first read each variable or request key. Earlier ones passed over it.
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
    version: tuple[int, ...]  # empty if no image names it

    def since(self, *version: int) -> bool:
        """An unknown release counts as the newest, so this must not decide a number for it."""
        return not self.version or self.version >= version

    def reads(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {k: value for k, value in given.items() if self.since(*_FIRST_READ.get(k, ()))}

    def status(self, error_type: str) -> int:
        invalid = 422 if self.since(1, 9) else 413
        return {"Backend": 424, "Empty": 400, "Validation": invalid}[error_type]
