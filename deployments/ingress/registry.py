"""The models behind the ingress: their states, kept fresh in the background, and a client each."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ray import serve

from ...configs.errors import suggest
from ...handlers import Request, RequestError, Response
from ...handlers.errors import BadRequest, ModelNotFound
from ..channel.messages import Address, Counted
from ..cluster import ray_private, status
from ..cluster.model_info import MODEL_DEPLOYMENT
from ..cluster.state import State
from ..requests.senders import Sender
from ..telemetry import series
from ..telemetry.metrics import RequestCounts
from . import describing
from .client import ModelClient

log = logging.getLogger("rehost")

# The pause between two readings of Serve's status, and how many times a reading's own duration.
_BUSY_PAUSE_S, _BUSY_FACTOR = 0.25, 3
_CALM_PAUSE_S, _CALM_FACTOR = 3, 100


class ModelRegistry:
    def __init__(self) -> None:
        self.states: dict[str, State] = {}
        self._clients: dict[str, ModelClient] = {}
        self._stop_watching: dict[str, Callable[[], None]] = {}
        self._counts = RequestCounts(self._count_in_a_replica)
        self._read_at = 0.0  # when the last complete reading began
        self._wanted = asyncio.Event()
        self._updated = asyncio.Condition()
        self._task = asyncio.create_task(self._watch())

    def refresh_soon(self) -> None:
        self._wanted.set()

    async def fresh(self, max_age_s: float = 1) -> dict[str, State]:
        """The models as of at most that long ago, or as last seen if Serve does not answer."""
        since = time.monotonic() - max_age_s
        with suppress(TimeoutError):
            async with asyncio.timeout(5), self._updated:
                while self._read_at < since:
                    self.refresh_soon()
                    await self._updated.wait()
        return self.states

    async def named(self, name: str) -> State:
        state = self.states.get(name)
        if state is None or state.status == "failed":
            state = (await self.fresh()).get(name)
        if state is None:
            raise ModelNotFound(
                f"There is no model named {name[:200]!r}. {suggest(name[:200], self.states)}"
            )
        return state

    async def targeted(self, target: str | None) -> State:
        """The model with this name or end of a source, or without one the only model."""
        matches = self._matching(target)
        if len(matches) != 1 or matches[0].status == "failed":
            await self.fresh()
            matches = self._matching(target)
        if len(matches) == 1:
            return matches[0]
        if target and not matches:
            return await self.named(target)
        if not matches:
            raise BadRequest("No model is loaded.")
        names = ", ".join(state.name for state in matches[:40])
        if target:
            raise BadRequest(f"{target[:200]!r} fits several models: {names}. Use a model's name.")
        raise BadRequest(
            f"Name one of the models ({names}) in the header X-Amzn-SageMaker-Target-Model, or "
            "call /models/NAME/invoke."
        )

    async def invoke(self, state: State, caller: Sender, request: Request) -> Response:
        client, caller.timeout_s = self._clients[state.name], state.info.timeout_s
        try:
            client.refuse_if_unable()  # Before the body takes up memory.
            request.body = await caller.read_body(state.info.max_body_mb)
            client.refuse_if_unable()
        except RequestError as error:
            self._counts.add(state.name, error.status)
            raise
        if self._clients.get(state.name) is not client:
            raise ModelNotFound(f"The model {state.name!r} was unloaded.")
        return await caller.exchange(request, client.submit)

    def can_serve(self, name: str) -> bool:
        """Whether the model has a replica, or is idle until a request wakes it."""
        client = self._clients.get(name)
        return bool(client and (client.links or client.state.status == "idle"))

    def capacity(self, name: str, each: int | None) -> int:
        """How many requests its workers take at once, or its replicas at `each` apiece."""
        if not (client := self._clients.get(name)):
            return 1
        workers = client.state.info.workers
        # `auto` adds a worker only while a request waits.
        usual = workers if isinstance(workers, int) else 2
        return max(len(client.links), 1) * (each or usual)

    def note_backlog(self, name: str, endpoint: str, waiting: int) -> None:
        if client := self._clients.get(name):
            client.note_backlog(endpoint, waiting)

    async def ask_replicas(self, name: str, topic: str, *arguments: Any) -> list[Any]:
        links = self._clients[name].open_links if name in self._clients else []
        return await asyncio.gather(*[link.ask(topic, *arguments) for link in links])

    async def describe(self, states: list[State], live: bool) -> list[dict[str, Any]]:
        clients = [self._clients[state.name] for state in states]
        return await asyncio.gather(*[describing.describe(each, live) for each in clients])

    async def metrics(self) -> bytes:
        self._counts.flush()
        links = [link for client in self._clients.values() for link in client.links]
        reports = await asyncio.gather(*[link.ask("metrics") for link in links])
        own = {serve.get_replica_context().replica_tag: series.families()}
        by_replica = own | {each["replica"]: each["families"] for each in reports if each}
        return await asyncio.to_thread(series.as_text, by_replica)

    def _count_in_a_replica(self, model: str, status: int, count: int) -> bool:
        """There every replica of the ingress can find it."""
        links = self._clients[model].links if model in self._clients else []
        if links:
            links[0].send(Counted(status, count))
        return bool(links)

    def _matching(self, target: str | None) -> list[State]:
        if not target:
            return list(self.states.values())
        if target in self.states:
            return [self.states[target]]
        ending = f"/{target.strip('/')}"
        return [s for s in self.states.values() if f"/{s.info.source.rstrip('/')}".endswith(ending)]

    async def _watch(self) -> None:
        while True:
            self._wanted.clear()
            began = time.monotonic()
            try:
                self._take(await asyncio.to_thread(status.read, self.states))
            except Exception as error:
                problem = type(error).__name__
                log.warning("Serve's status cannot be read (%s); using the last seen.", problem)
            else:
                self._read_at = began
            async with self._updated:
                self._updated.notify_all()
            took = time.monotonic() - began
            await asyncio.sleep(min(max(_BUSY_PAUSE_S, _BUSY_FACTOR * took), 2))
            if self.states and all(state.settled for state in self.states.values()):
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(max(_CALM_PAUSE_S, _CALM_FACTOR * took), 30)):
                        await self._wanted.wait()

    def _take(self, states: dict[str, State]) -> None:
        for name in states.keys() - self._clients.keys():
            self._add(states[name])
        self.states = states
        for name in self._clients.keys() - states.keys():
            self._stop_watching.pop(name)()
            self._clients.pop(name).close()
        for name, state in states.items():
            self._clients[name].update(state)

    def _add(self, state: State) -> None:
        name = state.name
        client = ModelClient(
            state, self.refresh_soon, partial(_wake, name), partial(self._counts.add, name)
        )

        def on_change(replicas: list[dict[str, Any]]) -> None:
            if self._clients.get(name) is client:
                client.set_replicas({Address(**each["channel"]) for each in replicas if each})
                self.refresh_soon()

        self._stop_watching[name] = ray_private.watch_replicas(name, MODEL_DEPLOYMENT, on_change)
        self._clients[name] = client


async def _wake(name: str) -> None:
    """Serve starts a replica for a handle call that waits."""
    await ray_private.handle(name, MODEL_DEPLOYMENT).wake.remote()  # pyright: ignore
