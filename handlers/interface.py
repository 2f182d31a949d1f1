"""What a contract offers to the server: requests in, responses out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .errors import RequestError, server_error

# A handler that `serves` one of these answers it as OpenAI's API does.
OPENAI_PATHS = EMBEDDINGS, COMPLETIONS, CHAT = (
    "/v1/embeddings",
    "/v1/completions",
    "/v1/chat/completions",
)

# What `GET /v2` tells the clients of the Open Inference protocol.
INFERENCE_SERVER = {
    "name": "rehost",
    "version": "2",
    "extensions": ["binary_tensor_data", "classification", "model_configuration", "parameters"],
}
# The ingress sets this header if a /v2 path has the name of a model or an endpoint of its own.
CALLED_AS = "x-rehost-called-as"


@dataclass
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


@dataclass
class Response:
    body: bytes = b""
    content_type: str | None = None
    status: int = 200
    headers: list[tuple[str, str]] = field(default_factory=list)
    # Sent after `body`, each as it is made. A handler gives an iterator; the server has them async.
    chunks: Iterator[bytes] | AsyncIterator[bytes] | None = None
    afterwards: Sequence[Callable[[], object]] = ()  # run once the reply is on its way

    @classmethod
    def of_error(cls, error: RequestError, request_id: str) -> Response:
        headers = [("retry-after", "1")] if error.status == 503 else []
        return cls(server_error(error, request_id), "application/json", error.status, headers)

    @classmethod
    def of_plain_error(cls, error: RequestError) -> Response:
        body = error.message.encode(errors="replace")
        return cls(body, "text/plain; charset=utf-8", error.status)


class Handler(ABC):
    """One loaded model. A worker builds it and calls it on its main thread.

    `handle` serves one request. To batch a model call with other requests' it goes through a
    `scheduler.BatchedCall`, and sets `batched` so that the server collects them.
    """

    batched = False
    # True if only rehost's own fast code runs around the batched call. A batch's messages to the
    # replica can then be sent in one write.
    is_tabular = False
    threads = 1  # above 1, `handle` is called from that many threads at once
    batching = "not batched: requests run one at a time"
    starts_a_program = False  # another process runs the model, and may be the one to use a GPU
    stop_s = 2.0  # how long `close` may take

    @abstractmethod
    def handle(self, request: Request) -> Response:
        """Raises `RequestError` to choose a status; any other exception is a 500."""

    def describe(self) -> dict[str, Any]:
        """Facts for the log and for `GET /models/{name}`."""
        return {}

    def serves(self, method: str, path: str) -> bool:
        """Whether `handle` takes this method at this path below the model's address."""
        return method == "POST" and not path

    def host(self, serve: Callable[[], None]) -> None:
        """Run `serve`, which answers requests until the worker is told to stop.

        A handler that needs the main thread runs `serve` on another. Raising `Unhealthy` ends the
        worker.
        """
        serve()

    def close(self) -> None:  # noqa: B027
        """Stops any background work."""

    def error_response(self, error: RequestError, request: Request) -> Response:
        """The error in the shape that this contract's callers know."""
        return Response.of_error(error, request.id)
