"""Folders that are built once a node, appear whole, and are removed only when unused."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import SourceError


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


@contextmanager
def locked(path: Path, patience_s: float | None = None) -> Iterator[None]:
    """Excludes other processes on this node, or goes on regardless after `patience_s`.

    The kernel frees the lock of a process that dies.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if patience_s is None:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        else:
            deadline = time.monotonic() + patience_s
            while not _took_lock(descriptor) and time.monotonic() < deadline:
                time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


def cached(name: str, version: str, fill: Callable[[Path], object]) -> Path:
    """The folder of this version of `name`. `fill` writes it, unless that was done before."""
    home = folder("sources", digest(name))
    target = home / digest(version)
    with locked(home):
        if not target.exists():
            partial = home / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        hold(target)
        remove_unused(home)
    return target


def hold(path: Path) -> None:
    """Marks a folder as in use until this process ends."""
    fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)


def remove_unused(home: Path) -> None:
    """Removes the folders in `home` that no process holds. Call it with `home` locked."""
    for path in home.iterdir():
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            if _took_lock(descriptor):
                # Renamed first, so that an interrupted removal never looks like a whole version.
                removed = path.rename(home / f"removed-{os.urandom(6).hex()}")
                shutil.rmtree(removed, ignore_errors=True)
        finally:
            os.close(descriptor)


def _took_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
