"""Where the cache lies, and the locks that tell whether one of its folders is in use."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import SourceError


def folder(*parts: str) -> Path:
    """A folder of the cache, created if need be."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    path = Path(os.environ.get("REHOST_CACHE") or Path(base, "rehost")).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.joinpath(*parts).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SourceError(
            f"The cache at {path} cannot be written ({error.strerror}). "
            "Set REHOST_CACHE to a writable folder."
        ) from None
    return path.joinpath(*parts)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]


def entry_name(path: Path) -> str:
    return f"{path.parent.name}-{path.name}"


def size_note(path: Path) -> Path:
    """The file that records a folder's size. Its modification time is the folder's last use."""
    with suppress(OSError):  # Entries must be measured even when the disk is full.
        (folder() / "sizes").mkdir(exist_ok=True)
    return folder() / "sizes" / entry_name(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock `path` against other processes. The kernel releases the lock if its holder dies."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def hold(path: Path) -> int:
    """Marks a folder as in use until this process ends, or closes the returned descriptor."""
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def remove_unused(home: Path) -> None:
    """Removes the folders in `home` that no process holds. Call it with `home` locked."""
    for path in home.iterdir():
        remove_if_unused(path)


def remove_if_unused(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        if not try_lock(descriptor):
            return False
        # Rename it first, so that a half-deleted folder is never mistaken for a complete version.
        removed = path.rename(path.with_name(f"removed-{os.urandom(6).hex()}"))
        shutil.rmtree(removed, ignore_errors=True)
        with suppress(FileNotFoundError):
            size_note(path).unlink()
        return True
    finally:
        os.close(descriptor)
