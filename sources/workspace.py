"""A worker's own view of its replica's files, made without copying the weights."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from . import layout
from .fixed_paths import FixedPaths

# Small files are copied, so that each worker may change its own. The rest are hard links.
MAX_COPIED_FILE = 4 << 20
MAX_COPIED_TOTAL = 256 << 20


class Workspace:
    def __init__(self, path: Path, fixed_paths: FixedPaths, written: Collection[str] = ()) -> None:
        """`written` names large files that the model's code writes to, and so are copied too."""
        self.path, self.fixed_paths = path, fixed_paths
        self._written, self._copied = written, 0

    def mirror(self, folder: Path, target: Path) -> Path:
        """Reproduces `folder` as `target`, with fixed paths rewritten in Python files."""
        target.mkdir(parents=True, exist_ok=True)
        paths = list(layout.walk(layout.entries(folder), frozenset()))
        # ONNX refuses external data that is a link of either kind.
        with_onnx = {path.parent for path in paths if path.suffix == ".onnx"}
        for path in paths:
            copy = target / path.relative_to(folder)
            if path.is_dir():
                copy.mkdir(exist_ok=True)
            elif path.suffix == ".py":
                copy.write_bytes(self.fixed_paths.in_source(path.read_bytes(), path.name))
                copy.chmod(path.stat().st_mode)
            elif (
                self._is_small(path) or str(path) in self._written or _is_onnx_data(path, with_onnx)
            ):
                layout.copy_file(path, copy)
            else:
                link(path, copy)
        return target

    def _is_small(self, path: Path) -> bool:
        size = path.stat().st_size
        is_small = size <= MAX_COPIED_FILE and self._copied + size <= MAX_COPIED_TOTAL
        self._copied += size if is_small else 0
        return is_small


def link(original: Path, copy: Path) -> None:
    try:
        os.link(original.resolve(), copy)
    except OSError:  # They are on two file systems, or on one without links.
        layout.copy_file(original, copy)


def _is_onnx_data(path: Path, with_onnx: Collection[Path]) -> bool:
    return path.parent in with_onnx and path.suffix not in (".onnx", ".safetensors", ".pt", ".pth")
