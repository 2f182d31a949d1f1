"""The `control` deployment of the ingress's application. It is the only writer of the store."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ray import serve

from ...configs import IngressArgs, LoadError
from ...handlers import RequestError
from ...handlers.errors import Unavailable, summary
from ..cluster import keys, ray_private, replica_logs, serve_config
from ..cluster.admission import Admission
from ..cluster.model_info import Origin
from ..cluster.state import is_canary, model_of
from ..requests.background import spawn
from ..requests.hosting_call import Call
from ..telemetry import logs
from ..telemetry.reports import ReportBatch
from . import following, runner
from .collector import Collector
from .comparison import Tally
from .hosting.service import Hosting
from .ledger import Ledger
from .observation import Observation
from .observer import Observer
from .operations import Operations
from .reconciler import Reconciler
from .records import Key
from .store import Store
from .table import RoutingTable, table

log = logging.getLogger("rehost")

Result = TypeVar("Result")

DEFAULT_STATE = ".rehost"

# The pause between two polls of Serve is at least a fixed time, and at least a factor times the
# duration of the last poll.
_BUSY_PAUSE_S, _BUSY_FACTOR = 0.25, 2
_IDLE_PAUSE_S, _RELEASING_FACTOR, _IDLE_FACTOR, _LONGEST_PAUSE_S = 5, 20, 200, 120
# How often an idle control checks for a new config or a lost lock, and how often a control without
# the lock tries to take it.
_CHECK_S, _LOCK_S = 3, 1
# Callers wait only briefly, since Serve lets their calls finish before it stops this replica.
_WAIT_S = 3


class Control:
    async def __init__(
        self,
        settings: IngressArgs | LoadError,
        built_at: float,
        rebuild: Callable[[Mapping[str, Any]], serve.Application],
    ) -> None:  # pyright: ignore[reportGeneralTypeIssues]
        logs.start("control")
        if isinstance(settings, LoadError):
            raise settings
        name, self._folder = serve.get_replica_context().app_name, ray_private.launch_folder()
        config = await asyncio.to_thread(ray_private.applied_config)
        first = serve_config.ingress(config)
        if first in (name, None):
            await asyncio.to_thread(keys.publish, settings.keys)
        elif first and config[first].get("args", {}).get("keys") and not settings.keys:
            raise LoadError(f"The ingress {first} has `keys`, so give {name} its own too.")
        self._name, self._rebuild, self._last_ingresses = name, rebuild, 0
        self._entry = {"route_prefix": "/"} | config[name] if name in config else None
        store = Store(settings.state or str(self._folder / DEFAULT_STATE))
        self._settings, self._ledger = settings, Ledger(store, may_lock=first in (name, None))
        self._reconciler = Reconciler(self._ledger, runner.Runner())
        self._hosting = Hosting(settings, self._ledger)
        self._observer = Observer(name, settings.endpoints)
        # Only this thread uses the records.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="control")
        self._seen: Observation | None = None
        self._seen_at = 0.0  # when the last complete poll of Serve began
        self._started_at = time.monotonic()
        self._table: RoutingTable | None = None
        self._stamp = built_at, time.time()
        self._step_requested, self._has_stepped = asyncio.Event(), asyncio.Condition()
        # Take the store's lock in the background, since the previous control stops only after this
        # constructor has returned.
        self._task = spawn(self._run())
        history = replica_logs.path_of("").with_name(f"rehost-{name.encode().hex()}.sqlite")
        self._collector = Collector(history, lambda: self._table)
        self._reading = spawn(self._collector.read_gauges())

    async def table(self, known: tuple[float, float, int]) -> RoutingTable | None:
        """Long-poll for a routing table that is newer than `known`. Return None on a timeout."""
        await self._until(lambda: bool(self._table and self._table.stamp > known))
        return self._table if self._table and self._table.stamp > known else None

    async def refresh(self, max_age_s: float) -> RoutingTable | None:
        await self._observed_since(time.monotonic() - max_age_s)
        return self._table

    async def admit(self, name: str, origin: Origin) -> Admission | None:
        """Whether a replica should load its model. None means that it must ask again."""
        found = await self._in_thread(self._admission, name, origin)
        if not found and await self._observed_since(time.monotonic()):
            found = await self._in_thread(self._admission, name, origin, True)
        self._step_requested.set()
        return found

    async def overrides(self, names: list[str]) -> bool:
        """Return whether later deploys override all of these entries of the Serve config."""
        is_current = await self._observed_since(time.monotonic())
        records = [self._ledger.records.get(("model", name)) for name in names]
        return is_current and all(each and following.is_overridden(each) for each in records)

    async def count(self, tallies: list[Tally]) -> None:
        """Add an ingress's response counts for the canaries that can roll back automatically."""
        is_failing = await self._in_thread(self._reconciler.count, tallies)
        if is_failing and self._seen and self._reconciler.may_act(self._seen):
            self._step_requested.set()

    async def add_reports(self, batch: ReportBatch) -> bool:
        return await self._collector.add(batch)

    async def history(self, question: str, *arguments: Any) -> Any:
        return await self._collector.ask(question, *arguments)

    async def call(
        self, operation: str, arguments: dict[str, Any]
    ) -> tuple[Any, RoutingTable | None]:
        """Calls a method of `Operations`."""
        return await self._answer(
            "author" in arguments, lambda operations, _: getattr(operations, operation)(**arguments)
        )

    async def hosting(self, call: Call) -> tuple[Any, RoutingTable | None]:
        """Answers a call of SageMaker's hosting API."""
        return await self._answer(call.is_change, partial(self._hosting.answer, call))

    async def __del__(self) -> None:
        if task := vars(self).pop("_task", None):
            task.cancel()
            self._reading.cancel()
            await self._in_thread(self._hosting.close)
            await self._in_thread(self._ledger.close)

    async def _answer(
        self, is_change: bool, work: Callable[[Operations, Observation], Any]
    ) -> tuple[Any, RoutingTable | None]:
        """Run `work`, and return its result or `RequestError` with the routing table.

        Calls that change nothing get no table, since pickling it is costly with many models.
        """
        if is_change and not self._ledger.is_owner:  # The previous control may be stopping.
            await self._until(lambda: self._ledger.is_owner)
        # Read a newly applied Serve config first, or it would seem newer than this change.
        is_behind = is_change and await asyncio.to_thread(self._observer.has_config_changed)
        is_current = await self._observed_since(time.monotonic() if is_behind else self._started_at)
        if not (is_current and (seen := self._seen)):
            return Unavailable("The reconciler is still reading Serve. Try again."), None
        try:
            result = await self._in_thread(work, self._operations(seen), seen)
        except RequestError as error:
            return error, None
        if not is_change:
            return result, None
        await self._publish()
        self._step_requested.set()
        return result, self._table

    def _operations(self, seen: Observation) -> Operations:
        return Operations(self._settings, self._folder, self._ledger, self._reconciler, seen)

    async def _run(self) -> None:
        while True:
            self._step_requested.clear()
            began, took = time.monotonic(), 0.0
            try:
                await self._in_thread(self._ledger.sync)
                began = time.monotonic()
                seen = await asyncio.to_thread(self._observer.observe)
                took = time.monotonic() - began
                await self._in_thread(self._step, seen)
                self._seen = seen
                await self._publish(began)
                await self._in_thread(self._repair_ingress, seen)
                await asyncio.sleep(min(max(_BUSY_PAUSE_S, _BUSY_FACTOR * took), 2))
                await self._rest(await self._in_thread(self._idle_pause_s, took))
            except Exception as error:
                log.warning(
                    "Serve cannot be read or changed, so this is tried again: %s", summary(error)
                )
                await asyncio.sleep(_CHECK_S)

    def _step(self, seen: Observation) -> None:
        self._reconciler.step(seen)
        self._hosting.step(self._operations(seen), seen)

    def _repair_ingress(self, seen: Observation) -> None:
        """Redeploy the last good ingress if a replica is lost after a failed update.

        Serve replaces no replicas in that state. The repair waits for a loss, since it also clears
        the update's error from `serve status`.
        """
        if not seen.has_ingress_failed:
            self._last_ingresses = seen.ingresses or self._last_ingresses
        elif self._entry and seen.ingresses < self._last_ingresses:
            log.error("The ingress's last update failed, so its earlier settings are run again.")
            runner.start(self._name, self._rebuild(self._entry), self._entry)

    async def _rest(self, seconds: float) -> None:
        """Sleep for `seconds`, or until something changes.

        Polling Serve is costly with many models.
        """
        until = time.monotonic() + seconds
        while time.monotonic() < until and not await self._in_thread(self._is_busy):
            check_s = _CHECK_S if self._ledger.is_owner else _LOCK_S
            with suppress(TimeoutError):
                async with asyncio.timeout(min(check_s, until - time.monotonic())):
                    await self._step_requested.wait()
                    return
            if await self._in_thread(self._ledger.sync):
                return
            if await asyncio.to_thread(self._observer.has_config_changed):
                return

    def _is_busy(self) -> bool:
        if not (self._seen and self._table and self._reconciler.may_act(self._seen)):
            return False
        states = [
            *self._table.states.values(),
            *(a.state for a in self._seen.applications.values()),
        ]
        # A model may wait for a node for days, so do not poll for it. Its replica calls `admit`
        # when it starts.
        is_moving = any(not (each.settled or each.waiting_for) for each in states)
        is_due = self._reconciler.is_busy or self._hosting.is_busy
        return is_due or is_moving or bool(self._seen.deleting)

    def _idle_pause_s(self, took: float) -> float:
        is_waiting = self._reconciler.is_waiting or self._hosting.is_waiting
        is_watchful = is_waiting or (self._seen and self._seen.has_ingress_failed)
        factor = _RELEASING_FACTOR if is_watchful else _IDLE_FACTOR
        pause_s = min(max(_IDLE_PAUSE_S, factor * took), _LONGEST_PAUSE_S)
        if self._seen and self._reconciler.may_act(self._seen):
            return min(pause_s, self._reconciler.due_in_s)
        return pause_s

    async def _publish(self, seen_at: float | None = None) -> None:
        # A control that cannot read the store leaves the ingresses with the table that they have.
        seen, last = self._seen, self._table
        if seen and (self._ledger.is_loaded or last or not seen.ingresses):
            made = await self._in_thread(table, self._ledger, self._reconciler, seen)
            if made != self._table and not (seen.is_stopping and last):
                self._table = replace(made, stamp=(*self._stamp, time.monotonic_ns()))
        self._seen_at = seen_at or self._seen_at
        async with self._has_stepped:
            self._has_stepped.notify_all()

    def _admission(self, name: str, origin: Origin, is_current: bool = False) -> Admission | None:
        """Decide whether a replica may load its model.

        It is refused only if Serve was just polled, as `is_current` says.
        """
        key: Key = "model", model_of(name)
        record, build = self._ledger.records.get(key), self._observer.build(name, origin)
        if not (record and build):
            # Control does not manage an application that it has no record of.
            is_unlisted = is_current and self._seen and key not in self._seen.file
            return Admission() if origin.revision_id or is_unlisted else None
        if not following.wants(record, build, is_canary(name)):
            return Admission(is_wanted=False) if is_current else None
        is_serving = record.serving and build.is_of(record.serving)
        number = next((e.number for e in reversed(record.revisions) if build.is_of(e)), None)
        return Admission(workers=record.workers if is_serving else None, revision=number)

    async def _observed_since(self, moment: float) -> bool:
        def is_met() -> bool:
            if self._seen_at < moment:
                self._step_requested.set()
            return self._seen_at >= moment

        return await self._until(is_met)

    async def _until(self, is_met: Callable[[], bool]) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_S), self._has_stepped:
                return await self._has_stepped.wait_for(is_met)
        return False

    async def _in_thread(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))
