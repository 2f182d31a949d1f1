"""Endpoints' metrics, and each one's last error in a capture, a shadow or a backlog."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ....configs.endpoint import DEFAULT_VARIANT
from ....handlers import RequestError, Response
from ...requests.pending import PendingRequest
from ...telemetry.outcomes import Outcome
from ...telemetry.series import Series

log = logging.getLogger("rehost")

_FLUSH_S = 0.25


@dataclass(slots=True)
class Passage:
    """One request's way through one endpoint."""

    endpoint: str
    began_at: float = field(default_factory=time.monotonic)
    tried: list[str] = field(default_factory=list)  # each variant that got it
    is_canary: bool = False

    @property
    def variant(self) -> str:
        return self.tried[-1] if self.tried else DEFAULT_VARIANT


class Counts:
    def __init__(self, record: Callable[[str, bool, Outcome], None]) -> None:
        """`record` takes an endpoint's name, whether its canary was drawn, and the outcome."""
        self._record = record

        def counter(name: str, text: str, *labels: str) -> Series:
            return Series("counter", f"rehost_{name}_requests", text, ("endpoint", *labels))

        self._requests = counter("endpoint", "Answered requests.", "variant", "status")
        self._results = {
            "shadow": counter("shadow", "Copies, by how the shadow's answer compared.", "result"),
            "captured": counter("captured", "Requests that were drawn for capture.", "result"),
            "async": counter("async", "Asynchronous requests that ended.", "result"),
        }
        self._backlog = Series("gauge", "rehost_async_backlog", "Unfinished ones.", ("endpoint",))
        self._backlog_sizes: dict[str, dict[str, int]] = {}
        self._unsent: Counter[tuple[str, str, int]] = Counter()
        self.last_errors: dict[str, str] = {}

    def request(
        self, passage: Passage, pending: PendingRequest, end: Response | RequestError
    ) -> None:
        """It gets a line in the endpoint's log only if it failed, and no model's log says so."""
        if not self._unsent:
            asyncio.get_running_loop().call_later(_FLUSH_S, self._flush)
        self._unsent[passage.endpoint, passage.variant, end.status] += 1
        outcome = pending.outcome(end.status, time.monotonic() - passage.began_at, {})
        outcome.is_logged = True
        if isinstance(end, RequestError):
            outcome.error, outcome.is_logged, end.is_logged = end.message, end.is_logged, True
        self._record(passage.endpoint, passage.is_canary, outcome)

    def result(self, kind: str, endpoint: str, result: str, count: int = 1) -> None:
        self._results[kind].record(count, {"endpoint": endpoint, "result": result})

    def backlog(self, endpoint: str, output: str, size: int) -> None:
        """An endpoint whose `async.output` has changed has a backlog in each."""
        sizes = self._backlog_sizes.setdefault(endpoint, {})
        sizes[output] = size
        self._backlog.record(sum(sizes.values()), {"endpoint": endpoint})

    def report(self, endpoint: str, problem: str) -> None:
        if self.last_errors.get(endpoint) != problem:
            log.warning("Endpoint %s: %r", endpoint, problem)
        self.last_errors[endpoint] = problem

    def _flush(self) -> None:
        for (endpoint, variant, status), count in self._unsent.items():
            labels = {"endpoint": endpoint, "variant": variant, "status": str(status)}
            self._requests.record(count, labels)
        self._unsent.clear()
