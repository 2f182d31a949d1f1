"""The ingress's client of one model. It sends each request to the least loaded replica."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from ...handlers import RequestError
from ...handlers.errors import Busy, NotReady, Unavailable, summary
from ..channel.link import Link
from ..channel.messages import Address, BacklogShare
from ..cluster.state import State
from ..requests import targets
from ..requests.background import spawn
from ..requests.pending import PendingRequest, Withdrawn, queue_full, timed_out
from ..telemetry.outcomes import CALLER_LEFT, RequestOutcome

log = logging.getLogger("rehost")

# The replica enforces `timeout_s`. The ingress gives up on the replica this much later.
_GRACE_S = 2
# Limit the retries, since a large request may itself crash each replica that gets it.
_MAX_LOSSES = 3
_RECONNECT_S = 1


class Reporter(Protocol):
    def answered_for(self, state: State, outcome: RequestOutcome) -> None: ...

    async def take_from(self, state: State, link: Link) -> None: ...


class ModelClient:
    def __init__(
        self,
        state: State,
        refresh: Callable[[], None],
        wake: Callable[[], Awaitable[object]],
        reporter: Reporter,
        can_go_elsewhere: Callable[[PendingRequest], bool] = lambda _: False,
    ) -> None:
        """`wake` starts a replica of an idle model.

        A request that finds no replica waits for one, unless it `can_go_elsewhere`.
        """
        self._can_go_elsewhere = can_go_elsewhere
        self.state, self._refresh, self._wake, self._reporter = state, refresh, wake, reporter
        # The requests that wait for a replica, in order of arrival.
        self._waiting: dict[PendingRequest, None] = {}
        self._links: dict[Address, Link] = {}
        self._link_tasks: dict[Address, asyncio.Task[None]] = {}
        self._waking: asyncio.Task[None] | None = None
        self._backlogs: dict[str, int] = {}  # by endpoint
        self._has_served = self._is_closed = False
        self.unreachable: str | None = None

    @property
    def open_links(self) -> list[Link]:
        return [link for link in self._links.values() if link.is_open]

    @property
    def links(self) -> list[Link]:
        """The replicas to use. A silent one is left out, unless all are silent."""
        answering = [link for link in self._links.values() if link.is_open and not link.is_silent]
        return answering or self.open_links

    def refuse_if_unable(self, pending: PendingRequest | None = None) -> None:
        if self._is_closed:
            raise self._unloaded()
        if links := self.links:
            if all(link.is_full for link in links):
                raise Busy(links[0].refusal)
        elif pending and self._can_go_elsewhere(pending):
            raise self._without_replica()
        elif self._has_failed:
            raise self._load_failure()
        elif len(self._waiting) >= self.state.info.max_queue:
            raise queue_full(self.state.info.max_queue)

    def submit(self, pending: PendingRequest) -> None:
        pending.arrived_at, pending.on_close = time.monotonic(), self._closed
        pending.set_timeout(self.state.info.timeout_s + _GRACE_S, self._deadline_passed)
        self._send(pending)

    def update(self, state: State) -> None:
        self.state = state
        if self._has_failed:
            for pending in list(self._waiting):
                self._fail(pending, self._load_failure())
        self._wake_if_needed()

    def note_backlog(self, endpoint: str, waiting: int) -> None:
        """Tell the replicas how many requests wait in the ingress, so autoscaling counts them."""
        self._backlogs[endpoint], links = waiting, self.links
        for link in links:
            link.send(BacklogShare(sum(self._backlogs.values()) / len(links)))

    def set_replicas(self, running: set[Address]) -> None:
        for address in self._link_tasks.keys() - running:
            self._link_tasks.pop(address).cancel()
            self.unreachable = None
        for address in running - self._link_tasks.keys():
            self._link_tasks[address] = spawn(self._keep_linked(address))

    def close(self) -> None:
        """The model is gone. Its replicas still answer what they have, and get nothing more."""
        self._is_closed = True
        self.set_replicas(set())
        for pending in list(self._waiting):
            pending.fail(self._unloaded())

    def on_refused(self, pending: PendingRequest, error: Busy) -> None:
        links = self.links
        pending.sent_to, pending.refusals = None, pending.refusals + 1
        has_room = pending.refusals <= len(links) and not all(link.is_full for link in links)
        # If no replica is left, the one that refused is draining, and its successor may have room.
        if has_room or not links or self._is_closed:
            self._send(pending)
        else:
            self._fail(pending, error)

    def on_lost(self, unanswered: list[PendingRequest]) -> None:
        if unanswered:
            log.warning("A replica of %r was lost with its requests.", self.state.name)
            self._refresh()
        for pending in unanswered:
            pending.sent_to, pending.losses = None, pending.losses + 1
            if pending.begun or pending.losses >= _MAX_LOSSES:
                self._fail(pending, _interrupted())
            else:
                pending.restart_timeout()
                self._send(pending)

    @property
    def _has_failed(self) -> bool:
        return self.state.status == "failed" and not self._link_tasks

    def _send(self, pending: PendingRequest) -> None:
        if self._is_closed:
            pending.fail(self._unloaded())
        elif links := self.links:
            if self.state.info.multi_model and len(links) > 1:
                target = pending.request.headers.get(targets.MODEL, "")
                link = min(links, key=lambda link: (link.is_full, _affinity(target, link)))
            else:
                link = min(links, key=lambda link: (link.is_full, link.load, link.used_at))
            link.submit(pending)
        elif self._can_go_elsewhere(pending):
            pending.fail(self._without_replica())
        else:
            self._waiting[pending] = None
            self._refresh()
            self._wake_if_needed()

    async def _keep_linked(self, address: Address) -> None:
        while True:
            link = Link(self)
            try:
                await link.connect(address)
                link.before_close = lambda link: self._reporter.take_from(self.state, link)
                self._links[address] = link
                self._has_served, self.unreachable = True, None
                self._send_waiting()
                await link.closed.wait()
            except OSError as error:
                self.unreachable = (
                    f"The ingress cannot reach a replica at {address}: {summary(error)}"
                )
            finally:
                self._links.pop(address, None)
                link.retire()
            await asyncio.sleep(_RECONNECT_S)

    def _send_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for pending in waiting:
            pending.restart_timeout()
            self._send(pending)
        self._wake_if_needed()

    def _wake_if_needed(self) -> None:
        is_needed = self._waiting and self.state.info.scales_to_zero
        if is_needed and not self._waking:
            self._waking = spawn(self._keep_waking())
        elif self._waking and not is_needed:
            self._waking.cancel()
            self._waking = None

    async def _keep_waking(self) -> None:
        while True:
            try:
                await self._wake()
            except Exception as error:
                log.info("%r could not be woken: %s", self.state.name, type(error).__name__)
            await asyncio.sleep(_RECONNECT_S)

    def _deadline_passed(self, pending: PendingRequest) -> None:
        state = self.state
        if isinstance(pending.sent_to, Link):
            pending.sent_to.note_timeout()
            self._fail(pending, timed_out(state.info.timeout_s))
            return
        # If the model is scaling from zero or replacing a lost replica, wait up to
        # `load_timeout_s`.
        lacking = None if state.is_loading else state.waiting_for
        is_coming = state.info.scales_to_zero or (self._has_served and not lacking)
        waited_s = time.monotonic() - pending.arrived_at
        if is_coming and waited_s < state.info.load_timeout_s:
            pending.restart_timeout()
            return
        cause = f"waiting for {lacking}" if lacking else "still loading"
        message = f"The model {state.name!r} is {cause}. Try again later."
        self._fail(pending, NotReady(self.unreachable or message))

    def _closed(self, pending: PendingRequest, answered: bool) -> None:
        if pending in self._waiting:
            del self._waiting[pending]
            self._wake_if_needed()
            if pending.status is None:
                self._record(pending, CALLER_LEFT)

    def _fail(self, pending: PendingRequest, error: RequestError) -> None:
        self._record(pending, error.status, error.message)
        pending.fail(error)

    def _record(self, pending: PendingRequest, status: int, error: str | None = None) -> None:
        """Record a request's outcome here, since no replica will report it."""
        seconds = time.monotonic() - pending.started_at
        stage = "model" if pending.begun else "queue" if pending.sent_to else "ingress"
        outcome = pending.outcome(status, seconds, {stage: seconds}, error)
        self._reporter.answered_for(self.state, outcome)
        pending.is_recorded_elsewhere = True

    def _unloaded(self) -> Withdrawn:
        return Withdrawn(f"The model {self.state.name!r} was unloaded.")

    def _without_replica(self) -> Withdrawn:
        return Withdrawn(f"The model {self.state.name!r} has no replica.")

    def _load_failure(self) -> RequestError:
        return Unavailable(f"The model {self.state.name!r} failed to load: {self.state.error}")


def _affinity(target: str, link: Link) -> bytes:
    """Rank a replica for a target archive by rendezvous hashing.

    Every ingress picks the same replica, and a new replica takes over only its share of the
    archives.
    """
    return hashlib.blake2b(f"{link.address} {target}".encode(), digest_size=8).digest()


def _interrupted() -> RequestError:
    return RequestError(
        "The model's replica ended before it answered. The request had begun, so it was not "
        "tried again.",
        502,
    )
