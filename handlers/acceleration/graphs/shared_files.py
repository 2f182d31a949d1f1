"""Files that the first of a replica's workers writes, and that all of them map."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ....sources import cache
from ...planning.launch import SHARED_FOLDER_VARIABLE


class SharedFiles:
    def __init__(self) -> None:
        home = os.environ.get(SHARED_FOLDER_VARIABLE)
        if home is None:
            self._own_home = tempfile.TemporaryDirectory(prefix="rehost-graph-")
            home = self._own_home.name
        self._home = Path(home, "graphs")

    def once(self, name: str, arrays: Iterable[Any], write: Callable[[Path], None]) -> Path:
        """Returns the folder for these arrays. Only the first worker calls `write` to fill it."""
        # The folder is named by content, since user code may load other weights in each worker.
        digest = hashlib.sha256(name.encode())
        for array in arrays:
            digest.update(str(array.shape).encode())
            digest.update(array.data)
        folder, partial = self._home / digest.hexdigest(), self._home / "partial"
        self._home.mkdir(exist_ok=True)
        with cache.locked(self._home):
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                write(partial)
                partial.rename(folder)
        return folder
