"""Gives a process a private /tmp and its container's folders, in a mount namespace of its own.

The kernel then resolves those paths for Python, native libraries and child programs alike, and no
text of the model's has to change.
"""

from __future__ import annotations

import ctypes
import os
import re
import stat
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

TMP = Path("/tmp")

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
# Without `volatile`, each worker's exit would wait for the whole disk to be flushed.
_OVERLAY = "lowerdir={0},upperdir={1}-written,workdir={1}-work,userxattr,volatile"
_libc = ctypes.CDLL(None, use_errno=True)


def enter(
    folder: Path,
    places: Mapping[str, Path],
    cache: Path,
    hidden: Collection[str],
    overlaid: Collection[Path] = (),
) -> str | None:
    """Enter the namespace, or return why this node forbids it.

    The process must have one thread. Each folder in `places` is mounted at its key. /tmp shows the
    machine's /tmp without the names in `hidden`, and writes to it go to `folder`. `cache` stays
    shared, even if it is below /tmp. Each folder of `overlaid` appears in `folder` under its own
    name, copy-on-write.
    """
    if reason := why_unavailable():
        return reason
    try:
        _prepare_tmp(folder, hidden)
        _unshare()
        os.chdir(folder)  # Mount options cannot hold a comma, so their paths are relative.
        for lower in overlaid:
            for suffix in ("", "-written", "-work"):
                os.mkdir(lower.name + suffix)
            _mount("overlay", lower.name, 0, _OVERLAY.format(os.path.relpath(lower), lower.name))
        with _opened(cache) as real_cache, _opened(TMP) as real_tmp:
            _mount("overlay", TMP, 0, _OVERLAY.format(TMP, "tmp"))
            if TMP in cache.parents:
                cache.mkdir(parents=True, exist_ok=True)
                _bind(real_cache, cache)
            # A socket, such as a database's, cannot be connected to through an overlay.
            sockets = Path("/proc/net/unix").read_text(errors="replace")
            for name in set(re.findall(r" /tmp/(.+)", sockets)):
                # The socket may have been removed, or belong to another user.
                with suppress(OSError):
                    _bind(real_tmp / name, TMP / name)
        for fixed, place in sorted(places.items()):
            place.mkdir(parents=True, exist_ok=True)
            _make_mount_point(Path(fixed), folder)
            _bind(place, Path(fixed))
    except OSError as error:
        return str(error)
    return None


def why_unavailable() -> str | None:
    """Why `enter` would fail on this node, or None if no reason is known beforehand."""
    if mounted := re.search(r"^\S+ (/tmp/\S+)", Path("/proc/self/mounts").read_text(), re.M):
        return f"{mounted[1]} is a mount, which an overlay on /tmp would hide"
    # Try in a child, since a policy may kill the process or leave it without a user id.
    if not (pid := os.fork()):
        try:
            _unshare()
            os._exit(0)
        finally:
            os._exit(1)
    return "it does not allow user namespaces" if os.waitpid(pid, 0)[1] else None


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_CLONE_NEWNS):  # Only root may do that without a user namespace.
        _checked(_libc.unshare(_CLONE_NEWNS | _CLONE_NEWUSER), "unshare")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # The machine's later mounts propagate into this namespace, but ours do not propagate out.
    _mount("none", "/", _MS_SLAVE | _MS_REC)


def _prepare_tmp(folder: Path, hidden: Collection[str]) -> None:
    written = folder / "tmp-written"
    written.mkdir(parents=True)
    (folder / "tmp-work").mkdir()
    for name in hidden:
        os.mknod(written / name, stat.S_IFCHR)  # This is how an overlay marks a deletion.
    if os.geteuid():
        _copy_others_folders(TMP, written)


def _copy_others_folders(original: Path, written: Path) -> None:
    """Recreate other users' writable folders in the overlay's upper layer.

    In a user namespace, the overlay cannot copy them up itself, so writes to them would fail.
    """
    for path in original.iterdir():
        with suppress(OSError):  # The path may be hidden, unreadable or just removed.
            found = path.lstat()
            is_others = (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid())
            if is_others and stat.S_ISDIR(found.st_mode) and os.access(path, os.W_OK):
                (written / path.name).mkdir()
                _copy_others_folders(path, written / path.name)


def _make_mount_point(path: Path, folder: Path) -> None:
    """Create the folder `path` without changing the machine's own file system.

    Its nearest existing parent is covered by a private folder that has the same entries.
    """
    if path.is_dir():
        return
    nearest = next(each for each in path.parents if each.is_dir())
    if nearest == Path("/"):
        raise OSError(f"it has no folder /{path.parts[1]}")
    with _opened(nearest) as covered:
        _bind(Path(tempfile.mkdtemp(dir=folder)), nearest)
        for entry in covered.iterdir():
            copy = nearest / entry.name
            if entry.is_symlink():
                copy.symlink_to(os.readlink(entry))
            else:
                (copy.mkdir if entry.is_dir() else copy.touch)()
                _bind(entry, copy)
    path.mkdir(parents=True)


@contextmanager
def _opened(folder: Path) -> Iterator[Path]:
    """A path that still leads to the folder once a mount covers it."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _bind(source: Path, target: Path) -> None:
    _mount(source, target, _MS_BIND | _MS_REC)


def _mount(source: Path | str, target: Path | str, flags: int, options: str = "") -> None:
    names = map(os.fsencode, (source, target, "overlay" if options else ""))
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()), f"mounting {target}")


def _checked(result: int, action: str) -> None:
    if result:
        raise OSError(f"{action} failed: {os.strerror(ctypes.get_errno())}")
