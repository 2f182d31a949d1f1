"""Endpoints' metrics, and each one's last error in a capture, a shadow or a backlog."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from ....configs.endpoint import DEFAULT_VARIANT
from ....handlers import RequestError, Response
from ...requests.pending import PendingRequest
from ...telemetry.outcomes import RequestOutcome
from ...telemetry.series import Series

log = logging.getLogger("rehost")

_FLUSH_S = 0.25


@dataclass(slots=True)
class Hop:
    """Tracks one request as it passes through one endpoint."""

    endpoint: str
    began_at: float = field(default_factory=time.monotonic)
    tried: list[str] = field(default_factory=list)  # the variants that were tried, in order
    is_canary: bool = False

    @property
    def variant(self) -> str:
        return self.tried[-1] if self.tried else DEFAULT_VARIANT


class Counts:
    def __init__(self, record: Callable[[str, bool, RequestOutcome], None]) -> None:
        """`record` takes an endpoint's name, whether its canary was chosen, and the outcome."""
        self._record = record

        def counter(name: str, text: str, *labels: str) -> Series:
            return Series("counter", f"rehost_{name}_requests", text, ("endpoint", *labels))

        self._requests = counter("endpoint", "Answered requests.", "variant", "status")
        self._results = {
            "shadow": counter("shadow", "Copies, by how the shadow's answer compared.", "result"),
            "captured": counter("captured", "Requests that were drawn for capture.", "result"),
            "async": counter("async", "Asynchronous requests that ended.", "result"),
        }
        self._backlog = Series(
            "gauge", "rehost_async_backlog", "Unfinished asynchronous requests.", ("endpoint",)
        )
        self._backlog_sizes: dict[str, dict[str, int]] = {}
        self._unsent: Counter[tuple[str, str, int]] = Counter()
        self.last_errors: dict[str, str] = {}

    def answered(self, hop: Hop, pending: PendingRequest, response: Response) -> None:
        """Count a response. A stream is counted when it ends."""
        if isinstance(response.chunks, AsyncIterator):
            response.chunks = self._streamed(hop, pending, response.chunks, response.status)
        else:
            self.request(hop, pending, response.status)

    def failed(self, hop: Hop, pending: PendingRequest, error: RequestError) -> None:
        """Count a failure, and write it to the endpoint's log unless it is already logged."""
        self.request(hop, pending, error.status, None if error.is_logged else error.message)
        error.is_logged = True

    def request(
        self, hop: Hop, pending: PendingRequest, status: int, to_log: str | None = None
    ) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_later(_FLUSH_S, self._flush)
        self._unsent[hop.endpoint, hop.variant, status] += 1
        outcome = pending.outcome(status, time.monotonic() - hop.began_at, {}, to_log)
        outcome.is_logged = to_log is None
        self._record(hop.endpoint, hop.is_canary, outcome)

    def result(self, kind: str, endpoint: str, result: str, count: int = 1) -> None:
        self._results[kind].record(count, {"endpoint": endpoint, "result": result})

    def backlog(self, endpoint: str, output: str, size: int) -> None:
        """Record a backlog's size. An endpoint has several if its `async.output` has changed."""
        sizes = self._backlog_sizes.setdefault(endpoint, {})
        sizes[output] = size
        self._backlog.record(sum(sizes.values()), {"endpoint": endpoint})

    def report(self, endpoint: str, problem: str) -> None:
        if self.last_errors.get(endpoint) != problem:
            log.warning("Endpoint %s: %r", endpoint, problem)
        self.last_errors[endpoint] = problem

    async def _streamed(
        self, hop: Hop, pending: PendingRequest, chunks: AsyncIterator[bytes], status: int
    ) -> AsyncIterator[bytes]:
        try:
            async for chunk in chunks:
                yield chunk
        finally:
            self.request(hop, pending, pending.ended_as or status)

    def _flush(self) -> None:
        for (endpoint, variant, status), count in self._unsent.items():
            labels = {"endpoint": endpoint, "variant": variant, "status": str(status)}
            self._requests.record(count, labels)
        self._unsent.clear()
