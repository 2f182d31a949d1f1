"""The ingress's client of control. It caches the routing table, so requests never wait for it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...handlers import RequestError
from ...handlers.errors import Unavailable
from ..control.comparison import Tally
from ..control.table import RoutingTable
from ..requests.background import spawn
from ..requests.hosting_call import Call
from ..telemetry.reports import ReportBatch

_FRESH_WITHIN_S, _ANSWER_S, _RETRY_S = 5, 30, 0.25


class ControlClient:
    def __init__(self, handle: Any, built_at: float) -> None:
        self._handle = handle
        # Ignore tables from an earlier config's control, which may still be running.
        self.table = RoutingTable(stamp=(built_at, 0, 0))
        self._listeners: list[Callable[[RoutingTable], None]] = []
        self._has_table = asyncio.Event()
        self._fresh_at = 0.0  # The table reflects Serve's state at this time, or later.
        self._refreshing: asyncio.Task[None] | None = None
        self._is_stale, self._refreshed = False, asyncio.Condition()
        self._task = spawn(self._poll())

    async def started(self) -> None:
        await self._has_table.wait()

    def listen(self, listener: Callable[[RoutingTable], None]) -> None:
        self._listeners.append(listener)
        listener(self.table)

    def refresh_soon(self) -> None:
        """Ask control for a new table, since Serve has changed and control may not know yet."""
        self._is_stale = True
        if not self._refreshing:
            self._refreshing = spawn(self._refresh())

    async def fresh(self, max_age_s: float) -> None:
        """Wait for a table no older than `max_age_s`. If control is down, keep the last table."""
        since = time.monotonic() - max_age_s
        with suppress(TimeoutError):
            async with asyncio.timeout(_FRESH_WITHIN_S), self._refreshed:
                while self._fresh_at < since:
                    self.refresh_soon()
                    await self._refreshed.wait()

    async def call(self, operation: str, **arguments: Any) -> Any:
        """Calls a method of control's `Operations`, and raises its error."""
        return await self._result("call", operation, arguments)

    async def hosting(self, call: Call) -> Any:
        """Has control answer a call of SageMaker's hosting API, and raises its error."""
        return await self._result("hosting", call)

    async def count(self, tallies: list[Tally]) -> None:
        await self._ask("count", tallies)

    async def add_reports(self, batch: ReportBatch) -> bool:
        """Send telemetry to control. Return whether there is another ingress."""
        return await self._ask("add_reports", batch)

    async def history(self, question: str, *arguments: Any) -> Any:
        return await self._ask("history", question, *arguments)

    def close(self) -> None:
        self._task.cancel()

    async def _result(self, method: str, *arguments: Any) -> Any:
        try:
            result, table = await self._ask(method, *arguments)
        except Exception:
            raise Unavailable(
                "The reconciler does not answer, and may be restarting. `rehost history` shows "
                "whether a change was stored."
            ) from None
        self._take(table)
        if isinstance(result, RequestError):
            raise result
        return result

    async def _poll(self) -> None:
        while True:
            try:
                self._take(await self._ask("table", self.table.stamp))
            except Exception:  # Control may have died, in which case Serve starts another.
                await asyncio.sleep(_RETRY_S)

    async def _refresh(self) -> None:
        while self._is_stale:
            self._is_stale, began = False, time.monotonic()
            with suppress(Exception):
                self._take(await self._ask("refresh", 0))
                self._fresh_at = began
            async with self._refreshed:
                self._refreshed.notify_all()
            await asyncio.sleep(_RETRY_S)
        self._refreshing = None

    async def _ask(self, method: str, *arguments: Any) -> Any:
        reply = getattr(self._handle, method).remote(*arguments)
        try:
            async with asyncio.timeout(_ANSWER_S):
                return await reply
        except (TimeoutError, asyncio.CancelledError):
            reply.cancel()
            raise

    def _take(self, table: RoutingTable | None) -> None:
        if table and table.stamp > self.table.stamp:
            self.table = table
            self._has_table.set()
            for listener in self._listeners:
                listener(table)
