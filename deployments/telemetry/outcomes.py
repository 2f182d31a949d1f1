"""A request's outcome, and the interface through which a queue reports it without needing Ray."""

import logging
from dataclasses import dataclass

from ...handlers import Request

log = logging.getLogger("rehost")

CALLER_LEFT = 499  # nginx's status for a client that closed the connection


@dataclass(slots=True)
class RequestOutcome:
    request: Request
    status: int
    seconds: float
    stages: dict[str, float]  # the seconds spent in each stage, in order
    key: str | None = None  # the name of the caller's key
    called: str | None = None  # the name that the caller used
    error: str | None = None
    traceback: str | None = None
    is_logged: bool = False  # whether it is already logged under another name


class Observer:
    """The default observer, for jobs: it logs only the model's errors.

    A replica uses a `Recorder`.
    """

    def ended(self, outcome: RequestOutcome) -> None:
        if outcome.traceback:
            self.failed_unheard(outcome.request.id, outcome.traceback)

    def failed_unheard(self, request_id: str, traceback: str) -> None:
        """Log an error in the model's code that no line of the request log will report."""
        log.error("Request %s failed.\n%s", request_id, traceback)

    def admitted(self, depth: int) -> None:
        """Called when a request is admitted, with the number that are now waiting or running."""

    def batch(self, size: int) -> None:
        """A batch of this many requests was formed."""

    def worker_lost(self) -> None:
        """A worker has ended, and will be replaced."""
