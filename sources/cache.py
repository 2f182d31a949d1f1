"""Folders that are built once a node, appear whole, and are removed only when unused."""

import fcntl
import hashlib
import os
import shutil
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
def locked(path: Path) -> Iterator[None]:
    """Excludes other processes on this node. The kernel frees the lock of one that dies."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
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
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Renamed first, so that an interrupted removal never looks like a whole version.
            shutil.rmtree(path.rename(home / f"removed-{os.urandom(6).hex()}"), ignore_errors=True)
        except BlockingIOError:
            pass
        finally:
            os.close(descriptor)
