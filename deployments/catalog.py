"""The ingress's view of the models, kept fresh in the background."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from ..configs.errors import suggest
from ..handlers.errors import BadRequest, ModelNotFound
from . import states
from .states import State

log = logging.getLogger("rehost")

# Pauses between two readings. Each is also a multiple of the time that a reading takes.
_BUSY_PAUSE_S, _BUSY_FACTOR = 0.25, 3
_CALM_PAUSE_S, _CALM_FACTOR = 3, 100


class Catalog:
    def __init__(self, on_change: Callable[[dict[str, State]], None]) -> None:
        self.models: dict[str, State] = {}
        self._on_change = on_change
        self._read_at = 0.0  # when the last complete reading began
        self._wanted = asyncio.Event()
        self._updated = asyncio.Condition()
        self._task = asyncio.create_task(self._watch())

    def hurry(self) -> None:
        self._wanted.set()

    async def fresh(self, max_age_s: float = 1) -> dict[str, State]:
        """The models as of at most that long ago, or as last seen if Serve does not answer."""
        since = time.monotonic() - max_age_s
        with suppress(TimeoutError):
            async with asyncio.timeout(5), self._updated:
                while self._read_at < since:
                    self.hurry()
                    await self._updated.wait()
        return self.models

    async def named(self, name: str) -> State:
        state = self.models.get(name)
        if state is None or state.status == "failed":
            state = (await self.fresh()).get(name)
        if state is None:
            raise ModelNotFound(
                f"There is no model named {name[:200]!r}. {suggest(name[:200], self.models)}"
            )
        return state

    async def targeted(self, target: str | None) -> State:
        """The model that a Target-Model header names, or without one the only model."""
        matches = self._matching(target)
        if len(matches) != 1 or matches[0].status == "failed":
            await self.fresh()
            matches = self._matching(target)
        if len(matches) == 1:
            return matches[0]
        if target and not matches:
            return await self.named(target)
        names = ", ".join(state.name for state in matches[:40])
        if target:
            raise BadRequest(f"{target[:200]!r} fits several models: {names}. Use a model's name.")
        raise BadRequest(
            f"Name one of the models ({names}) in the header X-Amzn-SageMaker-Target-Model, or "
            "call /models/NAME/invoke." if matches else "No model is loaded."
        )  # fmt: skip

    def _matching(self, target: str | None) -> list[State]:
        if not target:
            return list(self.models.values())
        if target in self.models:
            return [self.models[target]]
        ending = f"/{target.strip('/')}"
        return [s for s in self.models.values() if f"/{s.card.source.rstrip('/')}".endswith(ending)]

    async def _watch(self) -> None:
        while True:
            self._wanted.clear()
            began = time.monotonic()
            try:
                self.models = await asyncio.to_thread(states.read, self.models)
            except Exception as error:
                problem = type(error).__name__
                log.warning("Serve's status cannot be read (%s); using the last seen.", problem)
            else:
                self._read_at = began
                self._on_change(self.models)
            async with self._updated:
                self._updated.notify_all()
            took = time.monotonic() - began
            await asyncio.sleep(min(max(_BUSY_PAUSE_S, _BUSY_FACTOR * took), 2))
            if self.models and all(state.settled for state in self.models.values()):
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(max(_CALM_PAUSE_S, _CALM_FACTOR * took), 30)):
                        await self._wanted.wait()
