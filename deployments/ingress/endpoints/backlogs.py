"""An ingress's backlogs: those of its routing table, and those that earlier tables left behind."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from ....configs.endpoint import Async
from ....handlers.errors import Unavailable, summary
from ...requests.background import blocking, spawn
from .backlog import AsyncBacklog
from .dispatcher import Dispatcher
from .outputs import Key, KnownOutputs, key_of

log = logging.getLogger("rehost")

_EVERY_S = 5
# Keep an unused output this long: an ingress with an older table may still accept requests for it,
# and Cortex's callers may still fetch results.
_FORGET_AFTER_S = 24 * 3600


class AsyncBacklogs:
    def __init__(
        self, dispatcher: Dispatcher, create: Callable[[str, Async, Dispatcher], AsyncBacklog]
    ) -> None:
        self._create, self._known = create, KnownOutputs()
        self._backlogs: dict[Key, AsyncBacklog] = {}
        self._problems: dict[Key, str] = {}  # why each output could not be set up
        self._updated = asyncio.Event()
        self.update(dispatcher)
        self._loop = spawn(self._keep_watching())

    def update(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        wanted = {
            key_of(name, each.asynchronous): each.asynchronous
            for name, each in dispatcher.endpoints.items()
            if each.asynchronous
        }
        for key, backlog in self._backlogs.items():
            backlog.route_by(dispatcher)
            if key not in wanted:
                backlog.retire()
        for key, settings in wanted.items():
            self._set_up(key, settings, is_current=True)
        self._updated.set()

    def find(self, name: str, settings: Async) -> AsyncBacklog:
        """The backlog of these settings, which may have been retired a moment ago."""
        key = key_of(name, settings)
        if key in self._problems:
            raise Unavailable(f"The request is not accepted. {self._problems[key]}")
        return self._backlogs[key]

    def of(self, name: str) -> list[AsyncBacklog]:
        """The endpoint's backlogs, with the current one first."""
        found = [each for key, each in self._backlogs.items() if key[0] == name]
        return sorted(found, key=lambda each: not each.is_current)

    def problem(self, name: str) -> str | None:
        """Why this endpoint of the current table refuses asynchronous requests, if it does."""
        if not (settings := self._dispatcher.endpoints[name].asynchronous):
            return None
        key = key_of(name, settings)
        return self._problems.get(key) or self._backlogs[key].missing_permission

    async def close(self) -> None:
        self._loop.cancel()
        await asyncio.gather(*[each.close() for each in self._backlogs.values()])

    def _set_up(self, key: Key, settings: Async, is_current: bool) -> None:
        try:
            if key not in self._backlogs:
                self._backlogs[key] = self._create(key[0], settings, self._dispatcher)
            if is_current:
                self._backlogs[key].activate(settings)
            self._problems.pop(key, None)
        except Exception as error:
            problem = f"The `async` settings of {key[0]} cannot be used: {summary(error)}"
            if self._problems.get(key) != problem:
                log.warning("%r", problem)
            self._problems[key] = problem

    async def _keep_watching(self) -> None:
        last_problem = None
        while True:
            self._updated.clear()
            # A retired backlog may still get a request whose upload began under its table.
            to_remember = {
                key: each.settings
                for key, each in self._backlogs.items()
                if each.is_current or not each.is_remembered.is_set()
            }
            try:
                await self._watch(to_remember)
            except Exception as error:
                if last_problem != (last_problem := summary(error)):
                    log.warning("Earlier values of async.output are not known: %s", last_problem)
            for key, settings in to_remember.items():
                if self._backlogs[key].settings == settings:
                    self._backlogs[key].is_remembered.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(_EVERY_S):
                    await self._updated.wait()

    async def _watch(self, to_remember: dict[Key, Async]) -> None:
        """Drop the outputs that have long been empty, and adopt those of other ingresses."""
        ended = [
            key
            for key, each in self._backlogs.items()
            if key not in to_remember and each.idle_s > _FORGET_AFTER_S
        ]
        known = await blocking(self._known.update, to_remember, ended)
        for key in ended:
            # If this is unset, a new table has just reactivated the backlog.
            if self._backlogs[key].is_remembered.is_set():
                await self._backlogs.pop(key).close()
        for key in known.keys() - self._backlogs.keys():
            self._set_up(key, known[key], is_current=False)
