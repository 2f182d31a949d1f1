"""An ingress's backlogs: those of its config, and those that earlier configs left behind."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from ....configs.endpoint import Async
from ....handlers.errors import summary
from ...requests.background import blocking, spawn
from .backlog import Backlog
from .outputs import Key, KnownOutputs, key_of

log = logging.getLogger("rehost")

_EVERY_S = 5
# An ingress of the earlier config may still accept requests, and Cortex's callers fetch results.
_FORGET_AFTER_S = 24 * 3600


class Backlogs:
    def __init__(
        self, settings: Mapping[str, Async], start: Callable[[str, Async, bool], Backlog]
    ) -> None:
        self.current = {name: start(name, each, True) for name, each in settings.items()}
        self._former: dict[Key, Backlog] = {}
        self._settings = {key_of(name, each): each for name, each in settings.items()}
        self._start, self._known = start, KnownOutputs()
        # No request is accepted before the first try to remember its output.
        self.is_noted = asyncio.Event()
        self._loop = spawn(self._keep_watching())

    def of(self, name: str) -> list[Backlog]:
        """The current one first."""
        former = [each for key, each in self._former.items() if key[0] == name]
        return [self.current[name], *former] if name in self.current else former

    async def close(self) -> None:
        self._loop.cancel()
        everything = [*self.current.values(), *self._former.values()]
        await asyncio.gather(*[each.close() for each in everything])

    async def _keep_watching(self) -> None:
        last_problem = None
        while True:
            try:
                await self._watch()
            except Exception as error:
                if last_problem != (last_problem := summary(error)):
                    log.warning("Earlier values of async.output are not known: %s", last_problem)
            self.is_noted.set()
            await asyncio.sleep(_EVERY_S)

    async def _watch(self) -> None:
        ended = [key for key, each in self._former.items() if each.idle_s > _FORGET_AFTER_S]
        known = await blocking(self._known.update, self._settings, ended)
        for key in ended:
            await self._former.pop(key).close()
        for key in known.keys() - self._settings.keys() - self._former.keys():
            self._former[key] = self._start(key[0], known[key], False)
