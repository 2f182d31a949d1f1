"""How a request ended, and the interface through which a queue tells that without Ray."""

import logging
from dataclasses import dataclass

from ...handlers import Request

log = logging.getLogger("rehost")

CALLER_LEFT = 499  # nginx's status for it


@dataclass(slots=True)
class Outcome:
    request: Request
    status: int
    seconds: float
    stages: dict[str, float]  # in their order
    key: str | None = None  # the name of the caller's key
    called: str | None = None  # the name that the caller used
    error: str | None = None
    traceback: str | None = None
    is_logged: bool = False  # whether another name's log has its line


class Observer:
    """Logs only the errors of the model's code, as a job needs. A replica passes a `Recorder`."""

    def ended(self, outcome: Outcome) -> None:
        if outcome.traceback:
            self.failed_unheard(outcome.request.id, outcome.traceback)

    def failed_unheard(self, request_id: str, traceback: str) -> None:
        """The model's code failed, and no line for the request will say so."""
        log.error("Request %s failed.\n%s", request_id, traceback)

    def admitted(self, depth: int) -> None:
        """A request was admitted, so that this many are waiting or running."""

    def batch(self, size: int) -> None:
        """A batch of this many requests was formed."""

    def worker_lost(self) -> None:
        """A worker has ended, and will be replaced."""
