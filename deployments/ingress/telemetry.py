"""Sends the replicas' and this ingress's reports to control, and queries control's history."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...handlers import RequestError
from ...handlers.errors import Unavailable
from ..channel.link import Link
from ..cluster import peers
from ..cluster.state import State, Status, model_of
from ..requests.background import spawn
from ..telemetry import logs, metrics, series
from ..telemetry.history import FINEST_S
from ..telemetry.outcomes import RequestOutcome
from ..telemetry.recorder import Recorder
from ..telemetry.reports import Report, ReportBatch, UnknownName
from .client import ModelClient
from .control import ControlClient

_EVERY_S = 1
_WAIT_S = 5
# A call to control fails above 4 MiB. While control is down, the oldest reports are dropped.
_BATCH_KB, _HELD_KB = 2000, 20_000
_UNKNOWN_NAMES, _LONGEST_NAME = 200, 128  # the count is per batch


class Telemetry:
    def __init__(self, control: ControlClient, clients: Mapping[str, ModelClient]) -> None:
        self._control, self._clients = control, clients
        self._recorders: dict[tuple[str, str, int | None], Recorder] = {}
        self._unsent: deque[Report] = deque()
        self._unsent_kb = 0
        self._unknown: dict[str, UnknownName] = {}
        self._batch: ReportBatch | None = None  # kept until control has received it
        self._numbers, self._sending = itertools.count(), asyncio.Lock()
        self._has_peers = False
        self._task: asyncio.Task[None] | None = None
        self._down: set[str] = set()  # the replicas that have no worker

    def answered_for(self, state: State, outcome: RequestOutcome) -> None:
        """Records a request that the ingress answered in a model's place."""
        self._recorder("model", state.name, state.revision).ended(outcome)

    def endpoint_answered(self, name: str, is_canary: bool, outcome: RequestOutcome) -> None:
        serving, canary = self._control.table.endpoint_revisions.get(name, (None, None))
        self._recorder("endpoint", name, (is_canary and canary) or serving).ended(outcome)

    def status_of(self, state: State) -> Status:
        """Return the model's status, or "failed" if its replicas run but none has a worker."""
        return "failed" if state.replicas and state.replicas <= self._down else state.status

    def asked_for(self, name: str, key: str | None, address: str | None) -> None:
        """Notes a request for a name that does not exist."""
        name = logs.excerpt(name, _LONGEST_NAME)
        earlier = self._unknown.get(name)
        if earlier or len(self._unknown) < _UNKNOWN_NAMES:
            count = earlier.count + 1 if earlier else 1
            self._unknown[name] = UnknownName(name, count, time.time(), key, address)
        metrics.own("unknown_name_requests").record(1, {})

    def start(self) -> None:
        self._task = spawn(self._run())

    async def _run(self) -> None:
        """Collect reports every second from replicas that got requests, and less often from all."""
        for turn in itertools.count():
            await asyncio.sleep(_EVERY_S)
            asks_all = turn % (FINEST_S // _EVERY_S) == 0
            try:
                await self._gather(self._clients, only_news=not asks_all)
                if asks_all or self._unsent or self._unknown:
                    await self._send(with_metrics=asks_all and self._has_peers)
            except Exception as error:
                logs.telemetry_failed("Figures wait for the reconciler", error)

    async def ask(self, question: str, *arguments: Any, about: Iterable[str] = ()) -> Any:
        """Query control's history, after sending it the latest figures of the models in `about`."""
        names = set(about)
        try:
            async with asyncio.timeout(_WAIT_S):
                await self._gather([each for each in self._clients if model_of(each) in names])
                if self._unsent or self._unknown:
                    await self._send()
                answer = await self._control.history(question, *arguments)
        except Exception as error:
            logs.telemetry_failed("The history cannot be read", error)
            raise Unavailable(
                "The reconciler, which keeps the history, does not answer. It may be restarting."
            ) from None
        if isinstance(answer, RequestError):
            raise answer
        return answer

    async def take_from(self, state: State, link: Link) -> None:
        # While a release is under way, a replica may be of either revision.
        is_certain = link.is_open and state.update != "in progress"
        link.has_news, revision = False, state.revision if is_certain else None
        if found := await link.ask("report", revision, list(state.replicas)):
            self._hold(report := Report("model", model_of(state.name), at=time.time(), **found))
            is_down = report.gauges["isDown"] and link.is_open
            (self._down.add if is_down else self._down.discard)(found["replica"])

    async def metrics(self, is_shown: Callable[[str], bool] | None) -> bytes:
        links = [link for client in self._clients.values() for link in client.links]
        reports = await asyncio.gather(*[link.ask("metrics") for link in links])
        by_replica: dict[str, Any] = {}
        if self._has_peers:
            try:
                by_replica |= await self.ask("families")
            except Unavailable as error:
                logs.telemetry_failed("The other ingresses' metrics are left out", error)
        for recorder in self._recorders.values():
            recorder.flush()
        by_replica[peers.own_id()] = series.families()
        states = [each.state for each in self._clients.values()]
        by_replica[""] = _families_of([replace(e, status=self.status_of(e)) for e in states])
        by_replica |= {each["replica"]: each["families"] for each in reports if each}
        return await asyncio.to_thread(series.as_text, by_replica, is_shown)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        with suppress(Exception):  # Control may have stopped first.
            async with asyncio.timeout(_EVERY_S):
                await self._gather(())
                if self._unsent or self._unknown:
                    await self._send()

    def _recorder(self, kind: str, name: str, revision: int | None) -> Recorder:
        if not (found := self._recorders.get((kind, name, revision))):
            exporter = metrics.Exporter(name, kind)
            found = self._recorders[kind, name, revision] = Recorder(name, revision, exporter)
        return found

    async def _gather(self, names: Iterable[str], only_news: bool = False) -> None:
        asked = [
            spawn(self.take_from(client.state, link))
            for client in map(self._clients.__getitem__, names)
            for link in client.open_links
            if not link.is_silent and (link.has_news or not only_news)
        ]
        if asked:  # Use a timeout, so that one slow replica does not delay the others' figures.
            await asyncio.wait(asked, timeout=_EVERY_S)
        for key, recorder in list(self._recorders.items()):
            if found := recorder.take():
                self._hold(Report(key[0], model_of(key[1]), key[2], time.time(), **found))
            elif recorder.is_unused:
                del self._recorders[key]

    def _hold(self, report: Report) -> None:
        # An oversized report would block every later batch.
        while report.kilobytes > _BATCH_KB:
            report = replace(report, events=report.events[len(report.events) // 2 + 1 :])
        self._unsent.append(report)
        self._unsent_kb += report.kilobytes
        while self._unsent_kb > _HELD_KB:
            self._unsent_kb -= self._unsent.popleft().kilobytes

    async def _send(self, with_metrics: bool = False) -> None:
        async with self._sending:
            self._batch = self._batch or self._next_batch(with_metrics)
            while self._batch:
                self._has_peers = await self._control.add_reports(self._batch)
                self._batch = self._next_batch(False) if self._unsent else None

    def _next_batch(self, with_metrics: bool) -> ReportBatch:
        reports, left_kb = [], self._unsent_kb - _BATCH_KB
        while self._unsent:
            if reports and self._unsent_kb - self._unsent[0].kilobytes < left_kb:
                break
            reports.append(self._unsent.popleft())
            self._unsent_kb -= reports[-1].kilobytes
        unknown, self._unknown = list(self._unknown.values()), {}
        families = series.families() if with_metrics else None
        return ReportBatch(peers.own_id(), next(self._numbers), reports, unknown, families)


def _families_of(states: list[State]) -> list[series.Family]:
    def family(name: str, text: str, values: Iterable[tuple[dict[str, str], int]]) -> series.Family:
        samples = [(f"rehost_{name}", labels, float(value)) for labels, value in values]
        return f"rehost_{name}", text, "gauge", samples

    def of_each(value: Callable[[State], int]) -> list[tuple[dict[str, str], int]]:
        return [({"model": each.name}, value(each)) for each in states]

    in_state = [({"model": each.name, "state": each.status}, 1) for each in states]
    return [
        family("model_state", "1 for the state that a model is in.", in_state),
        family("replicas_running", "Replicas that serve.", of_each(lambda e: len(e.replicas))),
        family(
            "replicas_wanted", "Replicas that should serve.", of_each(lambda e: e.wanted_replicas)
        ),
        family("revision", "The revision that serves.", of_each(lambda e: e.revision or 0)),
        family(
            "release_failed",
            "1 if the last release failed.",
            of_each(lambda e: e.update == "failed"),
        ),
    ]
