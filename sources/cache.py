"""Folders that are built once a node, appear whole, and are removed only when unused."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from .errors import SourceError

log = logging.getLogger("rehost")

Result = TypeVar("Result")

LIMIT_VARIABLE = "REHOST_CACHE_MAX_GB"

_MEASURED_EVERY_S = 60
# Left free for what running models write: this share of the disk, up to this many bytes.
_SPARE_SHARE, _MAX_SPARE = 0.05, 1e9

_held: dict[tuple[Path, int], int] = {}
_room: dict[tuple[Path, float], tuple[float, float]] = {}  # by cache and limit: when, and bytes


class DiskFull(SourceError):
    """The cache's disk has no room, and nothing on it can be removed."""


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


def place(name: str, version: str) -> Path:
    return folder("sources") / digest(name) / digest(version)


def cached(
    name: str,
    version: str,
    fill: Callable[[Path], object],
    is_sound: Callable[[Path], object] = Path.exists,
) -> Path:
    """The folder of this version of `name`. `fill` writes it, unless that was done before."""
    return with_room(lambda: _cached(name, version, fill, is_sound))


def _cached(
    name: str, version: str, fill: Callable[[Path], object], is_sound: Callable[[Path], object]
) -> Path:
    target, home = place(name, version), folder("sources", digest(name))
    with locked(home):
        if is_new := not (target.exists() and is_sound(target)):
            partial = home / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                # Not sooner: it may be sound for another process, on a node with no network.
                with suppress(FileNotFoundError):
                    target.rename(home / f"unsound-{os.urandom(6).hex()}")
                partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        _hold_once(target)
        # Other versions stay until room is needed, since a deploy may be about to use one.
        for path in home.iterdir():
            if not re.fullmatch("[0-9a-f]{24}", path.name):
                _remove_if_unused(path)
    if is_new and not (_surely_fits(target) and _lacking_spare() <= 0):
        evict()
    return target


def find(name: str, folder_name: str) -> Path | None:
    """A folder that `cached` once gave for `name`, if it is still there."""
    home = folder() / "sources" / digest(name)
    if not home.is_dir():
        return None
    with locked(home):
        if not (home / folder_name).is_dir():
            return None
        _hold_once(home / folder_name)
    return home / folder_name


def _hold_once(path: Path) -> None:
    if (key := (path, path.stat().st_ino)) not in _held:
        _held[key] = hold(path)
    with suppress(OSError):  # A full disk must not stop the use of what is there.
        _note(path).touch()


def release(name: str | None = None) -> None:
    """This process no longer needs what `cached` and `find` gave it, for one name or for all."""
    home = name and digest(name)
    for key in list(_held):
        if home in (None, key[0].parent.name) and (descriptor := _held.pop(key, None)):
            os.close(descriptor)


def pin(model: str, node_pid: int) -> None:
    """Keeps what this process holds, and the model's previous revision, while `node_pid` runs.

    A lock cannot do that, since a deployed model may have no process. A pin is two lines of
    entries' names: the current revision's, and the previous one's.
    """
    held = {_entry_name(path) for path, _ in _held}

    def write() -> None:
        home = folder("pins", _process_name(node_pid))
        with locked(home.parent):
            current, previous = set(), set()
            with suppress(FileNotFoundError):
                first, _, second = (home / digest(model)).read_text().partition("\n")
                current, previous = set(first.split()), set(second.split())
            # Replicas of one revision may differ: the one that built an environment holds more.
            lines = (
                (held | current, previous)
                if held <= current or current <= held
                else (held, current)
            )
            (home / "partial").write_text("\n".join(map(" ".join, lines)))
            (home / "partial").rename(home / digest(model))

    with_room(write)


def unpin_all_but(deployed: Callable[[], list[str]], node_pid: int) -> None:
    # Listed before `deployed` is asked, or the pin of a model deployed in between would go.
    if pins := list(folder().glob(f"pins/{_process_name(node_pid)}/*")):
        kept = {"partial", *map(digest, deployed())}
        for path in pins:
            if path.name not in kept:
                path.unlink(missing_ok=True)


def _pinned() -> set[str]:
    names: set[str] = set()
    for home in folder().glob("pins/*"):
        if _process_name(int(home.name.partition("-")[0])) != home.name:
            shutil.rmtree(home, ignore_errors=True)
        for path in home.glob("*"):
            with suppress(FileNotFoundError):
                names.update(path.read_text().split())
    return names


