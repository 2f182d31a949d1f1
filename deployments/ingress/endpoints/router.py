"""Holds the current dispatcher, and keeps captures, shadows and backlogs in step with it."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from ....configs.endpoint import Async, Endpoint, models_of
from ....handlers import Response
from ....handlers.errors import BadRequest
from ...requests.asynchronous import AsyncRequest, AsyncStatus, Receipt
from ...requests.budget import Budget
from ...requests.pending import PendingRequest
from ..registry import ModelRegistry
from .backlog import AsyncBacklog
from .backlogs import AsyncBacklogs
from .capture import Captures
from .copies import BUDGET_MB
from .counts import Counts
from .dispatcher import Dispatcher
from .shadow import MAX_IN_FLIGHT, Shadower

_MAX_UNKNOWN_NAMES = 1024


class EndpointRouter:
    """Routes requests by name, which may be an endpoint's or a model's."""

    def __init__(
        self, endpoints: Mapping[str, Endpoint], models: ModelRegistry, budget: Budget
    ) -> None:
        self._models, self._counts = models, Counts(models.telemetry.endpoint_answered)
        self._unknown_names: set[str] = set()
        self._copies_budget = Budget(BUDGET_MB)
        self._captures = Captures(self._counts)
        # The semaphores outlive a dispatcher, since its shadow requests may still be in flight.
        self._shadow_slots: dict[str, asyncio.Semaphore] = {}
        self.dispatcher = self._build_dispatcher(endpoints)
        create_backlog = partial(AsyncBacklog, models=models, budget=budget, counts=self._counts)
        self._backlogs = AsyncBacklogs(self.dispatcher, create_backlog)

    @property
    def endpoints(self) -> Mapping[str, Endpoint]:
        return self.dispatcher.endpoints

    def update(self, endpoints: Mapping[str, Endpoint]) -> None:
        """Routes new requests by these endpoints. Requests in flight keep their dispatcher."""
        if endpoints == self.endpoints:
            return
        for name, earlier in self.endpoints.items():
            if endpoints.get(name) != earlier:
                self._counts.last_errors.pop(name, None)
        self.dispatcher = self._build_dispatcher(endpoints)
        self._backlogs.update(self.dispatcher)

    async def invoke(self, name: str, pending: PendingRequest) -> Response:
        return await self.dispatcher.invoke(name, pending)

    async def accept(
        self, name: str, queued: AsyncRequest, endpoints: Mapping[str, Endpoint]
    ) -> Receipt:
        """Store an asynchronous request. `endpoints` are those in force before its upload began."""
        settings = await self._async_settings(name, {**self.endpoints, **endpoints})
        return await self._backlogs.find(name, settings).accept(queued)

    async def progress(self, name: str, request_id: str) -> AsyncStatus:
        await self._async_settings(name, self.endpoints)
        for backlog in self._backlogs.of(name):
            if (found := await backlog.progress(request_id)).state != "unknown":
                return found
        return AsyncStatus("unknown")

    async def has_own_targets(self, name: str) -> bool:
        """Return whether TargetModel is looked up within this name, and not among all models."""
        if name in self.endpoints:
            return True
        if name not in self._models.states and name not in self._unknown_names:
            await self._models.fresh()  # The model may be new.
            if len(self._unknown_names) < _MAX_UNKNOWN_NAMES:
                self._unknown_names.add(name)
        return self.dispatcher.model_info(name).multi_model

    def describe(self, name: str) -> dict[str, Any]:
        dispatcher, states = self.dispatcher, self._models.states
        problem = dispatcher.problems.get(name) or self._backlogs.problem(name)
        models = (
            []
            if name in dispatcher.problems
            else models_of(name, dispatcher.endpoints, shadows=True)
        )
        statuses = {each: states[each].status if each in states else "unknown" for each in models}
        # A canary that cannot serve gets no traffic, so it does not affect the status.
        answering = {statuses[each] for each in dispatcher.serving_models_of(name)}
        missing = [dispatcher.missing_model(name, each) for each in models if each not in states]
        status = "loading" if "loading" in answering else "ready"
        found = {
            "endpointName": name,
            "status": "failed" if problem or answering & {"failed", "unknown"} else status,
            **dispatcher.endpoints[name].model_dump(exclude_unset=True, by_alias=True),
            "models": statuses,
            "lastError": problem or " ".join(missing) or self._counts.last_errors.get(name),
        }
        if backlogs := self._backlogs.of(name):
            found["backlog"] = sum(each.size for each in backlogs)
        return found

    async def close(self) -> None:
        await asyncio.gather(self._backlogs.close(), self._captures.close())

    def _build_dispatcher(self, endpoints: Mapping[str, Endpoint]) -> Dispatcher:
        dispatcher = Dispatcher(
            endpoints, self._models, self._counts, self._copies_budget, lambda: self.dispatcher
        )
        captured = {name: each.capture for name, each in endpoints.items() if each.capture}
        for name, capturer in self._captures.update(captured).items():
            dispatcher.copy_consumers[name].append(capturer)
        shadows = {name: each.shadow for name, each in endpoints.items() if each.shadow}
        self._shadow_slots = {
            name: self._shadow_slots.get(name) or asyncio.Semaphore(MAX_IN_FLIGHT)
            for name in shadows
        }
        for name, shadow in shadows.items():
            call = partial(dispatcher.call_shadow, name, shadow.model)
            shadower = Shadower(name, shadow, call, self._shadow_slots[name], self._counts)
            dispatcher.copy_consumers[name].append(shadower)
        return dispatcher

    async def _async_settings(self, name: str, endpoints: Mapping[str, Endpoint]) -> Async:
        if name not in endpoints:
            await self._models.named(name)
        elif settings := endpoints[name].asynchronous:
            return settings
        raise BadRequest(
            f"{name} does not take InvokeEndpointAsync. Give an endpoint of that name the key "
            "`async`, or use InvokeEndpoint."
        )
