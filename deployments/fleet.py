"""The models behind the ingress: finding one, calling it, and describing it."""

import asyncio
from typing import Any

from ..handlers import Request, RequestError
from . import web
from .catalog import Catalog
from .link import Link
from .metrics import RequestCounts
from .states import State


class Fleet:
    def __init__(self) -> None:
        self.catalog = Catalog(self._update)
        self._links: dict[str, Link] = {}
        self._counts = RequestCounts()

    async def invoke(self, state: State, incoming: web.Incoming, request: Request) -> web.Answer:
        link = self._links[state.name]
        try:
            link.refuse_if_unable()  # Before the body takes up memory.
            request.body = await web.read_body(incoming, state.card.max_body_mb)
            return await web.exchange(request, link.submit)
        except RequestError as error:
            self._counts.add(state.name, error.status)
            raise

    async def describe(self, states: list[State], live: bool) -> list[dict[str, Any]]:
        accounts = await asyncio.gather(
            *[self._links[state.name].describe(live) for state in states]
        )
        return [description(*pair) for pair in zip(states, accounts, strict=True)]

    def _update(self, models: dict[str, State]) -> None:
        for name in self._links.keys() - models.keys():
            self._links.pop(name).update(None)
        for name, state in models.items():
            if name not in self._links:
                self._links[name] = Link(state, self.catalog.hurry, self._counts)
            self._links[name].update(state)


def description(state: State, account: dict[str, Any]) -> dict[str, Any]:
    return {
        "modelName": state.name,
        "modelUrl": state.card.source,
        "status": state.status,
        "replicas": len(state.replicas),
        "contract": state.card.contract,
        **account,
        "routePrefix": state.route_prefix,
        "waitingFor": state.waiting_for,
        "lastError": state.error or account.get("lastError"),
    }
