"""What a contract offers to the server: requests in, responses out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .errors import RequestError, server_error


@dataclass(slots=True)
class Request:
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)  # names in lower case
    id: str = ""
    method: str = "POST"
    path: str = ""  # below the model's own address
    query: str = ""

    @property
    def content_type(self) -> str | None:
        return self.headers.get("content-type")


@dataclass(slots=True)
class Response:
    body: bytes = b""
    content_type: str | None = None
    status: int = 200
    headers: list[tuple[str, str]] = field(default_factory=list)
    chunks: Iterator[bytes] | None = None  # sent after `body`, each as it is made
    refusal: str | None = None  # the kind of error, when the server answered in the model's stead
    afterwards: Sequence[Callable[[], object]] = ()  # run once the reply is on its way

    @classmethod
    def of_error(cls, error: RequestError, request_id: str) -> "Response":
        headers = [("retry-after", "1")] if error.status == 503 else []
        return cls(server_error(error, request_id), "application/json", error.status, headers)


class Handler(ABC):
    """One loaded model. The server builds it and calls it on the same thread.

    `handle` serves one request. To share a model call with other requests it goes through a
    `joining.SharedCall`, and sets `joins_requests` so that the server collects them.
    """

    joins_requests = False
    threads = 1  # above 1, `handle` is called from that many threads at once
    batching = "not batched: requests run one at a time"

    @abstractmethod
    def handle(self, request: Request) -> Response:
        """Raises `RequestError` to choose a status; any other exception is a 500."""

    def describe(self) -> dict[str, Any]:
        """Facts for the log and for `GET /models/{name}`."""
        return {}

    def serves(self, method: str, path: str) -> bool:
        """Whether `handle` takes this method at this path below the model's address."""
        return method == "POST" and not path

    def close(self) -> None:  # noqa: B027
        """Stops any background work."""

    def error_response(self, error: RequestError, request: Request) -> Response:
        """The error in the shape that this contract's callers know."""
        return Response.of_error(error, request.id)
