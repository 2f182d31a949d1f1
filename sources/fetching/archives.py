"""Unpacks tar and zip files, inside one folder and under a size limit."""

from __future__ import annotations

import gzip
import logging
import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..errors import SourceError
from ..layout import is_litter

log = logging.getLogger("rehost")

SUFFIXES = (".tar.gz", ".tgz", ".tar", ".tar.bz2", ".tar.xz", ".zip", ".mar")
MAX_ENTRIES = 1_000_000
_BLOCK = 1 << 20
_CORRUPT = (
    tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError
)  # fmt: skip


def is_archive(path: Path) -> bool:
    """Checks the content too, since S3 keys and downloads often have no file extension."""
    name = path.name.lower()
    if name.endswith(SUFFIXES):
        return not name.endswith((".pt.tar", ".pth.tar"))  # These are torch's checkpoints.
    with suppress(*_CORRUPT):  # joblib and others also compress a single file with gzip.
        return _head(path).startswith(b"\x1f\x8b") and tarfile.is_tarfile(path)
    return False


def unpack(archive: Path, folder: Path, max_bytes: int, label: str) -> None:
    log.info("Unpacking %s", label)
    entries = total = 0

    def count(size: int) -> None:
        nonlocal entries, total
        entries, total = entries + 1, total + size
        if entries > MAX_ENTRIES:
            raise SourceError(f"{label} has more than {MAX_ENTRIES:,} entries.")
        if total > max_bytes:
            raise SourceError(
                f"{label} unpacks to more than {max_bytes / 1e9:g} GB. "
                "Raise max_unpacked_gb if that is expected."
            )

    try:
        (_unpack_zip if _head(archive).startswith(b"PK") else _unpack_tar)(archive, folder, count)
    except _CORRUPT as error:
        # tarfile's extraction filter refused an entry.
        if entry := getattr(error, "tarinfo", None):
            raise SourceError(
                f"{label} has an entry that points outside the archive: {entry.name!r}. "
                "Pack it again with relative paths and real files (tar -h)."
            ) from None
        # After its first line, tarfile's message lists each format that it tried.
        reason = str(error).partition(":\n")[0]
        raise SourceError(
            f"{label} is truncated, or is not a tar or zip file ({reason}). Copy or pack it again."
        ) from None
    except (OSError, KeyError, RuntimeError) as error:
        raise SourceError(f"{label} cannot be unpacked: {error}") from None


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        raise SourceError(f"{path} cannot be read: {error.strerror}") from None


def _unpack_tar(archive: Path, folder: Path, count: Callable[[int], None]) -> None:
    has_links = False
    with tarfile.open(archive) as tar:
        for member in tar:
            if is_litter(member.name) or member.isdev():
                continue
            count(member.size)
            has_links = has_links or member.issym() or member.islnk()
            # With no link and no "..", a name cannot lead outside. Resolving each one, as the
            # filter does, takes several times as long as writing a small file.
            is_plain = not (has_links or member.name.startswith("/") or ".." in member.name)
            if is_plain and member.isreg() and not member.issparse():
                _write(tar, member, os.path.join(folder, member.name))
            else:
                tar.extract(member, folder, filter="data")
        # The checksum is at the very end, past the last entry.
        while tar.fileobj.read(_BLOCK):
            pass


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    mode = 0o755 if member.mode & stat.S_IXUSR else 0o644
    create = partial(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        descriptor = create()
    except FileNotFoundError:  # An archive need not list its folders.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = create()
    with open(descriptor, "wb") as file:
        tar.fileobj.seek(member.offset_data)
        for start in range(0, member.size, _BLOCK):
            wanted = min(_BLOCK, member.size - start)
            if file.write(tar.fileobj.read(wanted)) < wanted:
                raise EOFError("unexpected end of data")


def _unpack_zip(archive: Path, folder: Path, count: Callable[[int], None]) -> None:
    """Unpack a zip file.

    Workers call this too, on Pythons that may lack `tarfile.data_filter`. Only links need that.
    """
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            # Some Windows tools write backslashes.
            member.filename = member.filename.replace("\\", "/")
            if is_litter(member.filename):
                continue
            count(member.file_size)
            path, mode = Path(zipped.extract(member, folder)), member.external_attr >> 16
            # zipfile extracts a link as a file that holds the link's target.
            if stat.S_ISLNK(mode):
                link = tarfile.TarInfo(os.path.relpath(path, folder))
                link.type, link.linkname = tarfile.SYMTYPE, os.fsdecode(path.read_bytes())
                path.unlink()
                path.symlink_to(tarfile.data_filter(link, str(folder)).linkname)
            elif mode & stat.S_IXUSR:
                path.chmod(0o755)
