"""Evicts the least recently used entries when the cache exceeds its limit or fills its disk."""

from __future__ import annotations

import errno
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ..errors import SourceError
from . import pins
from .folders import entry_name, folder, remove_if_unused, size_note, try_lock

log = logging.getLogger("rehost")

Result = TypeVar("Result")

LIMIT_VARIABLE = "REHOST_CACHE_MAX_GB"

_MEASURED_EVERY_S = 60
# This share of the disk, up to this many bytes, stays free for what running models write.
_SPARE_SHARE, _MAX_SPARE = 0.05, 1e9

# By cache and limit: when the cache was last measured, and how many bytes it has room for.
_room: dict[tuple[Path, float], tuple[float, float]] = {}


class DiskFull(SourceError):
    """The cache's disk has no room, and nothing on it can be removed."""


def make_room_for(added: Path) -> None:
    if _fits_by_estimate(added) and _missing_free_bytes() <= 0:
        return
    entries = _entries()
    excess = sum(size for _, size, _ in entries) - _limit()
    _room[folder(), _limit()] = time.monotonic(), -excess
    _remove_oldest(entries, max(excess, _missing_free_bytes()))


def with_room(work: Callable[[], Result]) -> Result:
    """Run `work`. If it fails on a full disk, evict entries and retry until none can be evicted."""
    removed: set[Path] = set()
    while True:
        try:
            return work()
        except Exception as error:
            make_room_after(error, removed)


def make_room_after(error: Exception, removed: set[Path]) -> None:
    """Evict entries after `error` if a full disk caused it, and otherwise re-raise it.

    Raises `DiskFull` if nothing can be evicted. `removed` collects the entries evicted for one
    task. The task may recreate an entry, such as the installer's downloads, and evicting that a
    second time gains nothing.
    """
    # Judge the error by its text, since it may come from the installer or from a worker.
    is_full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
    if not is_full or isinstance(error, DiskFull) or _names_another_disk(str(error)):
        raise error
    entries = _entries()
    # The space needed is unknown. Evicting a quarter of the cache each time keeps retries few.
    wanted_bytes = max(sum(size for _, size, _ in entries) / 4, 1)
    gone = _remove_oldest([each for each in entries if each[2] not in removed], wanted_bytes)
    removed |= gone
    if not gone:
        raise DiskFull(
            f"{str(error).rstrip('.')}. The cache has nothing unused left to remove. Free some "
            "space, or set REHOST_CACHE to a folder on a larger disk."
        ) from None
    log.warning("The disk is full, so unused entries of the cache were removed.")


def _names_another_disk(message: str) -> bool:
    """Return whether the paths in an error message are all on another disk than the cache.

    A worker's /tmp and container folders are ignored, since they are really on the cache's disk.
    """
    named = [Path(path) for path in re.findall(r"'(/(?!tmp\b|opt/|mnt/project)[^']+)'", message)]
    existing = [next(filter(os.path.exists, path.parents), path.root) for path in named]
    return bool(named) and all(os.stat(each).st_dev != folder().stat().st_dev for each in existing)


def _entries() -> list[tuple[float, int, Path]]:
    """Each entry's last use, size in bytes and path, least recently used first."""
    paths = [*folder().glob("sources/*/*"), *folder().glob("downloads/*")]
    return sorted((0, 0, p) if p.name == "partial" else (*_measured(p), p) for p in paths)


def _remove_oldest(entries: list[tuple[float, int, Path]], wanted_bytes: float) -> set[Path]:
    """Evict unused entries until `wanted_bytes` are freed, and return their paths.

    A `partial` folder whose parent is unlocked belongs to an abandoned build, and is evicted too.
    """
    pinned, removed = pins.pinned(), set()
    for _, size, path in entries:
        if wanted_bytes <= 0:
            break
        home = os.open(path.parent, os.O_RDONLY)
        try:
            if entry_name(path) not in pinned and try_lock(home) and remove_if_unused(path):
                wanted_bytes -= size
                removed.add(path)
        finally:
            os.close(home)
    return removed


def _missing_free_bytes() -> float:
    disk = shutil.disk_usage(folder())
    return min(disk.total * _SPARE_SHARE, _MAX_SPARE) - disk.free


def _fits_by_estimate(added: Path) -> bool:
    """Estimate from the last measurement whether the cache is still well within its limit.

    Measuring a cache of a thousand archives takes longer than loading a small model.
    """
    measured_at, room = _room.get((folder(), _limit()), (-math.inf, 0))
    room -= _measured(added)[1]
    _room[folder(), _limit()] = measured_at, room
    return room > _limit() / 2 and time.monotonic() - measured_at < _MEASURED_EVERY_S


def _limit() -> float:
    given = os.environ.get(LIMIT_VARIABLE) or "50"
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise SourceError(f"{LIMIT_VARIABLE} is {given!r}. Set it to a number of gigabytes.")


def _measured(path: Path) -> tuple[float, int]:
    """Return the time of a folder's last use, and its size in bytes."""
    note, used_at = size_note(path), 0.0
    with suppress(OSError, ValueError):
        used_at = note.stat().st_mtime
        return used_at, int(note.read_text())
    size = 0
    for parent, _, names in os.walk(path):
        with suppress(OSError):  # Another process may be removing it.
            size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    with suppress(OSError):
        note.write_text(str(size))
        os.utime(note, (used_at, used_at))
    return used_at, size
