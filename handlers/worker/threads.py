"""Sets how many threads the math libraries use, so that workers can share a replica's cores."""

from __future__ import annotations

import sys
import threading
from typing import Any

from threadpoolctl import ThreadpoolController


class MathThreads:
    """Limits the math libraries' threads, never above what the script or its variables chose."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._libraries: list[tuple[Any, int]] | None = None
        self._applied = threading.local()  # OpenMP keeps the number for each thread.

    def differs(self, limit: int | None) -> bool:
        return limit is not None and limit != getattr(self._applied, "limit", self._cores)

    def apply(self, limit: int | None) -> None:
        if limit is None or not self.differs(limit):
            return
        if self._libraries is None:
            self._libraries = _loaded_libraries()
        for library, most in self._libraries:
            library.set_num_threads(min(limit, most))
        self._applied.limit = limit


def _loaded_libraries() -> list[tuple[Any, int]]:
    found: list[tuple[Any, int]] = [
        (each, each.num_threads or 1) for each in ThreadpoolController().lib_controllers
    ]
    if torch := sys.modules.get("torch"):
        found.append((torch, torch.get_num_threads()))
    return found
