"""Finds the model's files that the arguments of `command` refer to."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from ....sources.compat import is_relative_to
from ...planning.archive import Archive
from ..container import entry, own
from . import COMMAND

PORT_VARIABLE = "SAGEMAKER_BIND_TO_PORT"
_CODE_FOLDER = re.compile(rf"^({entry.MODEL_DIR}|{entry.CODE_DIR}|/opt/program)/")


def own_files(archive: Archive) -> tuple[Path, dict[int, Path]]:
    """Return the program's working folder, and the files in it that `command` names.

    The files are keyed by their position in `command`.
    """
    folders = own.code_folders(archive)
    names = [_CODE_FOLDER.sub("", word) for word in COMMAND.of(archive) or ()]
    for folder in folders:
        paths = [Path(os.path.normpath(folder / name)) for name in names]
        found = {
            position: path
            for position, path in enumerate(paths)
            if is_relative_to(path, folder) and os.path.isfile(path)
        }
        if 0 in found or any(is_script(path) or is_python(path) for path in found.values()):
            return folder, found
    return folders[0], {}


def is_script(path: Path) -> bool:
    return path.suffix == ".sh" or _first_line(path).startswith(b"#!")


def is_python(path: Path) -> bool:
    return path.suffix == ".py" or bool(re.match(rb"#!.*python", _first_line(path)))


def _first_line(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.readline(200)
    return b""
