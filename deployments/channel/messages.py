"""What the channel adds to the workers' messages, and how a response's parts travel on it."""

from dataclasses import dataclass
from typing import Any

from ...handlers import RequestError, Response
from ...handlers.errors import Busy, ModelNotFound, NotReady, TimedOut, Unavailable
from ...handlers.worker.protocol import Begun, Chunk, Message, Responded
from ..requests.pending import Began, Delayed, End, Head, Outcome

_ERRORS = {each.__name__: each for each in (Busy, ModelNotFound, NotReady, Unavailable, TimedOut)}


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: str  # the first bytes on a connection

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass
class Heartbeat(Message):
    """From either end. A frozen process sends none, while its kernel keeps the connection open."""


# From the ingress, beside `Submit`, `Cancel` and `Taken`.


@dataclass
class Question(Message):
    call: int
    topic: str
    arguments: list[Any]


@dataclass
class Backlog(Message):
    """This replica's share of the asynchronous requests that wait in the ingress."""

    share: float


@dataclass
class Counted(Message):
    """Requests that the ingress answered in this model's place."""

    status: int
    count: int


# From a replica.


@dataclass
class Load(Message):
    """How many requests it has from other connections and its own route. Also its greeting."""

    others: int


@dataclass
class Draining(Message):
    """It finishes what it was sent, and wants no more."""


@dataclass
class Answer(Message):
    call: int
    value: Any


@dataclass
class Postponed(Message):
    call: int


@dataclass
class Ended(Message):
    call: int
    error: str | None
    timed_out: bool


@dataclass
class Failed(Message):
    call: int
    kind: str
    status: int
    message: str


def of_outcome(call: int, part: Outcome) -> Message:
    match part:
        case Began():
            return Begun(call)
        case Response():
            return Responded(
                call, part.status, part.content_type, part.headers, part.body, False, {}
            )
        case Head(response=head):
            return Responded(
                call, head.status, head.content_type, head.headers, head.body, True, {}
            )
        case bytes():
            return Chunk(call, part)
        case End():
            return Ended(call, part.error, part.timed_out)
        case RequestError():
            return Failed(call, type(part).__name__, part.status, part.message)
        case Delayed():
            return Postponed(call)


def to_outcome(message: Message) -> Outcome:
    match message:
        case Begun():
            return Began()
        case Responded():
            headers = [(name, value) for name, value in message.headers]
            response = Response(message.body, message.content_type, message.status, headers)
            return Head(response) if message.streams else response
        case Chunk():
            return message.body
        case Ended():
            return End(message.error, message.timed_out)
        case Failed():
            return _ERRORS.get(message.kind, RequestError)(message.message, message.status)
        case Postponed():
            return Delayed()
    raise ValueError(f"{type(message).__name__} is no part of a response")
