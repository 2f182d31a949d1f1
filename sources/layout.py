"""What counts as content in a model folder."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

_LITTER = {
    *("__MACOSX", ".DS_Store", ".ipynb_checkpoints", "__pycache__", ".git", "Thumbs.db"),
    "lost+found",  # This is at the root of a volume, and only root can list it.
    ".rehost",  # A server that starts in a model's folder creates its default store there.
}
_FICLONE = 0x40049409


def is_litter(path: str) -> bool:
    """Whether a relative path is, or lies in, something that a desktop or a tool left behind."""
    return any(part in _LITTER or part.startswith("._") for part in path.split("/"))


def entries(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _scan(folder)]


def files(folder: Path) -> Iterator[Path]:
    return (Path(entry) for entry in below(folder) if entry.is_file())


def below(folder: Path, skipped: frozenset[Path] = frozenset()) -> Iterator[os.DirEntry[str]]:
    """Yield every file and folder below `folder`.

    Links are followed, unless they form a loop. A `DirEntry` knows its type without a system call,
    which matters with 100,000 files.
    """
    skipped |= {folder.resolve()}
    for entry in _scan(folder):
        if entry.is_file():
            yield entry
        elif entry.is_dir() and Path(entry).resolve() not in skipped:
            yield entry
            yield from below(Path(entry), skipped)


def walk(
    paths: Iterable[Path],
    skipped: frozenset[Path],
    is_wanted: Callable[[Path], bool] | None = None,
) -> Iterator[Path]:
    """Yield these paths and everything below them. Links are followed, unless they form a loop."""
    for path in filter(is_wanted, paths):
        if path.is_file():
            yield path
        elif path.is_dir() and (real := path.resolve()) not in skipped:
            yield path
            yield from walk(entries(path), skipped | {real}, is_wanted)


def copy_file(original: Path, copy: Path) -> None:
    """Makes a copy-on-write clone where the file system can, and a plain copy elsewhere."""
    try:
        with original.open("rb") as source, copy.open("wb") as target:
            fcntl.ioctl(target, _FICLONE, source.fileno())
    except OSError:
        shutil.copyfile(original, copy)
    copy.chmod(original.stat().st_mode & 0o777 | 0o600)


def unwrap(folder: Path, content: Collection[str] = ()) -> Path:
    """Descends into the single top folder that an archive has if its parent folder was packed.

    A folder with a name in `content` belongs to the model, and is not entered.
    """
    visible = [path for path in entries(folder) if not path.name.startswith(".")]
    if len(visible) != 1 or visible[0].name in content or visible[0].is_symlink():
        return folder
    return unwrap(visible[0], content) if visible[0].is_dir() else folder


def _scan(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return sorted(filter(_is_content, found), key=lambda entry: entry.name)


def _is_content(entry: os.DirEntry[str]) -> bool:
    if is_litter(entry.name) or (entry.is_symlink() and not os.path.exists(entry)):
        return False
    return not (entry.is_dir() and os.path.exists(os.path.join(entry, "pyvenv.cfg")))
