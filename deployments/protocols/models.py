"""What a protocol may ask of the ingress."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from ...configs.endpoint import Endpoint
from ...handlers import Response
from ..cluster.state import State, Status
from ..requests.asynchronous import AsyncRequest, AsyncStatus, Receipt
from ..requests.pending import PendingRequest
from ..requests.rights import Rights


class Dispatcher(Protocol):
    """Routes requests by one version of the routing table.

    A route that awaits something first keeps using its dispatcher.
    """

    @property
    def endpoints(self) -> Mapping[str, Endpoint]: ...

    async def invoke(self, name: str, pending: PendingRequest) -> Response: ...

    def models_of(self, name: str) -> list[str]: ...

    def max_body_mb(self, name: str | None = None) -> float: ...


class Router(Protocol):
    """Routes by the current dispatcher. A name here is an endpoint's or a model's."""

    @property
    def dispatcher(self) -> Dispatcher: ...

    @property
    def endpoints(self) -> Mapping[str, Endpoint]: ...

    async def invoke(self, name: str, pending: PendingRequest) -> Response: ...

    async def accept(
        self, name: str, queued: AsyncRequest, endpoints: Mapping[str, Endpoint]
    ) -> Receipt: ...

    async def progress(self, name: str, request_id: str) -> AsyncStatus: ...

    async def has_own_targets(self, name: str) -> bool: ...

    def describe(self, name: str) -> dict[str, Any]: ...


class Models(Protocol):
    """All of the server's models. Look up a name that a caller chose in `VisibleModels` instead."""

    states: dict[str, State]

    def refresh_soon(self) -> None: ...

    async def fresh(self, max_age_s: float = 1) -> dict[str, State]: ...

    async def named(self, name: str) -> State: ...

    def can_serve(self, name: str) -> bool: ...

    def state_of(self, application: str) -> State | None: ...

    async def invoke(self, state: State, pending: PendingRequest) -> Response: ...

    async def describe(self, states: list[State], live: bool) -> list[dict[str, Any]]: ...


class History(Protocol):
    """The figures of all names. Its users must filter them by the caller's key."""

    async def ask(self, question: str, *arguments: Any, about: Iterable[str] = ()) -> Any: ...

    async def metrics(self, is_shown: Callable[[str], bool] | None) -> bytes: ...

    def status_of(self, state: State) -> Status: ...


class Loader(Protocol):
    @property
    def is_enabled(self) -> bool: ...

    def require_enabled(self) -> None: ...

    async def located(self, url: str) -> str: ...

    async def registration(self, url: str, args: Mapping[str, Any]) -> tuple[str, str]: ...

    async def load(
        self, rights: Rights, name: str, url: str, args: Mapping[str, Any] | None = None
    ) -> None: ...

    async def scale(self, rights: Rights, name: str, workers: int, wait: bool) -> None: ...

    async def unload(self, rights: Rights, name: str) -> None: ...
