"""Stores an endpoint's asynchronous requests and their results. Every call here blocks."""

import hashlib
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from ....configs import Address
from ....configs.endpoint import Async
from ....handlers import Response
from ....handlers.errors import BadRequest, Forbidden
from ....sources import Outage, SourceError, places
from ....sources.errors import NoCredentials
from ....sources.places import Place
from ...requests.asynchronous import AsyncRequest, AsyncStatus, Receipt

Result = Literal["answered", "failed"]

_FOLDER = ".pending"
_ID = re.compile(r"[0-9a-f-]{36}")


def is_refusal(error: Exception) -> bool:
    """Whether the store refused the call, as opposed to being unreachable."""
    return isinstance(error, SourceError) and not isinstance(error, Outage | NoCredentials)


class Records:
    def __init__(self, endpoint: str, settings: Async) -> None:
        self._settings, self._folder = settings, f"{_FOLDER}/{endpoint}/"
        self._outputs = self._place(settings.output)
        self._failures = self._place(settings.failure or settings.output)

    def check_permissions(self) -> None:
        """Makes each kind of call that a request will need, and raises if one fails."""
        key = f"{self._folder}rights"
        for place in {each.root: each for each in (self._outputs, self._failures)}.values():
            place.write(key, io.BytesIO(b"rehost tried its rights here.\n"))
            place.read(key)
            next(place.entries(key), None)
            _remove(place, key)

    def require_allowed(self, queued: AsyncRequest) -> None:
        """Refuses an input that callers may not name, and a result outside the output path."""
        _require_inside(queued)
        if not queued.input:
            return
        allowed = self._settings.allowed_inputs
        # S3 takes `..` literally, but a gateway in front of it may not.
        is_plain = not {".", "..", _FOLDER} & set(re.split(r"[/\\]", queued.input))
        if not (is_plain and queued.input.startswith(tuple(allowed))):
            raise Forbidden(
                "The InputLocation is not below this endpoint's `async.inputs` "
                f"({', '.join(allowed) or 'none'}). Put the object there, or add its prefix."
            )

    def add(self, queued: AsyncRequest) -> Receipt:
        try:
            self._outputs.prepare(queued.output_key)
            self._failures.prepare(queued.failure_key)
        except ValueError as error:
            raise BadRequest(f"Use another Filename or S3OutputPathExtension: {error}.") from None
        queued.failure = self._failures.root
        self._write(queued)
        return Receipt(
            self._outputs.address(queued.output_key), self._failures.address(queued.failure_key)
        )

    def ids(self) -> Iterator[str]:
        """The ids of the unfinished requests, oldest first."""
        for entry in sorted(self._outputs.entries(self._folder), key=lambda each: each.modified):
            if entry.size and _ID.fullmatch(name := entry.key.removeprefix(self._folder)):
                yield name

    def read(self, request_id: str) -> AsyncRequest | None:
        """Read a stored request.

        Raises `ValueError` if its format is unknown or its paths are unsafe.
        """
        if not (record := self._outputs.read(self._folder + request_id)):
            return None
        queued = AsyncRequest.from_record(record)
        try:
            _require_inside(queued)
        except BadRequest as error:
            raise ValueError(error.message) from None
        return queued

    def result(self, queued: AsyncRequest) -> Result | None:
        """The outcome that is already stored, if any."""
        if _holds(self._outputs, queued.output_key, queued):
            return "answered"
        try:
            return (
                "failed" if _holds(self._failures_of(queued), queued.failure_key, queued) else None
            )
        except SourceError:
            if queued.digest:  # Without a digest, no failure was about to be written.
                raise
            return None

    def announce(self, queued: AsyncRequest, response: Response) -> None:
        """Saves the result's digest in the record, if the file's name will not identify it."""
        if queued.filename or response.status >= 300:
            digest = _digest(response.body)
            if digest != queued.digest:
                self._write(replace(queued, digest=digest))
                queued.digest = digest

    def finish(self, queued: AsyncRequest, response: Response) -> None:
        place, key = self._outputs, queued.output_key
        if response.status >= 300:
            place, key = self._failures_of(queued), queued.failure_key
        place.write(key, io.BytesIO(response.body), response.content_type)

    def remove(self, request_id: str) -> None:
        _remove(self._outputs, self._folder + request_id)

    def progress(self, request_id: str) -> AsyncStatus:
        if not _ID.fullmatch(request_id):
            return AsyncStatus("unknown")
        # Look for the record first, since it is deleted only after the result is written.
        record, queued = (
            self._outputs.find(self._folder + request_id),
            AsyncRequest({}, id=request_id),
        )
        if entry := self._outputs.find(queued.output_key):
            return AsyncStatus("answered", self._outputs.read(entry.key) or b"", entry.modified)
        if self._failures.find(queued.failure_key):
            return AsyncStatus("failed")
        return AsyncStatus("waiting" if record and record.size else "unknown")

    def _write(self, queued: AsyncRequest) -> None:
        self._outputs.write(self._folder + queued.id, io.BytesIO(queued.as_record()))

    def _failures_of(self, queued: AsyncRequest) -> Place:
        """Return the failure location that the caller was given, even if the config has changed."""
        # Whoever can write to the bucket must not be able to aim a record at this node's disk.
        is_trusted = Address(queued.failure).is_s3 or Address(self._outputs.root).is_local
        return self._place(queued.failure) if queued.failure and is_trusted else self._failures

    def _place(self, address: str) -> Place:
        return places.at(address, is_private=True, kms_key=self._settings.kms_key)


def _require_inside(queued: AsyncRequest) -> None:
    for key in (queued.output_key, queued.failure_key):
        if not places.stays_inside(key) or _FOLDER in key.split("/"):
            raise BadRequest("Filename and S3OutputPathExtension must stay below the output path.")


def _holds(place: Place, key: str, queued: AsyncRequest) -> bool:
    """Return whether the file at `key` holds this request's result.

    If the caller chose the file's name, it may be an earlier request's, so compare its digest.
    """
    if not queued.filename:
        return bool(place.find(key))
    return bool(queued.digest and place.find(key)) and _digest(place.read(key)) == queued.digest


def _digest(content: bytes | None) -> str:
    return hashlib.sha256(content or b"").hexdigest()


def _remove(place: Place, key: str) -> None:
    try:
        place.delete(key)
    except SourceError as error:
        if not is_refusal(error):
            raise
        # AWS's policy for asynchronous endpoints lacks s3:DeleteObject, so empty the file instead.
        place.write(key, io.BytesIO())
