"""The `Place` implementation for an S3 prefix."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from ...configs import Address
from ..compat import removeprefix
from ..errors import SourceError
from .lease import Lease
from .place import Entry, Lock, Place

log = logging.getLogger("rehost")

_UNLABELLED = "binary/octet-stream"  # S3 gives this type to an object that was put with none.


class Prefix(Place):
    """An S3 prefix.

    The slow `aws` module is imported on first use, so creating a `Prefix` does not block an event
    loop.
    """

    is_local = False

    def __init__(self, address: str, env: Mapping[str, str], kms_key: str | None) -> None:
        super().__init__(address)
        root = Address(self.address(""))
        self._bucket, self._prefix, self._env, self._kms_key = root.bucket, root.key, env, kms_key

    def _read(self, key: str) -> bytes:
        with closing(self.open(key)) as body:
            return body.read()

    def prepare(self, key: str) -> None:
        if len((self._prefix + key).encode()) > 1024:
            raise ValueError("a key on S3 has at most 1,024 bytes")

    def open(self, key: str, etag: str | None = None) -> IO[bytes]:
        from . import aws, body

        def get_object(**conditions: str) -> Any:
            return aws.client(self._env).get_object(**self._named(key), **conditions)

        return cast(IO[bytes], body.Body(get_object, self.address(key), etag))

    def find(self, key: str) -> Entry | None:
        """Look up one key with HeadObject, which needs no permission to list the bucket."""
        from .aws import status

        if self.address(key).endswith("/"):
            return None
        with self._client(key) as client:
            try:
                head = client.head_object(**self._named(key))
            except Exception as error:
                if status(error) == 404:
                    return None
                # A caller who may list only below a prefix gets 403 for the prefix itself.
                if status(error) == 403 and next(self.entries(f"{key}/"), None):
                    return None
                raise
        kind = None if head.get("ContentType") == _UNLABELLED else head.get("ContentType")
        modified = head["LastModified"].timestamp()
        return Entry(key, head["ContentLength"], modified, kind, head["ETag"])

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        with self._client(prefix) as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix):
                for item in page.get("Contents", []):
                    if not item["Key"].endswith("/"):
                        key, modified = (
                            removeprefix(item["Key"], self._prefix),
                            item["LastModified"],
                        )
                        yield Entry(key, item["Size"], modified.timestamp(), etag=item["ETag"])

    def download(self, files: Mapping[str, Entry], folder: Path) -> None:
        label = self.address(os.path.commonprefix([entry.key for entry in files.values()]))
        progress = _Progress(label, sum(entry.size for entry in files.values()))

        def download_one(name: str, entry: Entry) -> None:
            if ".." in name.split("/"):
                raise SourceError(f"The key {entry.key!r} points outside its prefix. Rename it.")
            path = folder / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._client(entry.key) as client:
                client.download_file(
                    **self._named(entry.key), Filename=str(path), Callback=progress.add
                )

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(download_one, files, files.values()))

    def write(self, key: str, content: IO[bytes], content_type: str | None = None) -> None:
        extra = {"ContentType": content_type} if content_type else {}
        if self._kms_key:
            extra.update(ServerSideEncryption="aws:kms", SSEKMSKeyId=self._kms_key)
        with self._client(key) as client:
            client.upload_fileobj(content, **self._named(key), ExtraArgs=extra)

    def swap(self, key: str, content: bytes, etag: str | None) -> str | None:
        from .aws import status

        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        with self._client(key) as client:
            try:
                return client.put_object(**self._named(key), Body=content, **condition)["ETag"]
            except Exception as error:
                if status(error) in (409, 412) or (etag and status(error) == 404):
                    return None
                raise

    def delete(self, key: str, etag: str | None = None) -> None:
        with self._client(key) as client:
            client.delete_object(**self._named(key), **({"IfMatch": etag} if etag else {}))

    def lock(self, key: str, expiry_s: float) -> Lock:
        return Lease(self, key, expiry_s)

    def _named(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    @contextmanager
    def _client(self, key: str) -> Iterator[Any]:
        """Look up the client on each call, since a client without credentials is discarded."""
        from . import aws

        with aws.explained(self.address(key)):
            yield aws.client(self._env)


class _Progress:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._reported = time.monotonic()
        self._lock = threading.Lock()
        log.info("Downloading %.1f MB from %s", total / 1e6, label)

    def add(self, size: int) -> None:
        with self._lock:
            self._done += size
            if size and (self._done == self._total or time.monotonic() - self._reported > 5):
                self._reported = time.monotonic()
                log.info("Downloaded %d%% from %s", 100 * self._done / self._total, self._label)
