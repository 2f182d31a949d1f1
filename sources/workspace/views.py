"""A worker's own view of its replica's files, made without copying the weights."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from .. import layout
from .fixed_paths import FixedPaths

# Small files are copied, so that each worker may change its own. The rest are hard links.
MAX_COPIED_FILE = 4 << 20
MAX_COPIED_TOTAL = 256 << 20
# A folder with more files than this is shown through an overlay, where the node allows one.
MAX_COPIED_COUNT = 1000
# Workers always copy a file this small, so a replica can safely hard-link it from the cache.
ALWAYS_COPIED = 64 << 10


class Workspace:
    def __init__(self, path: Path, fixed_paths: FixedPaths, written: Collection[str] = ()) -> None:
        """`written` names large files that the model's code writes to, and so are copied too."""
        self.path, self.fixed_paths = path, fixed_paths
        self._written, self._copied = written, 0

    def mirror(self, folder: Path, target: Path) -> Path:
        """Reproduces `folder` as `target`, with fixed paths rewritten in Python files."""
        target.mkdir(parents=True, exist_ok=True)
        entries = list(layout.below(folder))
        onnx_data = onnx_data_among(entries)
        for entry in entries:
            path, copy = Path(entry), target / relative(entry, folder)
            if entry.is_dir():
                copy.mkdir(exist_ok=True)
            elif path.suffix == ".py":
                copy.write_bytes(self.fixed_paths.in_source(path.read_bytes(), path.name))
                copy.chmod(path.stat().st_mode)
            elif self._is_small(path) or entry.path in self._written or entry in onnx_data:
                layout.copy_file(path, copy)
            else:
                link(path, copy)
        return target

    def _is_small(self, path: Path) -> bool:
        size = path.stat().st_size
        is_small = size <= MAX_COPIED_FILE and self._copied + size <= MAX_COPIED_TOTAL
        self._copied += size if is_small else 0
        return is_small or size <= ALWAYS_COPIED


def relative(entry: os.DirEntry[str], folder: Path) -> str:
    return entry.path[len(str(folder)) + 1 :]


def link(original: Path | str, copy: Path | str) -> None:
    try:
        os.link(os.path.realpath(original) if os.path.islink(original) else original, copy)
    except OSError:  # The paths are on different file systems, or on one without hard links.
        layout.copy_file(Path(original), Path(copy))


def onnx_data_among(entries: list[os.DirEntry[str]]) -> set[os.DirEntry[str]]:
    """The files that may be a graph's external data, which ONNX refuses to read through a link."""
    folders = {os.path.dirname(entry) for entry in entries if entry.name.endswith(".onnx")}
    return {
        entry
        for entry in (entries if folders else [])
        if os.path.dirname(entry) in folders
        and not entry.name.endswith((".onnx", ".safetensors", ".pt", ".pth"))
    }
