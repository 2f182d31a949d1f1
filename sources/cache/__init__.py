"""A per-node cache of folders. Each is built once, appears atomically, and stays while in use."""

from .entries import cached, downloads, find, pin, place, release
from .eviction import DiskFull, make_room_after, with_room
from .folders import digest, folder, hold, locked, remove_unused, try_lock
from .pins import unpin_all_but

__all__ = [
    "cached",
    "downloads",
    "find",
    "pin",
    "place",
    "release",
    "unpin_all_but",
    "DiskFull",
    "make_room_after",
    "with_room",
    "digest",
    "folder",
    "hold",
    "locked",
    "remove_unused",
    "try_lock",
]
