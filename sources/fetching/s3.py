"""Archives, files and prefixes on S3."""

from __future__ import annotations

import io
import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

import boto3
import botocore.exceptions as aws_errors
import urllib3.exceptions
from boto3.exceptions import RetriesExceededError
from botocore.config import Config

from .. import cache
from ..compat import removeprefix, removesuffix
from ..errors import Missing, NoCredentials, Outage, SourceError
from ..layout import is_litter
from . import archives

log = logging.getLogger("rehost")

# It is part of each version's name. Under format 1, a model could write to the cache's files.
_FORMAT = 2
_UNREACHABLE = (
    aws_errors.ConnectionError,
    aws_errors.HTTPClientError,
    aws_errors.IncompleteReadError,
    RetriesExceededError,
    urllib3.exceptions.SSLError,  # botocore passes this one on from the middle of a body.
)
_BLOCK = 1 << 16
_RESUME_PAUSES_S = (0, 0.1, 0.2, 0.5, 1)
_NO_CREDENTIALS = (aws_errors.NoCredentialsError, aws_errors.CredentialRetrievalError)
_UNLABELLED = "binary/octet-stream"  # S3 gives this type to an object that was put with none.


@dataclass(frozen=True)
class Object:
    key: str
    size: int
    etag: str
    modified: float
    content_type: str | None = None  # A listing does not give it.


def split(address: str) -> tuple[str, str]:
    bucket, _, key = removeprefix(address, "s3://").partition("/")
    return bucket, key


class Bucket:
    """One bucket, reached with a model's own variables before those of the process."""

    def __init__(self, name: str, env: Mapping[str, str]) -> None:
        self.name, self._env = name, env

    @property
    def _client(self) -> Any:
        """Looked up for each call, since a client that lacks credentials is thrown away."""
        return _client(self._env)

    def objects(self, prefix: str) -> Iterator[Object]:
        """The files whose keys start with `prefix`, a page at a time."""
        with self._explained(prefix):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.name, Prefix=prefix):
                for item in page.get("Contents", []):
                    if not item["Key"].endswith("/"):
                        modified = item["LastModified"].timestamp()
                        yield Object(item["Key"], item["Size"], item["ETag"], modified)

    def find(self, key: str) -> Object | None:
        """Asks for the one key, which needs no right to list the bucket."""
        if not key or key.endswith("/"):
            return None
        with self._explained(key):
            try:
                head = self._client.head_object(Bucket=self.name, Key=key)
            except aws_errors.ClientError as error:
                if _status(error) == 404:
                    return None
                # A right to list only below a prefix gives 403 for the prefix itself.
                if _status(error) == 403 and next(self.objects(f"{key}/"), None):
                    return None
                raise
        kind = None if head.get("ContentType") == _UNLABELLED else head.get("ContentType")
        modified = head["LastModified"].timestamp()
        return Object(key, head["ContentLength"], head["ETag"], modified, kind)

    def open(self, key: str, etag: str | None = None) -> Any:
        """The object's body, as a stream. With `etag`, no other version of it is read."""
        return _Body(self, key, etag)

    def read(self, key: str) -> bytes:
        with closing(self.open(key)) as body:
            return body.read()

    def swap(self, key: str, content: bytes, etag: str | None) -> str | None:
        """Writes only over that ETag, or with None only where nothing is.

        Returns the new ETag, or None if the condition failed.
        """
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        with self._explained(key):
            try:
                reply = self._client.put_object(
                    Bucket=self.name, Key=key, Body=content, **condition
                )
            except aws_errors.ClientError as error:
                if _status(error) in (409, 412) or (etag and _status(error) == 404):
                    return None
                raise
        return reply["ETag"]

    def upload(
        self, key: str, content: IO[bytes], content_type: str | None, kms_key: str | None = None
    ) -> None:
        """The object appears whole or not at all."""
        with self._explained(key):
            extra = {"ContentType": content_type} if content_type else {}
            if kms_key:
                extra.update(ServerSideEncryption="aws:kms", SSEKMSKeyId=kms_key)
            self._client.upload_fileobj(content, self.name, key, extra)

    def delete(self, key: str, etag: str | None = None) -> None:
        condition = {"IfMatch": etag} if etag else {}
        with self._explained(key):
            self._client.delete_object(Bucket=self.name, Key=key, **condition)

    def download(self, objects: Sequence[Object], prefix: str, folder: Path) -> None:
        """Writes each object below `folder`, at its key less `prefix`."""
        progress = _Progress(f"s3://{self.name}/{prefix}", sum(item.size for item in objects))

        def download_one(item: Object) -> None:
            relative = PurePosixPath(removeprefix(item.key, prefix).lstrip("/"))
            if ".." in relative.parts:
                raise SourceError(f"The key {item.key!r} points outside its prefix. Rename it.")
            path = folder / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._explained(item.key):
                self._client.download_file(self.name, item.key, str(path), Callback=progress.add)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(download_one, objects))

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        address = f"s3://{self.name}/{key}"
        try:
            yield
        except _UNREACHABLE as error:
            raise Outage(f"{address} cannot be reached: {error}.") from None
        except _NO_CREDENTIALS as error:
            _client_with.cache_clear()  # A client looks for credentials only when it is made.
            raise NoCredentials(f"{address} cannot be used: {error}") from None
        except aws_errors.ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in ("ExpiredToken", "InvalidAccessKeyId"):
                _client_with.cache_clear()
                raise NoCredentials(
                    f"S3 refused the credentials for {address} ({code}). Renew them."
                ) from None
            if (
                _status(error) >= 500
                or _status(error) in (408, 412, 429)
                or code == "RequestTimeout"
            ):
                raise Outage(f"S3 failed on {address} ({code}).") from None
            if code == "NoSuchKey":
                raise Missing(f"{address} does not exist.") from None
            raise SourceError(
                f"S3 refused {address} ({code}). Check the address, AWS_REGION, and what the "
                "node's credentials allow."
            ) from None
        except (aws_errors.BotoCoreError, ValueError) as error:
            raise SourceError(f"{address} cannot be used: {error}") from None


