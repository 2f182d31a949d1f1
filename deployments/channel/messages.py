"""What the channel adds to the workers' messages, which carry a request and its reply here too."""

from dataclasses import dataclass
from typing import Any, Self

from ...handlers import RequestError
from ...handlers.errors import Busy, ModelNotFound, NotReady, TimedOut, Unavailable
from ...handlers.worker.protocol import Message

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


# From a replica.


@dataclass
class Load(Message):
    """How many requests the replica has from elsewhere. The first one is its greeting."""

    others: int


@dataclass
class Draining(Message):
    """The replica finishes what it was sent, and wants no more."""


@dataclass
class Answer(Message):
    call: int
    value: Any


@dataclass
class Failed(Message):
    """The replica answers in the model's place."""

    call: int
    kind: str
    status: int
    message: str

    @classmethod
    def of(cls, call: int, error: RequestError) -> Self:
        return cls(call, type(error).__name__, error.status, error.message)

    def as_error(self) -> RequestError:
        return _ERRORS.get(self.kind, RequestError)(self.message, self.status)
