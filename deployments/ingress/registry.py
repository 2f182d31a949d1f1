"""Holds each model's state, as control last reported it, and a client for each model."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ...handlers import RequestError, Response
from ...handlers.errors import ModelNotFound, Unavailable
from ..channel.messages import Address
from ..cluster import ray_private
from ..cluster.model_info import MODEL_DEPLOYMENT
from ..cluster.state import State, canary_of, is_canary, model_of
from ..control.table import RoutingTable
from ..requests.pending import LEAVING, PendingRequest, Withdrawn
from ..telemetry.outcomes import CALLER_LEFT
from . import describing
from .client import ModelClient
from .control import ControlClient
from .tallies import Tallies
from .telemetry import Telemetry


class ModelRegistry:
    def __init__(self, control: ControlClient) -> None:
        self._control = control
        self.states: dict[str, State] = {}  # without the canaries
        self._clients: dict[str, ModelClient] = {}  # by application, including canaries
        self._canary_percents: dict[str, float] = {}
        self._trials: dict[str, str] = {}
        self.tallies = Tallies(control.count)
        self._stop_watching: dict[str, Callable[[], None]] = {}
        self.telemetry = Telemetry(control, self._clients)
        control.listen(self._take)

    def refresh_soon(self) -> None:
        self._control.refresh_soon()

    async def fresh(self, max_age_s: float = 1) -> dict[str, State]:
        """The models as of at most that long ago, or as last seen if control does not answer."""
        await self._control.fresh(max_age_s)
        return self.states

    async def named(self, name: str) -> State:
        state = self.states.get(name)
        if state is None or state.status == "failed":
            state = (await self.fresh()).get(name)
        if state is None:
            # `VisibleModels` adds a suggestion, since only it knows the caller's names.
            raise ModelNotFound(f"There is no model named {name[:200]!r}.")
        return state

    def state_of(self, application: str) -> State | None:
        """Return the state of a model's or a canary's application."""
        return client.state if (client := self._clients.get(application)) else None

    async def invoke(self, state: State, pending: PendingRequest) -> Response:
        while True:
            client, percent = self._chosen(state.name)
            try:
                answer = self._ask(client, pending)
                if (trial := self._trials.get(state.name)) and percent is not None:
                    is_new = is_canary(client.state.name)
                    answer = self.tallies.counted(answer, trial, percent, is_new, Withdrawn)
                return await answer
            except Withdrawn:  # Try the model's other revision before another variant.
                if not self.can_serve(state.name) and pending.has_alternative():
                    raise

    def can_serve(self, name: str) -> bool:
        """Whether the model has a replica, or is idle until a request wakes it."""
        return self._can_serve(name) or self._canary_can_serve(name)

    def capacity(self, name: str, each: int | None) -> int:
        """Return how many requests the model can run at once. `each` overrides that per replica."""
        if not (client := self._clients.get(name)):
            return 1
        workers = client.state.info.workers
        # `auto` adds a worker only while a request waits, so send one request extra.
        usual = workers if isinstance(workers, int) else 2
        return max(len(client.links), 1) * (each or usual)

    def note_backlog(self, name: str, endpoint: str, waiting: int) -> None:
        if client := self._clients.get(name):
            client.note_backlog(endpoint, waiting)

    async def ask_replicas(self, name: str, topic: str, *arguments: Any) -> list[Any]:
        links = self._clients[name].open_links if name in self._clients else []
        return await asyncio.gather(*[link.ask(topic, *arguments) for link in links])

    async def describe(self, states: list[State], live: bool) -> list[dict[str, Any]]:
        names = [state.name for state in states]
        described = [
            describing.describe(
                self._clients[name],
                self._clients.get(canary_of(name)),
                self._canary_percents.get(name),
                live,
            )
            for name in names
        ]
        found = await asyncio.gather(*described)
        if live:
            with suppress(Unavailable):  # Describe the models even if control is down.
                keys = [("model", name) for name in names]
                traffic = await self.telemetry.ask("last_minute", keys, about=names)
                for description, by_revision in zip(found, traffic, strict=True):
                    describing.add_traffic(description, by_revision)
        return found

    async def _ask(self, client: ModelClient, pending: PendingRequest) -> Response:
        is_submitted = False
        try:
            client.refuse_if_unable(pending)  # Refuse before the body takes up memory.
            info = client.state.info
            await pending.read_body(info.max_body_mb, info.timeout_s)
            client.refuse_if_unable(pending)
            is_submitted = True
            return await pending.response(client.submit)
        except Withdrawn:
            raise
        except RequestError as error:
            if not is_submitted or pending.lacked_room:
                outcome = pending.outcome(error.status, 0, {}, error.message)
                self.telemetry.answered_for(client.state, outcome)
            error.is_logged = True
            raise
        except LEAVING:
            if not is_submitted:
                self.telemetry.answered_for(client.state, pending.outcome(CALLER_LEFT, 0, {}))
            raise

    def _chosen(self, name: str) -> tuple[ModelClient, float | None]:
        """Pick the model's client or its canary's, and return it with the canary's percentage.

        A revision that cannot serve gets no traffic. The percentage is None if only the canary can
        serve, since that choice was not random and must not count in the comparison.
        """
        if name not in self.states:
            raise ModelNotFound(f"The model {name!r} was unloaded.")
        if not self._canary_can_serve(name):
            return self._clients[name], 0
        if not self._can_serve(name):
            return self._clients[canary_of(name)], None
        percent = self._canary_percents[name]
        return self._clients[canary_of(name) if random.random() * 100 < percent else name], percent

    def _canary_can_serve(self, name: str) -> bool:
        return bool(self._canary_percents.get(name)) and self._can_serve(canary_of(name))

    def _can_serve(self, application: str) -> bool:
        client = self._clients.get(application)
        return bool(client and (client.links or client.state.status == "idle"))

    def _can_go_elsewhere(self, application: str, pending: PendingRequest) -> bool:
        """Return whether the model's other revision or another variant should take the request.

        An idle model keeps its request, which wakes it.
        """
        return not self._can_serve(application) and (
            self.can_serve(model_of(application)) or pending.has_alternative()
        )

    def _take(self, table: RoutingTable) -> None:
        states = table.states
        for name in states.keys() - self._clients.keys():
            self._add(states[name])
        self.states = {name: state for name, state in states.items() if not is_canary(name)}
        self._canary_percents, self._trials = table.canary_percents, table.trials
        for name in self._clients.keys() - states.keys():
            self._stop_watching.pop(name)()
            self._clients.pop(name).close()
        for name, state in states.items():
            self._clients[name].update(state)

    def _add(self, state: State) -> None:
        name = state.name
        client = ModelClient(
            state,
            self.refresh_soon,
            partial(_wake, name),
            self.telemetry,
            partial(self._can_go_elsewhere, name),
        )

        def on_change(replicas: list[dict[str, Any]]) -> None:
            if self._clients.get(name) is client:
                client.set_replicas({Address(**each["channel"]) for each in replicas if each})
                self.refresh_soon()

        self._stop_watching[name] = ray_private.watch_replicas(name, MODEL_DEPLOYMENT, on_change)
        self._clients[name] = client


async def _wake(name: str) -> None:
    """Make a handle call, so that Serve starts a replica for a model that has scaled to zero."""
    await ray_private.handle(name, MODEL_DEPLOYMENT).wake.remote()  # pyright: ignore