class _Body(io.BufferedIOBase):
    """An object's body. A read that breaks off goes on from where it was, in the same version."""

    _stream: Any = None

    def __init__(self, bucket: Bucket, key: str, etag: str | None) -> None:
        self._bucket, self._key, self._position = bucket, key, 0
        with bucket._explained(key):
            reply = self._get(**({"IfMatch": etag} if etag else {}))
        self._stream, self._etag, self._size = reply["Body"], reply["ETag"], reply["ContentLength"]

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end = self._size if size is None or size < 0 else min(self._position + size, self._size)
        content = io.BytesIO()
        while self._position < end:
            content.write(self.read1(end - self._position))
        return content.getvalue()

    def read1(self, size: int = -1) -> bytes:
        if not size or self._position == self._size:
            return b""
        with self._bucket._explained(self._key):
            for pause_s in _RESUME_PAUSES_S:
                with suppress(*_UNREACHABLE):
                    return self._next_block(size)
                time.sleep(pause_s)
            return self._next_block(size)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _next_block(self, size: int) -> bytes:
        """A block that breaks off is lost whole, so blocks are small."""
        if self._stream is None:
            self._stream = self._get(Range=f"bytes={self._position}-", IfMatch=self._etag)["Body"]
        try:
            block = self._stream.read(size if 0 < size < _BLOCK else _BLOCK)
        except Exception:
            self._hang_up()
            raise
        self._position += len(block)
        return block

    def _get(self, **conditions: str) -> Any:
        bucket = self._bucket
        return bucket._client.get_object(Bucket=bucket.name, Key=self._key, **conditions)

    def _hang_up(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None


def fetch(address: str, env: Mapping[str, str], max_bytes: int) -> Path:
    name, key = split(address)
    bucket = Bucket(name, env)
    single = bucket.find(key)
    if single and not single.size and next(bucket.objects(f"{key}/"), None):
        single = None  # Some tools mark a folder with an empty object of its name.
    if single:
        prefix, objects = removesuffix(key, PurePosixPath(key).name), [single]
    else:
        prefix = f"{key.rstrip('/')}/".lstrip("/")
        objects = [o for o in bucket.objects(prefix) if not is_litter(removeprefix(o.key, prefix))]
        folders = {str(parent) for each in objects for parent in PurePosixPath(each.key).parents}
        objects = [o for o in objects if o.size or removesuffix(o.key, "_$folder$") not in folders]
    if not objects:
        raise Missing(f"{address} does not exist: no object has that key or lies under it.")
    if sum(item.size for item in objects) > max_bytes:
        raise SourceError(
            f"{address} holds more than {max_bytes / 1e9:g} GB. "
            "Raise max_unpacked_gb if that is expected."
        )
    # A prefix that holds one archive and nothing else is how training jobs leave their output.
    lone = removeprefix(objects[0].key, prefix) if len(objects) == 1 else None

    def fill(folder: Path) -> None:
        bucket.download(objects, prefix, folder)
        if lone and archives.is_archive(folder / lone):
            with tempfile.TemporaryDirectory(dir=folder) as aside:
                packed = (folder / lone).rename(Path(aside, "archive"))
                archives.unpack(packed, folder, max_bytes, address)

    folder = cache.cached(
        address, repr([_FORMAT, *((o.key, o.etag, o.size) for o in objects)]), fill
    )
    return folder / lone if single and lone and (folder / lone).is_file() else folder


def _client(own: Mapping[str, str]) -> Any:
    def of_aws(env: Mapping[str, str]) -> frozenset[tuple[str, str]]:
        return frozenset(pair for pair in env.items() if pair[0].startswith("AWS_"))

    return _client_with(of_aws(own), of_aws(os.environ))


@lru_cache(16)  # Making one takes longer than fetching a small archive.
def _client_with(*variables: frozenset[tuple[str, str]]) -> Any:
    own, inherited = map(dict, variables)

    def setting(*names: str) -> str | None:
        return next((env[n] for env in (own, inherited) for n in names if env.get(n)), None)

    session = boto3.Session(
        aws_access_key_id=own.get("AWS_ACCESS_KEY_ID"),
        aws_secret_access_key=own.get("AWS_SECRET_ACCESS_KEY"),
        aws_session_token=own.get("AWS_SESSION_TOKEN"),
        profile_name=own.get("AWS_PROFILE"),
        region_name=setting("AWS_REGION", "AWS_DEFAULT_REGION"),
    )
    return session.client(
        "s3",
        endpoint_url=setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
        config=Config(retries={"mode": "standard"}, connect_timeout=10, max_pool_connections=40),
    )


# A forked process must not share its parent's connections.
os.register_at_fork(after_in_child=_client_with.cache_clear)


def _status(error: aws_errors.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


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
