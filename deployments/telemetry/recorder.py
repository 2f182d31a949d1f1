"""Records one name's request outcomes in the figures, the metrics, the log and the traces.

A request is recorded once, by the process that decides its outcome: a replica, or the ingress if
that answers in the model's place.
"""

import asyncio
import logging
import statistics
import time
from collections import Counter, deque
from typing import Any

from . import logs, tracing
from .figures import Figures
from .metrics import Exporter
from .outcomes import CALLER_LEFT, Observer, RequestOutcome
from .request_log import BURST, Event, RequestLog, level_of, text_of

log = logging.getLogger("rehost")

SLOW_S, SLOW_FACTOR = 1, 10
_FLUSH_S = 0.25
_TIMED_FAILURES = CALLER_LEFT, 504
_RECENT = 256  # how many recent requests the median covers
# Figures that no ingress has collected for this long are dropped, since they would appear in the
# history at the wrong time.
_KEPT_S = 60
_UNUSED_AFTER_S = 3600


class Recorder(Observer):
    def __init__(
        self, name: str, revision: int | None, exporter: Exporter, logs_all: bool = False
    ) -> None:
        self.name, self.revision = name, revision
        self._exporter, self._logs_all = exporter, logs_all
        self._log, self._traces = RequestLog(self._write), tracing.is_on()
        self._figures, self._since = Figures(), time.monotonic()
        self._events: deque[Event] = deque(maxlen=3 * BURST)
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._median_s: float | None = None
        # Buffer the values, since adding them up in bulk is cheaper than doing so for each request.
        self._statuses: list[int] = []
        self._seconds: list[float] = []
        self._stages: list[dict[str, float]] = []
        self._sizes: list[int] = []
        self._is_due = False
        self._used_at = time.monotonic()
        self.deepest = 0  # the longest queue since this was last reset

    @property
    def is_unused(self) -> bool:
        return time.monotonic() - self._used_at > _UNUSED_AFTER_S

    def ended(self, outcome: RequestOutcome) -> None:
        self._flush_later()
        self._statuses.append(outcome.status)
        if outcome.status >= 400 or outcome.seconds > SLOW_S or self._logs_all or self._traces:
            try:
                self._log_and_trace(outcome)
            except Exception as error:
                logs.telemetry_failed("A request cannot be logged or traced", error)
        # A request that fails at once says nothing of latency, and would only lower the median.
        if outcome.status < 400 or outcome.status in _TIMED_FAILURES:
            self._seconds.append(outcome.seconds)
            self._stages.append(outcome.stages)

    def admitted(self, depth: int) -> None:
        if depth > self.deepest:
            self.deepest = depth

    def batch(self, size: int) -> None:
        self._flush_later()
        self._sizes.append(size)

    def worker_lost(self) -> None:
        self._figures.sums["restarts"] += 1
        self._exporter.restarted(self.revision)

    def take(self) -> dict[str, Any]:
        """What has happened since the last call, for the history. It is empty if nothing has."""
        self.flush()
        figures, events = self._figures, list(self._events)
        self._figures, self._since = Figures(), time.monotonic()
        self._events.clear()
        return {"figures": figures.as_data(), "events": events} if figures or events else {}

    def flush(self) -> None:
        if not self._is_due:
            return
        statuses, seconds, sizes = Counter(self._statuses), self._seconds, self._sizes
        by_stage: dict[str, list[float]] = {}
        for stages in self._stages:
            for stage, each in stages.items():
                by_stage.setdefault(stage, []).append(each)
        self._statuses, self._seconds, self._stages, self._sizes = [], [], [], []
        self._is_due, self._median_s = False, None
        self._recent.extend(seconds)
        if time.monotonic() - self._since > _KEPT_S:
            self._figures, self._since = Figures(), time.monotonic()
        figures = self._figures
        figures.statuses.update(statuses)
        figures.add_latencies(seconds)
        figures.sums.update({stage: round(sum(each) * 1e6) for stage, each in by_stage.items()})
        if sizes:
            figures.sums.update(batches=len(sizes), batched=sum(sizes))
        try:
            self._exporter.export(self.revision, statuses, seconds, by_stage, sizes)
        except Exception as error:
            logs.telemetry_failed("Metrics cannot be exported", error)

    def _flush_later(self) -> None:
        if not self._is_due:
            self._is_due, self._used_at = True, time.monotonic()
            asyncio.get_running_loop().call_later(_FLUSH_S, self.flush)

    def _log_and_trace(self, outcome: RequestOutcome) -> None:
        if outcome.is_logged:
            return
        is_slow = outcome.seconds > SLOW_S and self._is_far_above_median(outcome)
        kind = "failed" if outcome.status >= 400 else "slow" if is_slow else "answered"
        if kind != "answered" or self._logs_all:
            self._log.add(kind, outcome, self.revision, may_thin=not self._logs_all)
        if self._traces:
            tracing.add_stages(self.name, self.revision, outcome)

    def _is_far_above_median(self, outcome: RequestOutcome) -> bool:
        if self._median_s is None and (recent := [*self._recent, *self._seconds]):
            self._median_s = statistics.median(recent)
        # A new replica has no median, so its first request is compared with its own work.
        waited_s = outcome.stages.get("ingress", 0) + outcome.stages.get("queue", 0)
        return outcome.seconds > SLOW_FACTOR * (self._median_s or outcome.seconds - waited_s)

    def _write(self, event: Event) -> None:
        log.log(level_of(event), "%s", text_of(event), extra={"label": self.name})
        if event["event"] != "answered":
            self._events.append(event)
