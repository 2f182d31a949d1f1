"""Builds and finds cache entries, and locks those that this process uses against eviction."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import pins
from .eviction import make_room_for, with_room
from .folders import digest, entry_name, folder, hold, locked, remove_if_unused, size_note

_held: dict[tuple[Path, int], int] = {}  # each entry's lock descriptor, by path and inode


def place(name: str, version: str) -> Path:
    return folder("sources") / digest(name) / digest(version)


def cached(
    name: str,
    version: str,
    fill: Callable[[Path], object],
    is_sound: Callable[[Path], object] = Path.exists,
) -> Path:
    """Return the folder of this version of `name`. If it is not cached, `fill` writes it first."""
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
                # Set the old folder aside only now: if `fill` fails, others can still use it.
                with suppress(FileNotFoundError):
                    target.rename(home / f"unsound-{os.urandom(6).hex()}")
                partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        _hold_once(target)
        # Other versions stay until room is needed, since a deploy may be about to use one.
        for path in home.iterdir():
            if not re.fullmatch("[0-9a-f]{24}", path.name):
                remove_if_unused(path)
    if is_new:
        make_room_for(target)
    return target


def find(name: str, folder_name: str) -> Path | None:
    """Return a folder that `cached` returned earlier for `name`, or None if it has been evicted."""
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
    with suppress(OSError):  # A full disk must not prevent the use of a cached entry.
        size_note(path).touch()


def release(name: str | None = None) -> None:
    """Unlock the entries that `cached` and `find` returned, for one name or for all."""
    home = name and digest(name)
    for key in list(_held):
        if home in (None, key[0].parent.name) and (descriptor := _held.pop(key, None)):
            os.close(descriptor)


def pin(model: str, node_pid: int) -> None:
    """Protect this process's entries and the model's previous revision while `node_pid` runs."""
    with_room(lambda: pins.write(model, {entry_name(path) for path, _ in _held}, node_pid))


@contextmanager
def downloads() -> Iterator[Path]:
    """The installer's own cache, which is not evicted while this context is open."""
    path = folder("downloads") / "uv"
    with locked(path.parent):
        path.mkdir(exist_ok=True)
        held = hold(path)
    try:
        yield path
    finally:
        os.close(held)
        with suppress(OSError):
            size_note(path).write_text("")
