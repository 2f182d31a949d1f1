"""The record of what should be running: JSON documents in a folder or under an S3 prefix."""

import hashlib
import io
import json
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote

from ...configs.model import STATE_KEY_VARIABLE
from ...sources import places
from ...sources.errors import InUse, NoCredentials, Outage, SourceError
from . import sealing

VERSION = 1
EXPIRY_S = 14.0  # How long a killed holder keeps the lock on S3.

_LOCK, _SUFFIX = ".lock", ".json"
_MAX_NAME_BYTES = 240  # A file name has at most 255 bytes.
_REPAIR = "Restore the file from a backup, or remove it to forget its name."

Document = dict[str, Any]


class StoreError(Exception):
    """The store cannot be used. The message names the cause and a way out."""


class Locked(StoreError):
    """Another process holds the store's lock."""


class Store:
    """Stores documents by "KIND/NAME", for any name. Its methods block, and raise `StoreError`."""

    def __init__(self, address: str) -> None:
        self.address = address
        with self._explained("used"):
            self._place = places.at(address, is_private=True)
        self.address = self._place.root
        self._lock: places.Lock | None = None
        self._is_held = False
        # For each file, the content last read and any that this object has tried to write since. A
        # write whose reply was lost may have taken effect, and must not be blamed on another
        # writer.
        self._known: dict[str, set[bytes]] = {}
        self._mutex = threading.Lock()

    @property
    def can_keep_secrets(self) -> bool:
        return self._place.is_local or sealing.has_key()

    def read(self) -> tuple[dict[str, Document], dict[str, str]]:
        """Return the readable documents by key, and an error message for each unreadable one."""
        documents, unreadable = {}, {}
        with self._mutex, self._explained("read"), ThreadPoolExecutor(16) as pool:
            files = [each.key for each in self._place.entries() if _is_document(each.key)]
            contents = [pool.submit(self._place.read, file) for file in files]
            for file, future in zip(files, contents, strict=True):
                try:
                    if (content := future.result()) is not None:
                        key, document = self._decode(file, content)
                        documents[key], self._known[file] = document, {content}
                except (Outage, NoCredentials):
                    raise
                except (SourceError, StoreError) as error:
                    unreadable[_key_of(file)] = str(error)
        return documents, unreadable

    def acquire(self) -> None:
        """Try once to take the lock.

        On S3, retry on the same object, since it measures how long the holder has not renewed its
        lease.
        """
        if self._is_held:
            with suppress(StoreError):
                return self.check()
            self.release()
        with self._explained("written"):
            if self._place.is_local or not self._lock:  # `lock` also makes a missing folder.
                self._lock = self._place.lock(_LOCK, EXPIRY_S)
            if self._place.is_local and not self._place.find(".gitignore"):
                self._place.write(".gitignore", io.BytesIO(b"*\n"))
            try:
                self._lock.acquire()
            except InUse as error:
                raise Locked(
                    f"The store {self.address} is locked by {error.holder or 'another process'}. "
                    "Stop that server, or give this ingress another `state`."
                ) from None
        self._is_held = True

    def check(self) -> None:
        """Raises `StoreError` unless the lock is still held. It makes no call to S3."""
        if not (self._is_held and (lock := self._lock)):
            raise StoreError(f"The lock of the store {self.address} is not held. Try again soon.")
        with self._explained("written"):
            lock.check()

    def release(self) -> None:
        if self._is_held and (lock := self._lock):
            self._is_held, self._lock = False, None
            lock.release()

    def write(self, key: str, document: Mapping[str, Any]) -> None:
        file, content = _file_of(key), self._encode(key, document)
        with self._mutex, self._explained("written"):
            etag = self._replaceable_etag(file)
            self._known.setdefault(file, set()).add(content)
            # boto3 repeats a write whose reply was lost, and the repeat fails its condition.
            if self._place.swap(file, content, etag) is None and self._place.read(file) != content:
                raise self._changed(file)
            self._known[file] = {content}

    def delete(self, key: str) -> None:
        file = _file_of(key)
        with self._mutex, self._explained("written"):
            if (etag := self._replaceable_etag(file)) is not None:
                self._place.delete(file, etag)
            self._known.pop(file, None)

    def _replaceable_etag(self, file: str) -> str | None:
        """The file's ETag, or None if there is no file. Raises if it must not be replaced."""
        self.check()
        found = self._place.find(file)
        if not found or (content := self._place.read(file)) is None:
            return None
        self._decode(file, content)
        if not self._place.is_local and content not in self._known.get(file, ()):
            raise self._changed(file)
        self.check()  # The lease may have run out during a slow read.
        return found.etag

    def _encode(self, key: str, document: Mapping[str, Any]) -> bytes:
        stored = {**document, "version": VERSION}
        if _key_of(_file_of(key)) != key:
            stored["fullKey"] = key
        if stored.get("secrets") and not self._place.is_local:
            if not sealing.has_key():
                raise StoreError(
                    f"Secrets are encrypted in the store {self.address}, which needs a key. Set "
                    f"{STATE_KEY_VARIABLE} before Ray starts, or give each secret as `from_env`."
                )
            stored["sealedSecrets"] = sealing.seal(stored.pop("secrets"))
        return f"{json.dumps(stored, indent=2)}\n".encode()

    def _decode(self, file: str, content: bytes) -> tuple[str, Document]:
        def unreadable(why: str) -> StoreError:
            return StoreError(f"{self._place.address(file)} cannot be read: {why}")

        try:
            document = json.loads(content)
        except (ValueError, RecursionError):
            raise unreadable(f"it is not JSON. {_REPAIR}") from None
        if not isinstance(document, dict):
            raise unreadable(f"it is not a JSON object. {_REPAIR}")
        version, key = document.pop("version", None), document.pop("fullKey", _key_of(file))
        if isinstance(version, int | float) and version > VERSION:
            raise unreadable(
                f"it has version {version}, and this rehost reads version {VERSION}. Run the later "
                "rehost that wrote it, or give this ingress another `state`."
            )
        if version != VERSION:
            raise unreadable(f'it does not have "version": {VERSION}. {_REPAIR}')
        if not isinstance(key, str) or _file_of(key) != file:
            raise unreadable("rehost did not give the file this name. Move it out of the store.")
        if "sealedSecrets" in document:
            try:
                document["secrets"] = sealing.unseal(document.pop("sealedSecrets"))
            except ValueError as error:
                raise unreadable(str(error)) from None
        return key, document

    def _changed(self, file: str) -> StoreError:
        return StoreError(
            f"{self._place.address(file)} was changed by another writer, and is left as it is. "
            "Make sure that no other server has the same `state`, and try again."
        )

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except SourceError as error:
            raise StoreError(
                f"The store {self.address} cannot be {action}. {error} Mend that, or set the "
                "ingress's `state` to another folder or s3:// prefix."
            ) from None


def _is_document(file: str) -> bool:
    """Skip `variables/`, where `rehost serve --env` keeps its secrets in the default store."""
    return file.endswith(_SUFFIX) and not file.startswith("variables/")


def _file_of(key: str) -> str:
    """Percent-encodes the name. One that is too long for a file is cut, and gains a digest."""
    kind, slash, name = key.partition("/") if "/" in key else ("", "", key)
    name = quote(name, safe="", errors="surrogatepass")
    if name.startswith("."):  # A listing leaves out some hidden files.
        name = f"%2E{name[1:]}"
    if len(name) > _MAX_NAME_BYTES:
        name = f"{name[:128]}+{hashlib.sha256(name.encode()).hexdigest()}"
    return f"{kind}{slash}{name}{_SUFFIX}"


def _key_of(file: str) -> str:
    """Decode a file's name to its key. If the name was shortened, the full key is in the file."""
    encoded = file.removesuffix(_SUFFIX)
    with suppress(UnicodeDecodeError):
        return unquote(encoded, errors="surrogatepass")
    return encoded
