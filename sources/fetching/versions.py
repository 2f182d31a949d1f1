"""Versions local files by their content, which every node agrees on, and snapshots folders."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .. import cache, layout
from ..errors import SourceError

_MIN_SIZE_TO_SAVE_DIGEST = 1 << 20  # bytes; a smaller file is hashed again each time
_TRIES = 3


def of_file(path: Path) -> str:
    stat = path.stat()
    if stat.st_size < _MIN_SIZE_TO_SAVE_DIGEST:
        return _digest(path)
    saved = cache.with_room(lambda: cache.folder("digests")) / cache.digest(
        f"{path}{_signature(stat)}"
    )
    if saved.exists() and (known := saved.read_text()):
        return known
    found = _digest(path)
    with suppress(OSError):  # Ignore a full disk, since the saved digest only saves time.
        saved.write_text(found)
    return found


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def keep(name: str, folder: Path, is_wanted: Callable[[Path], bool]) -> Path:
    """Snapshot `folder` into the cache, so that later changes to it do not affect the model."""
    for _ in range(_TRIES):
        try:
            return _keep(name, folder, is_wanted)
        except (_Changed, FileNotFoundError):
            continue
        except OSError as error:
            raise SourceError(f"{folder} cannot be copied to the cache: {error}") from None
    raise SourceError(f"{folder} kept changing while it was read. Try again when it is whole.")


class _Changed(Exception):
    pass


def _keep(name: str, folder: Path, is_wanted: Callable[[Path], bool]) -> Path:
    skipped = frozenset({folder.resolve(), cache.folder().resolve()})
    paths = list(layout.walk(layout.entries(folder), skipped, is_wanted))
    before = {path: _signature(path.stat()) for path in paths if path.is_file()}
    listing = [(str(p.relative_to(folder)), of_file(p) if p in before else None) for p in paths]

    def fill(copy: Path) -> None:
        for path in paths:
            if path in before:
                layout.copy_file(path, copy / path.relative_to(folder))
            else:
                (copy / path.relative_to(folder)).mkdir()
        if any(_signature(path.stat()) != signature for path, signature in before.items()):
            raise _Changed

    return cache.cached(name, repr(listing), fill)


def _signature(stat: os.stat_result) -> tuple[int, ...]:
    # The change time notices a replacement that kept the size and modification time.
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
