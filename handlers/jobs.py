"""Long jobs: how a handler hands one to the server, and what the server's workers call."""

from __future__ import annotations

import json
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from .errors import Unavailable
from .interface import Handler, Request, Response

# The paths of the two requests that a job's worker takes.
RUN, COMPLETE = "/run", "/complete"

JobState = Literal[
    "enqueuing", "running", "succeeded", "completed_with_failures",
    "enqueue_failed", "worker_error", "timed_out", "stopped", "unexpected_error",
]  # fmt: skip


@dataclass(frozen=True)
class Job:
    id: str
    spec: dict[str, Any]  # the contract's own record, which workers get in `Placement.job`
    reader: str  # the module whose `batches(items)` yields the job's batches, as JSON values
    items: dict[str, Any]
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


class Jobs:
    """The server's interface for jobs, which outlive the replica that started them.

    This base class is used when no server is running, and cannot start a job.
    """

    def start(self, job: Job) -> None:
        raise Unavailable("Jobs need a running server.")

    def status(self, job_id: str) -> JobStatus | None:
        return None

    def stop(self, job_id: str) -> JobStatus | None:
        return None


class JobWorker(Handler):
    """What a contract loads when its placement has a job."""

    @abstractmethod
    def run(self, batch_id: str, payload: Any) -> None: ...

    @abstractmethod
    def complete(self) -> None:
        """Called on one worker, after the last batch."""

    def serves(self, method: str, path: str) -> bool:
        return path in (RUN, COMPLETE)

    def handle(self, request: Request) -> Response:
        if request.path == RUN:
            self.run(request.id, json.loads(request.body))
        else:
            self.complete()
        return Response()
