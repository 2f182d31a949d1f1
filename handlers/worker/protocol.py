"""The messages between a replica and its workers.

The messages of one write travel as a length, one JSON header for them all, and their raw bodies.
Nothing is pickled, since the two sides may run different Pythons.
"""

from __future__ import annotations

import json
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..interface import Request

_LENGTH = struct.Struct("!I")
_KINDS: dict[str, type[Message]] = {}
_write_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_read_json = json.JSONDecoder().raw_decode

# Flow control: a stream may be `STREAM_WINDOW` bytes ahead of its reader, in chunks of half that.
STREAM_WINDOW = 2 << 20
MAX_CHUNK = STREAM_WINDOW // 2


def weight(chunk: bytes) -> int:
    """Return a chunk's size for flow control. Even an empty chunk takes memory."""
    return len(chunk) + 128


class Message:
    """A field named `body` travels as the raw bytes."""

    body_at: int | None = None  # its place among the fields

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = cls
        fields = list(getattr(cls, "__annotations__", {}))
        cls.body_at = fields.index("body") if "body" in fields else None


# From the replica.


@dataclass
class Submit(Message):
    """A request. `call` is the number that all later messages about it carry."""

    call: int
    id: str
    method: str
    path: str
    query: str
    headers: dict[str, str]
    body: bytes
    queued_s: float = 0  # how long it has waited in the sender
    key: str | None = None  # the name of the caller's key
    called: str | None = None  # the name that the caller used
    threads: int | None = None  # the most math threads that it may use
    ends_batch: bool = True

    @classmethod
    def of(cls, call: int, request: Request, *rest: Any, **more: Any) -> Submit:
        head = request.id, request.method, request.path, request.query, request.headers
        return cls(call, *head, request.body, *rest, **more)

    def as_request(self) -> Request:
        return Request(self.body, self.headers, self.id, self.method, self.path, self.query)


@dataclass
class Cancel(Message):
    call: int
    is_recorded: bool = False  # whether the ingress has failed the request, and counted that


@dataclass
class Taken(Message):
    """The caller has read chunks of this weight, so the stream may go on."""

    call: int
    weight: int


@dataclass
class JobAnswer(Message):
    question: int
    status: dict[str, Any] | None = None
    error: str | None = None


@dataclass
class Stop(Message):
    """Asks an idle worker to end."""


# From a worker.


@dataclass
class Ready(Message):
    description: dict[str, Any]
    batched: bool
    threads: int  # how many requests it runs at once, if it is not batched
    stop_s: float  # how long it may take to end, once asked


@dataclass
class Described(Message):
    """The description has changed since `Ready`."""

    description: dict[str, Any]


@dataclass
class LoadFailed(Message):
    reason: str


@dataclass
class Begun(Message):
    """Sent before any of the model's code sees the request. Until then it can go elsewhere."""

    call: int


@dataclass
class Raised(Message):
    """The request's code raised an error. The texts are for the log, and quote no body."""

    call: int
    error: str
    traceback: str | None


@dataclass
class Responded(Message):
    call: int
    status: int
    content_type: str | None
    headers: list[tuple[str, str]]
    body: bytes
    streams: bool  # whether chunks and a `StreamEnded` follow
    seconds: dict[str, float]  # by stage


@dataclass
class Chunk(Message):
    call: int
    body: bytes


@dataclass
class StreamEnded(Message):
    call: int
    error: str | None = None
    timed_out: bool = False  # set by the replica or the ingress, when it ends the stream itself


@dataclass
class Finished(Message):
    """The last message about every call, answered or not. Work may go on after a response."""

    call: int
    error: str | None = None  # how the model's code failed


@dataclass
class Progress(Message):
    """A batched call of the model has returned."""


@dataclass
class Retrying(Message):
    """A batched call failed, and is being tried again in parts."""


@dataclass
class Room(Message):
    """A batched worker has room for more requests. `batches` counts those that it has received."""

    batches: int


@dataclass
class Broken(Message):
    """The worker can serve nothing more, and ends."""

    reason: str


@dataclass
class Metric(Message):
    kind: Any
    name: str
    value: float
    tags: dict[str, str]


@dataclass
class JobQuestion(Message):
    question: int
    method: str  # of `Jobs`
    argument: Any


def encode(messages: Iterable[Message]) -> list[bytes]:
    """Encode messages as one header and their bodies, kept separate so that no body is copied."""
    rows, bodies = [], []
    for message in messages:
        row = [*vars(message).values(), type(message).__name__]
        if (at := message.body_at) is not None:
            if body := row[at]:
                bodies.append(body)
            row[at] = len(body)
        rows.append(row)
    header = _write_json(rows).encode()
    return [_LENGTH.pack(len(header)) + header, *bodies]


class Decoder:
    """Takes a stream of bytes, cut anywhere, and gives each message once its body is there."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._rows: deque[list[Any]] = deque()

    def feed(self, data: bytes) -> Iterator[Message]:
        buffer, rows = self._buffer, self._rows
        buffer += data
        while rows or self._read_header():
            kind = _KINDS[rows[0][-1]]
            if (at := kind.body_at) is not None:
                if len(buffer) < (size := rows[0][at]):
                    return
                with memoryview(buffer) as view:
                    rows[0][at] = view[:size].tobytes()
                del buffer[:size]
            yield kind(*rows.popleft()[:-1])

    def _read_header(self) -> bool:
        buffer = self._buffer
        if len(buffer) < _LENGTH.size:
            return False
        if len(buffer) < (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            return False
        self._rows += _read_json(buffer[_LENGTH.size : end].decode())[0]
        del buffer[:end]
        return True
