"""The `Place` and `Lock` implementations for a local folder."""

from __future__ import annotations

import fcntl
import io
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import IO

from .. import layout
from ..errors import InUse, Missing, SourceError
from .place import Entry, Lock, Place


class Folder(Place):
    is_local = True

    def __init__(self, root: str, is_private: bool) -> None:
        super().__init__(root)
        self._folder_mode, self._file_mode = (0o700, 0o600) if is_private else (0o777, 0o666)

    def _read(self, key: str) -> bytes:
        with self._explained(key):
            return Path(self.address(key)).read_bytes()

    def prepare(self, key: str) -> None:
        path = Path(self.address(key))
        if any(len(os.fsencode(name)) > 255 for name in path.parts):
            raise ValueError("a name in a folder has at most 255 bytes")
        with self._explained(key):
            if path.is_dir():
                raise ValueError(f"{path} is a folder")
            if clash := next(filter(Path.is_file, path.parents), None):
                raise ValueError(f"{clash} is a file")
            self._make(path.parent)

    def _make(self, folder: Path) -> None:
        """Create the folder and its parents.

        `mkdir(parents=True)` would set the mode only on the last folder.
        """
        for each in reversed([folder, *folder.parents]):
            if not each.is_dir():
                each.mkdir(self._folder_mode, exist_ok=True)

    def open(self, key: str, etag: str | None = None) -> IO[bytes]:
        with self._explained(key):
            return open(self.address(key), "rb")

    def find(self, key: str) -> Entry | None:
        try:
            with self._explained(key):
                stat = os.stat(self.address(key))
        except Missing:
            return None
        entry = Entry(key, stat.st_size, stat.st_mtime, inode=stat.st_ino)
        return entry if S_ISREG(stat.st_mode) else None

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        start = Path(self.address(prefix))
        with self._explained(prefix):
            if not start.exists():
                return iter(())
            paths = [start] if prefix and not start.is_dir() else sorted(layout.files(start))
        keys = [str(path.relative_to(self.address(""))) for path in paths]
        return filter(None, map(self.find, keys))

    def download(self, files: Mapping[str, Entry], folder: Path) -> None:
        for name, entry in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.address(entry.key), folder / name)

    def write(self, key: str, content: IO[bytes], content_type: str | None = None) -> None:
        path = Path(self.address(key))
        partial = path.with_name(f".{os.urandom(6).hex()}.partial")
        with self._explained(key):
            self._make(path.parent)
            try:
                partial.touch(self._file_mode)
                with partial.open("wb") as file:
                    shutil.copyfileobj(content, file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.rename(path)
            finally:
                partial.unlink(missing_ok=True)
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def swap(self, key: str, content: bytes, etag: str | None) -> str | None:
        self.write(key, io.BytesIO(content))
        return ""

    def delete(self, key: str, etag: str | None = None) -> None:
        with self._explained(key):
            Path(self.address(key)).unlink(missing_ok=True)

    def lock(self, key: str, expiry_s: float) -> Lock:
        try:
            self._make(Path(self.address(key)).parent)
        except OSError as error:
            raise SourceError(f"{self.root} cannot be written to: {error.strerror}.") from None
        return FileLock(self.address(key), self._file_mode)

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise Missing(f"{self.address(key)} does not exist.") from None
        except OSError as error:
            raise SourceError(f"{self.address(key)} cannot be used: {error.strerror}.") from None


class FileLock(Lock):
    """An `flock`, which the kernel frees when its process dies."""

    def __init__(self, path: str, mode: int) -> None:
        self._path, self._mode, self._descriptor = path, mode, -1

    def acquire(self) -> None:
        try:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, self._mode)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder deletes the file, and a lock on a deleted file protects nothing.
            if self._is_in_place():
                return
        except BlockingIOError:
            pass
        except OSError as error:
            self._close()
            raise SourceError(f"{self._path} cannot be locked: {error.strerror}.") from None
        self._close()
        raise InUse(self._path)

    def check(self) -> None:
        if not self._is_in_place():
            raise SourceError(f"The lock {self._path} was removed while it was held.")

    def release(self) -> None:
        try:
            if self._is_in_place():
                with suppress(OSError):
                    os.unlink(self._path)
        finally:
            self._close()

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except OSError:
            return False

    def _close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1
