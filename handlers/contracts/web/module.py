"""Finds the module that `app` names."""

from __future__ import annotations

from pathlib import Path

from ...planning.archive import Archive
from ..container import own
from . import APP


def locate(archive: Archive) -> tuple[Path, Path | None]:
    """Return the folder to import the module from, and its file (None for an installed package)."""
    stem = str(APP.of(archive)).partition(":")[0].replace(".", "/")
    folders = own.code_folders(archive)
    for folder in folders:
        for file in (folder / f"{stem}.py", folder / stem / "__init__.py"):
            if file.is_file():
                return folder, file
    return folders[0], None
