"""A folder or an S3 prefix, in which a file appears whole or not at all."""

import io
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING

from . import layout
from .errors import Missing, SourceError
from .locks import FileLock, Lease, Lock

if TYPE_CHECKING:
    from .fetching.s3 import Bucket


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    modified: float
    content_type: str | None = None  # Only `find` gives it, and only on S3.
    etag: str = ""  # A file in a folder has none.


def at(
    address: str,
    env: Mapping[str, str] | None = None,
    *,
    is_private: bool = False,
    kms_key: str | None = None,
) -> "Place":
    """What is written to a private folder is its owner's alone. `kms_key` applies to S3."""
    if address.startswith("s3://"):
        return _Prefix(address, env or {}, kms_key)
    if "://" in address:
        raise SourceError(f"{address} is neither a folder nor an s3:// address.")
    return _Folder(os.path.abspath(address), is_private)


def of_file(address: str) -> tuple["Place", str]:
    """The place that holds a file, and its key there."""
    if address.startswith("s3://"):
        bucket, _, key = address.removeprefix("s3://").partition("/")
        return at(f"s3://{bucket}"), key
    return at(os.path.dirname(address)), os.path.basename(address)


def stays_inside(key: str) -> bool:
    parts = key.split("/")
    return key.isprintable() and not {"", ".", ".."} & set(parts) and len(key) <= 1024


class Place(ABC):
    """Its methods block, and raise `SourceError`."""

    is_local: bool

    def __init__(self, root: str) -> None:
        self.root = root.rstrip("/")

    def address(self, key: str) -> str:
        return f"{self.root}/{key}"

    def read(self, key: str) -> bytes | None:
        try:
            return self._read(key)
        except Missing:
            return None

    @abstractmethod
    def _read(self, key: str) -> bytes: ...

    @abstractmethod
    def prepare(self, key: str) -> None:
        """Makes the folders that `key` needs. Raises `ValueError` if no file can have that key."""

    @abstractmethod
    def open(self, key: str) -> IO[bytes]: ...

    @abstractmethod
    def find(self, key: str) -> Entry | None: ...

    @abstractmethod
    def entries(self, prefix: str = "") -> Iterator[Entry]:
        """The files whose keys start so. In a folder, `prefix` is a folder with its slash."""

    @abstractmethod
    def write(self, key: str, content: IO[bytes], content_type: str | None = None) -> None:
        """Once it returns, the file outlasts a loss of power."""

    @abstractmethod
    def swap(self, key: str, content: bytes, etag: str | None) -> bool:
        """Writes only over that ETag, or with None only a new file. Returns whether it wrote.

        A folder has no ETags and always writes, so its callers must hold a lock.
        """

    @abstractmethod
    def delete(self, key: str, etag: str | None = None) -> None:
        """With `etag`, no other version of an S3 object is deleted."""

    @abstractmethod
    def lock(self, key: str, expiry_s: float) -> Lock:
        """A lock in that file, not yet acquired. On S3 a killed holder has it for `expiry_s`."""


class _Folder(Place):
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
        """`mkdir(parents=True)` would give the mode only to the last folder."""
        for each in reversed([folder, *folder.parents]):
            if not each.is_dir():
                each.mkdir(self._folder_mode, exist_ok=True)

    def open(self, key: str) -> IO[bytes]:
        with self._explained(key):
            return open(self.address(key), "rb")

    def find(self, key: str) -> Entry | None:
        try:
            with self._explained(key):
                facts = os.stat(self.address(key))
        except Missing:
            return None
        is_file = os.path.isfile(self.address(key))
        return Entry(key, facts.st_size, facts.st_mtime) if is_file else None

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        folder = Path(self.address(prefix))
        with self._explained(prefix):
            # A root that is a file is an error, and not an empty folder.
            is_there = folder.is_dir() if prefix else folder.exists()
            paths = sorted(layout.files(folder)) if is_there else []
        keys = [str(path.relative_to(self.address(""))) for path in paths]
        return filter(None, map(self.find, keys))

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

    def swap(self, key: str, content: bytes, etag: str | None) -> bool:
        self.write(key, io.BytesIO(content))
        return True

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


class _Prefix(Place):
    is_local = False

    def __init__(self, address: str, env: Mapping[str, str], kms_key: str | None) -> None:
        super().__init__(address)
        self._name, _, self._prefix = self.address("").removeprefix("s3://").partition("/")
        self._env, self._kms_key = env, kms_key

    @cached_property
    def _bucket(self) -> "Bucket":
        from .fetching.s3 import Bucket  # boto3 is slow to import.

        return Bucket(self._name, self._env)

    def _read(self, key: str) -> bytes:
        return self._bucket.read(self._prefix + key)

    def prepare(self, key: str) -> None:
        if len((self._prefix + key).encode()) > 1024:
            raise ValueError("a key on S3 has at most 1,024 bytes")

    def open(self, key: str) -> IO[bytes]:
        return self._bucket.open(self._prefix + key)

    def find(self, key: str) -> Entry | None:
        found = self._bucket.find(self._prefix + key)
        return found and Entry(key, found.size, found.modified, found.content_type, found.etag)

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        for each in self._bucket.objects(self._prefix + prefix):
            key = each.key.removeprefix(self._prefix)
            yield Entry(key, each.size, each.modified, etag=each.etag)

    def write(self, key: str, content: IO[bytes], content_type: str | None = None) -> None:
        self._bucket.upload(self._prefix + key, content, content_type, self._kms_key)

    def swap(self, key: str, content: bytes, etag: str | None) -> bool:
        return bool(self._bucket.swap(self._prefix + key, content, etag))

    def delete(self, key: str, etag: str | None = None) -> None:
        self._bucket.delete(self._prefix + key, etag)

    def lock(self, key: str, expiry_s: float) -> Lock:
        return Lease(self._bucket, self._prefix + key, expiry_s)