def _process_name(pid: int) -> str:
    """Has the process's start time, since its id may be used again. Empty once it has ended."""
    try:
        return f"{pid}-{Path(f'/proc/{pid}/stat').read_text().rpartition(')')[2].split()[19]}"
    except OSError:
        return ""


def hold(path: Path) -> int:
    """Marks a folder as in use until this process ends, or closes the returned descriptor."""
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def remove_unused(home: Path) -> None:
    """Removes the folders in `home` that no process holds. Call it with `home` locked."""
    for path in home.iterdir():
        _remove_if_unused(path)


@contextmanager
def downloads() -> Iterator[Path]:
    """The installer's own cache, which stays while this is open."""
    path = folder("downloads") / "uv"
    with locked(path.parent):
        path.mkdir(exist_ok=True)
        held = hold(path)
    try:
        yield path
    finally:
        os.close(held)
        with suppress(OSError):
            _note(path).write_text("")


def evict() -> None:
    """Brings the cache within its limit and its disk, by removing what was unused for longest."""
    entries = _entries()
    excess = sum(size for _, size, _ in entries) - _limit()
    _room[folder(), _limit()] = time.monotonic(), -excess
    _remove_oldest(entries, max(excess, _lacking_spare()))


def with_room(work: Callable[[], Result]) -> Result:
    """Repeats `work` for as long as it finds the disk full and room can be made."""
    removed: set[Path] = set()
    while True:
        try:
            return work()
        except Exception as error:
            make_room_after(error, removed)


def make_room_after(error: Exception, removed: set[Path]) -> None:
    """Raises `error` unless a full disk caused it, and `DiskFull` if nothing can be removed.

    `removed` gathers what went for one piece of work. That work may make an entry again, such as
    the installer's downloads, and removing it a second time gains nothing.
    """
    # By its text, since it may come from the installer or from a worker.
    is_full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
    if not is_full or isinstance(error, DiskFull) or _names_another_disk(str(error)):
        raise error
    entries = _entries()
    # How much is needed is unknown. Taking a quarter each time keeps the repeats few.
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
    """A worker's /tmp and its container's folders are on the cache's disk, whatever their names."""
    named = [Path(path) for path in re.findall(r"'(/(?!tmp\b|opt/|mnt/project)[^']+)'", message)]
    existing = [next(filter(os.path.exists, path.parents), path.root) for path in named]
    return bool(named) and all(os.stat(each).st_dev != folder().stat().st_dev for each in existing)


def _entries() -> list[tuple[float, int, Path]]:
    """Each with its last use and its bytes, the oldest first."""
    paths = [*folder().glob("sources/*/*"), *folder().glob("downloads/*")]
    return sorted((0, 0, p) if p.name == "partial" else (*_measured(p), p) for p in paths)


def _remove_oldest(entries: list[tuple[float, int, Path]], wanted_bytes: float) -> set[Path]:
    """Returns those that could be removed. A `partial` whose home is not locked was abandoned."""
    pinned, removed = _pinned(), set()
    for _, size, path in entries:
        if wanted_bytes <= 0:
            break
        home = os.open(path.parent, os.O_RDONLY)
        try:
            if _entry_name(path) not in pinned and try_lock(home) and _remove_if_unused(path):
                wanted_bytes -= size
                removed.add(path)
        finally:
            os.close(home)
    return removed


def _lacking_spare() -> float:
    disk = shutil.disk_usage(folder())
    return min(disk.total * _SPARE_SHARE, _MAX_SPARE) - disk.free


def _surely_fits(added: Path) -> bool:
    """Measuring a cache of a thousand archives takes longer than loading a small one."""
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


def _note(path: Path) -> Path:
    """Holds a folder's size once that is known. Its own time is that of the folder's last use."""
    with suppress(OSError):  # The disk is full, which is when entries must be measured most.
        (folder() / "sizes").mkdir(exist_ok=True)
    return folder() / "sizes" / _entry_name(path)


def _entry_name(path: Path) -> str:
    return f"{path.parent.name}-{path.name}"


def _measured(path: Path) -> tuple[float, int]:
    """When a folder was last used, and its bytes."""
    note, used_at = _note(path), 0.0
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


def _remove_if_unused(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        if not try_lock(descriptor):
            return False
        # Renamed first, so that an interrupted removal never looks like a whole version.
        removed = path.rename(path.with_name(f"removed-{os.urandom(6).hex()}"))
        shutil.rmtree(removed, ignore_errors=True)
        with suppress(FileNotFoundError):
            _note(path).unlink()
        return True
    finally:
        os.close(descriptor)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
