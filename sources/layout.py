"""What counts as content in a model folder."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_LITTER = {"__MACOSX", ".DS_Store", ".ipynb_checkpoints", "__pycache__", ".git", "Thumbs.db"}


def is_litter(path: str) -> bool:
    """Whether a relative path is, or lies in, something that a desktop or notebook left behind."""
    return any(part in _LITTER or part.startswith("._") for part in PurePosixPath(path).parts)


def entries(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not is_litter(path.name) and not _is_virtualenv(path) and path.exists()
    )


def files(folder: Path, _ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file below `folder`, following links but not their loops."""
    real = folder.resolve()
    if real in _ancestors:
        return
    for path in entries(folder):
        if path.is_dir():
            yield from files(path, _ancestors | {real})
        elif path.is_file():
            yield path


def unwrap(folder: Path) -> Path:
    """Steps into the one top folder that an archive gets when it is packed from outside."""
    visible = [path for path in entries(folder) if not path.name.startswith(".")]
    if len(visible) != 1 or visible[0].name == "code" or visible[0].is_symlink():
        return folder
    return unwrap(visible[0]) if visible[0].is_dir() else folder


def _is_virtualenv(path: Path) -> bool:
    return path.is_dir() and (path / "pyvenv.cfg").exists()
