"""Protects a deployed model's entries from eviction while it has no process to hold a lock.

A pin is a file of two lines, which name the entries of the current revision and of the previous
one. It lasts for as long as the process `node_pid` runs.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .folders import digest, folder, locked


def write(model: str, entries: set[str], node_pid: int) -> None:
    home = folder("pins", _process_name(node_pid))
    with locked(home.parent):
        current, previous = set(), set()
        with suppress(FileNotFoundError):
            first, _, second = (home / digest(model)).read_text().partition("\n")
            current, previous = set(first.split()), set(second.split())
        # Replicas of one revision may differ: the one that built an environment holds more.
        is_same_revision = entries <= current or current <= entries
        lines = (entries | current, previous) if is_same_revision else (entries, current)
        (home / "partial").write_text("\n".join(map(" ".join, lines)))
        (home / "partial").rename(home / digest(model))


def unpin_all_but(deployed: Callable[[], list[str]], node_pid: int) -> None:
    # List the pins before calling `deployed`, or a model deployed in between would lose its pin.
    if pins := list(folder().glob(f"pins/{_process_name(node_pid)}/*")):
        kept = {"partial", *map(digest, deployed())}
        for path in pins:
            if path.name not in kept:
                path.unlink(missing_ok=True)


def pinned() -> set[str]:
    """The names of all pinned entries. Removes the pins of nodes that have stopped."""
    names: set[str] = set()
    for home in folder().glob("pins/*"):
        if _process_name(int(home.name.partition("-")[0])) != home.name:
            shutil.rmtree(home, ignore_errors=True)
        for path in home.glob("*"):
            with suppress(FileNotFoundError):
                names.update(path.read_text().split())
    return names


def _process_name(pid: int) -> str:
    """The process's id and start time, since ids are reused. Empty once the process has ended."""
    try:
        return f"{pid}-{Path(f'/proc/{pid}/stat').read_text().rpartition(')')[2].split()[19]}"
    except OSError:
        return ""
