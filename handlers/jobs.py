"""Long jobs: how a handler hands one to the server, and what the server's workers call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from .errors import NotFound
from .interface import Handler, Request, Response

JobState = Literal[
    "enqueuing", "running", "succeeded", "completed_with_failures",
    "enqueue_failed", "worker_error", "timed_out", "stopped", "unexpected_error",
]  # fmt: skip


@dataclass(frozen=True)
class Job:
    id: str
    spec: dict[str, Any]  # the contract's own record, which workers get in `Placement.job`
    batches: Callable[[], Iterator[Any]]  # is pickled, and yields JSON values
    workers: int
    attempts: int = 1  # for a batch that raises
    timeout_s: float | None = None


@dataclass
class JobStatus:
    spec: dict[str, Any]
    state: JobState = "enqueuing"
    total: int = 0
    waiting: int = 0
    succeeded: int = 0
    failed: int = 0
    seconds: float = 0  # spent on the batches that succeeded
    workers: dict[str, int] = field(default_factory=dict)  # by state
    ended: float | None = None
    error: str | None = None


class Jobs(ABC):
    """The server's side. A job outlives the replica that started it."""

    @abstractmethod
    def start(self, job: Job) -> None: ...

    @abstractmethod
    def status(self, job_id: str) -> JobStatus | None: ...

    @abstractmethod
    def stop(self, job_id: str) -> JobStatus | None: ...


class JobWorker(Handler):
    """What a contract loads when its placement has a job."""

    @abstractmethod
    def run(self, batch_id: str, payload: Any) -> None: ...

    @abstractmethod
    def complete(self) -> None:
        """Called on one worker, after the last batch."""

    def handle(self, request: Request) -> Response:
        raise NotFound("A job's worker takes no requests.")
