"""Endpoints' metrics, and each one's last error in a capture, a shadow or a backlog."""

import asyncio
import logging
from collections import Counter

from ...telemetry.series import Series

log = logging.getLogger("rehost")

_FLUSH_S = 0.25


class Counts:
    def __init__(self) -> None:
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

    def request(self, endpoint: str, variant: str, status: int) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_later(_FLUSH_S, self._flush)
        self._unsent[endpoint, variant, status] += 1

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
