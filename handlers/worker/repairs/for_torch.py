"""Restores `torch.load`'s default from before 2.6, `weights_only=False`, for a model's files."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from ....sources.compat import is_relative_to

_own_folders: list[Path] = []
_is_loading, _loaded_at = False, 0.0


@contextmanager
def trusting(folders: Sequence[Path | None]) -> Iterator[None]:
    """Let `torch.load` unpickle any file inside this context, and afterwards those in `folders`.

    What a script reads from a request must not be unpickled.
    """
    global _is_loading, _loaded_at
    _own_folders[:] = filter(None, folders)
    _is_loading = bool(_own_folders)
    try:
        yield
    finally:
        _is_loading, _loaded_at = False, time.time()


def repair(torch: Any) -> None:
    original = torch.load
    if not hasattr(torch.serialization, "_default_to_weights_only"):
        return

    @wraps(original)
    def load(f: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("weights_only") is None and (_is_loading or _is_models_own(f)):
            options["weights_only"] = False
        return original(f, *arguments, **options)

    torch.load = load


def _is_models_own(file: Any) -> bool:
    name = file if isinstance(file, os.PathLike) else getattr(file, "name", file)
    if not isinstance(name, (str, os.PathLike)):
        return False
    path = Path(os.path.abspath(name))
    # A file that was written since the load may hold a request.
    was_there = path.exists() and path.stat().st_ctime < _loaded_at
    return was_there and any(is_relative_to(path, folder) for folder in _own_folders)
