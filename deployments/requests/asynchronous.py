"""An asynchronous request, as a protocol hands it over and as it is stored."""

import json
import time
import uuid
from dataclasses import asdict, dataclass, field
from typing import Literal, Self

VERSION = 2  # Version 1 had no `failure` and no `digest`.


@dataclass
class AsyncRequest:
    """An asynchronous request. The names of these fields are the keys of the stored record."""

    headers: dict[str, str]  # the headers to pass to the model
    body: bytes = b""
    input: str | None = None  # an S3 address, in place of the body
    folder: str = ""  # a subfolder of the output and failure locations
    filename: str | None = None
    ttl_s: float = 6 * 3600  # how long it may wait
    timeout_s: float | None = None
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    accepted_at: float = field(default_factory=time.time)
    owner: str = ""  # the replica of the ingress that took it
    failure: str = ""  # the failure location that the caller was given
    digest: str = ""  # the digest of the result that was about to be written

    @property
    def output_key(self) -> str:
        return f"{self.folder}/{self.filename or f'{self.id}.out'}".lstrip("/")

    @property
    def failure_key(self) -> str:
        return f"{self.folder}/{self.filename or self.id}-error.out".lstrip("/")

    def as_record(self) -> bytes:
        """A line of JSON, then the body."""
        head = {"version": VERSION, **asdict(self)}
        del head["body"]
        return json.dumps(head).encode() + b"\n" + self.body

    @classmethod
    def from_record(cls, record: bytes) -> Self:
        """Parse a stored record.

        Raises `ValueError` if it is malformed or of an unknown version.
        """
        line, _, body = record.partition(b"\n")
        try:
            head = json.loads(line)
            if (version := head.pop("version")) not in (1, VERSION):
                raise ValueError(
                    f"it has version {version!r}, and this release reads up to {VERSION}"
                )
            return cls(**head, body=body)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(repr(error)) from None


@dataclass(frozen=True)
class Receipt:
    """Tells the caller where the result will be written."""

    output: str
    failure: str


@dataclass(frozen=True)
class AsyncStatus:
    state: Literal["unknown", "waiting", "running", "answered", "failed"]
    result: bytes = b""
    ended_at: float = 0
