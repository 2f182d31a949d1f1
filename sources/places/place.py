"""The storage interface that a local folder and an S3 prefix both implement."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ..errors import Missing


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    modified: float
    content_type: str | None = None  # set only by `find`, and only on S3
    etag: str = ""  # only on S3
    inode: int = 0  # only in a folder


class Lock(ABC):
    """A non-blocking lock.

    `acquire` may be retried. After `release`, get a new lock from `Place.lock`.
    """

    @abstractmethod
    def acquire(self) -> None:
        """Tries once. Raises `InUse` if the lock has another holder."""

    @abstractmethod
    def check(self) -> None:
        """Raises `SourceError` if the lock is lost, and `Outage` while its state is unknown."""

    @abstractmethod
    def release(self) -> None: ...


class Place(ABC):
    """A folder or an S3 prefix that holds files. Its methods block, and raise `SourceError`."""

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
    def open(self, key: str, etag: str | None = None) -> IO[bytes]:
        """Open a file for reading. With `etag`, an S3 object is read only if it has that ETag."""

    @abstractmethod
    def find(self, key: str) -> Entry | None: ...

    @abstractmethod
    def entries(self, prefix: str = "") -> Iterator[Entry]:
        """List the files whose keys start with `prefix`. In a folder, that must be a whole path."""

    @abstractmethod
    def download(self, files: Mapping[str, Entry], folder: Path) -> None:
        """Copies each file to its name below `folder`."""

    @abstractmethod
    def write(self, key: str, content: IO[bytes], content_type: str | None = None) -> None:
        """Write a file atomically. Once this returns, the file survives a loss of power."""

    @abstractmethod
    def swap(self, key: str, content: bytes, etag: str | None) -> str | None:
        """Write the file only if it has this ETag or, when `etag` is None, only if it is new.

        Returns the new ETag, or None if the condition failed. A folder has no ETags and always
        writes, so its callers must hold a lock.
        """

    @abstractmethod
    def delete(self, key: str, etag: str | None = None) -> None:
        """Delete a file. With `etag`, an S3 object is deleted only if it has that ETag."""

    @abstractmethod
    def lock(self, key: str, expiry_s: float) -> Lock:
        """Return a lock on the file `key`, not yet acquired.

        On S3, the lock of a killed holder expires after `expiry_s`.
        """
