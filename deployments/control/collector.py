"""Writes the ingresses' reports and the gauges to the history, and answers queries on it."""

import asyncio
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...handlers import RequestError
from ...handlers.errors import Unavailable, summary
from ..cluster.state import model_of
from ..telemetry import logs, views
from ..telemetry.figures import REPLICA_GAUGES, Figures
from ..telemetry.history import FINEST_S, History, Key
from ..telemetry.reports import Report, ReportBatch
from ..telemetry.series import Family
from .table import RoutingTable

# A replica or an ingress that has not reported for this long counts as gone.
_GONE_AFTER_S = 2.5 * FINEST_S

_QUESTIONS: dict[str, Callable[..., Any]] = {
    "overview": lambda history, keys, span: views.overview(history, keys, span, time.time()),
    "graphs": lambda history, key, span: views.graphs(history, key, span, time.time()),
    "last_minute": lambda history, keys: [views.last_minute(history, k, time.time()) for k in keys],
    "events": History.events,
    "events_of": lambda history, keys, after: sorted(
        ((key[1], each) for key in keys for each in history.events(key, after)),
        key=lambda pair: pair[1]["number"],
    ),
    "unknown_names": History.unknown_names,
}


class Collector:
    def __init__(self, path: Path, table: Callable[[], RoutingTable | None]) -> None:
        self._path, self._table = path, table
        self._history: History | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="history")
        # Each replica's last report, and its time.
        self._replicas: dict[str, tuple[float, Report]] = {}
        self._deepest: dict[str, float] = {}  # each replica's longest queue since the last sample
        self._ingresses: dict[str, float] = {}
        self._families: dict[str, list[Family]] = {}

    async def add(self, batch: ReportBatch) -> bool:
        """Store a batch of reports, and return whether there are other ingresses.

        If there are, the sender must include its metrics, so that the others can serve them too.
        """
        now = time.monotonic()
        for report in batch.reports:
            if (replica := report.replica) and report.gauges:
                self._replicas[replica] = now, report
                self._deepest[replica] = max(
                    self._deepest.get(replica, 0), report.gauges["queueDepth"]
                )
        self._ingresses[batch.sender] = now
        if batch.families is not None:
            self._families[batch.sender] = batch.families
        await self._in_thread(History.add, batch, time.time())
        return len(self._ingresses) > 1

    async def ask(self, question: str, *arguments: Any) -> Any:
        """Run a named query on the history. Return its result, or a `RequestError`."""
        if question == "families":
            return self._families
        return await self._in_thread(_QUESTIONS[question], *arguments)

    async def read_gauges(self) -> None:
        """Sample the gauges every `FINEST_S`.

        Skip the first interval, before replicas have reported.
        """
        await asyncio.sleep(FINEST_S)
        while True:
            await asyncio.sleep(FINEST_S - time.time() % FINEST_S + 0.01)
            if table := self._table():
                await self._in_thread(History.add_reading, self._reading(table), time.time())

    def _reading(self, table: RoutingTable) -> dict[tuple[Key, int | None], Figures]:
        since = time.monotonic() - _GONE_AFTER_S
        self._replicas = {k: each for k, each in self._replicas.items() if each[0] > since}
        self._ingresses = {k: at for k, at in self._ingresses.items() if at > since}
        self._families = {k: each for k, each in self._families.items() if k in self._ingresses}
        found: defaultdict[tuple[Key, int | None], Figures] = defaultdict(Figures)
        for application, state in table.states.items():
            own = [self._replicas[each][1] for each in state.replicas if each in self._replicas]
            is_down = own and all(each.gauges.get("isDown") for each in own)
            found[("model", model_of(application)), state.revision].sums.update(
                {"failed" if is_down else state.status: 1},
                replicas=len(state.replicas),
                wantedReplicas=state.wanted_replicas,
            )
            for report in own:
                gauges = report.gauges | {"queueDepth": self._deepest.get(str(report.replica), 0)}
                if "gpuPercent" in gauges:  # Show the mean over the replicas, not the sum.
                    gauges["gpuPercent"] /= len(own)
                found[("model", report.name), report.revision].sums.update(
                    {k: round(v) for k, v in gauges.items() if k in REPLICA_GAUGES}
                )
        self._deepest = {k: each[1].gauges["queueDepth"] for k, each in self._replicas.items()}
        return found

    async def _in_thread(self, work: Callable[..., Any], *arguments: Any) -> Any | RequestError:
        def run() -> Any:
            self._history = self._history or History(self._path)
            return work(self._history, *arguments)

        try:
            return await asyncio.wrap_future(self._thread.submit(run))
        except (sqlite3.Error, OSError) as error:
            logs.telemetry_failed("The history cannot be kept", error)
            return Unavailable(f"The history cannot be read. {summary(error)}")
