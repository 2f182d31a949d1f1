"""The messages that the channel adds to the worker protocol, which carries requests and replies."""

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
    """Sent by both ends to detect a frozen process, whose kernel keeps the connection open."""


# The ingress sends these, in addition to `Submit`, `Cancel` and `Taken`.


@dataclass
class Question(Message):
    call: int
    topic: str
    arguments: list[Any]


@dataclass
class BacklogShare(Message):
    """This replica's share of the asynchronous requests that wait in the ingress."""

    share: float


# A replica sends these.


@dataclass
class Load(Message):
    """The number of requests that the replica has from other senders.

    The first `Load` on a connection also confirms that the secret was accepted.
    """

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
    """An error that comes from the replica rather than from the model."""

    call: int
    kind: str
    status: int
    message: str

    @classmethod
    def of(cls, call: int, error: RequestError) -> Self:
        return cls(call, type(error).__name__, error.status, error.message)

    def as_error(self) -> RequestError:
        return _ERRORS.get(self.kind, RequestError)(self.message, self.status)
