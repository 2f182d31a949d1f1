"""What a folder and an S3 prefix have in common."""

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
    content_type: str | None = None  # Only `find` gives it, and only on S3.
    etag: str = ""  # only on S3
    inode: int = 0  # only in a folder


class Lock(ABC):
    """Can be tried until it is acquired. After `release`, take a new one from `Place.lock`."""

    @abstractmethod
    def acquire(self) -> None:
        """Tries once. Raises `InUse` if the lock has another holder."""

    @abstractmethod
    def check(self) -> None:
        """Raises `SourceError` if the lock is lost, and `Outage` while that cannot be told."""

    @abstractmethod
    def release(self) -> None: ...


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
    def open(self, key: str, etag: str | None = None) -> IO[bytes]:
        """With `etag`, no other version of an S3 object is read."""

    @abstractmethod
    def find(self, key: str) -> Entry | None: ...

    @abstractmethod
    def entries(self, prefix: str = "") -> Iterator[Entry]:
        """The files whose keys start so. In a folder, `prefix` must be a whole path."""

    @abstractmethod
    def download(self, files: Mapping[str, Entry], folder: Path) -> None:
        """Copies each file to its name below `folder`."""

    @abstractmethod
    def write(self, key: str, content: IO[bytes], content_type: str | None = None) -> None:
        """The file appears whole, and survives a loss of power once this returns."""

    @abstractmethod
    def swap(self, key: str, content: bytes, etag: str | None) -> str | None:
        """Writes only over that ETag, or with None only a new file.

        Returns the new ETag, or None if the condition failed. A folder has no ETags and always
        writes, so its callers must hold a lock.
        """

    @abstractmethod
    def delete(self, key: str, etag: str | None = None) -> None:
        """With `etag`, no other version of an S3 object is deleted."""

    @abstractmethod
    def lock(self, key: str, expiry_s: float) -> Lock:
        """A lock in that file, not yet acquired. On S3 a killed holder has it for `expiry_s`."""
