"""The ingress's line to one model. Requests that wait together travel in one handle call."""

import asyncio
import contextvars
import itertools
import logging
import os
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ray import serve
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from ..handlers import RequestError, Response
from ..handlers.errors import ModelNotFound, NotReady, Unavailable
from . import ray_private
from .frames import MAX_MESSAGE_BYTES, patience
from .metrics import RequestCounts
from .reply import Reply, queue_full, timed_out
from .states import State

log = logging.getLogger("rehost")

# While every replica has a call, new requests gather this long, or longer for a slow model.
_GATHER_S = 0.012
_MAX_PER_CALL = 256
# The replica enforces `timeout_s`. This much later the ingress stops waiting for it to.
_GRACE_S = 2
_ANSWER: dict[str, Any] = {
    "method_name": "answer",
    "stream": True,
    "request_serialization": "pickle",
    "response_serialization": "pickle",
}

_keys = (f"{prefix}{number}" for prefix in [os.urandom(6).hex()] for number in itertools.count())


class Link:
    def __init__(self, state: State, hurry: Callable[[], None], counts: RequestCounts) -> None:
        self._state, self._hurry, self._counts = state, hurry, counts
        self._loop = asyncio.get_running_loop()
        self._handle: DeploymentHandle | None = None
        self._answering: DeploymentHandle | None = None
        self._open: set[Reply] = set()
        self._waiting: dict[Reply, None] = {}  # in order of arrival
        self._calls: dict[Reply, tuple[str, _HandleCall]] = {}
        self._calls_out = 0
        self._gather_s = _GATHER_S
        self._timer: asyncio.Handle | None = None
        self._dropped: list[str] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._described: tuple[frozenset[str], dict[str, Any]] = frozenset(), {}

    def refuse_if_unable(self) -> None:
        state = self._state
        if state.status == "failed":
            raise self._load_failure()
        # Replicas apply the limit exactly. This bounds what waits for them, such as during a load.
        if len(self._open) > 2 * state.card.max_queue * max(len(state.replicas), 1):
            raise queue_full(state.card.max_queue)

    def submit(self, reply: Reply) -> None:
        self.refuse_if_unable()
        self._open.add(reply)
        reply.on_close = partial(self._closed, reply)
        self._set_deadline(reply)
        if self._state.status != "ready":
            self._hurry()
        self._waiting[reply] = None
        if self._timer is None:
            self._timer = self._loop.call_later(self._gather_s * self._all_busy(), self._flush)

    def update(self, state: State | None) -> None:
        """Takes the model's new state; None if it was removed."""
        if state is None:
            for reply in list(self._waiting):
                self._fail(reply, ModelNotFound(f"The model {self._state.name!r} was unloaded."))
            return
        fell_asleep = self._state.status == "ready" and state.status != "ready"
        self._state = state
        if fell_asleep and state.card.scales_to_zero:
            # Those sent on the stale state now wait for a load too.
            for reply in self._open:
                self._set_deadline(reply)
        if state.status == "failed":
            # A handle call that waits when the load fails would wait for ever.
            for reply in list(self._open):
                self._fail(reply, self._load_failure())
        self._flush()

    async def describe(self, live: bool) -> dict[str, Any]:
        """A replica's account of itself, or the last one given."""
        state = self._state
        if state.status == "ready" and (live or state.replicas != self._described[0]):
            with suppress(Exception):
                async with asyncio.timeout(3):
                    self._described = state.replicas, await self._ask_replica()
        return self._described[1]

    async def _ask_replica(self) -> dict[str, Any]:
        handle = await self._connected()
        if self._state.card.scales_to_zero:
            # A plain call waits for a replica, and so would wake a model that has just gone idle.
            return (await handle.broadcast("describe").results_async())[0]
        return await handle.describe.remote()  # pyright: ignore

    def _set_deadline(self, reply: Reply) -> None:
        card = self._state.card
        waking = card.scales_to_zero and self._state.status != "ready"
        reply.expire(card.timeout_s + _GRACE_S + card.load_timeout_s * waking, self._lateness)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        # Until the builder has run there is no deployment to call.
        if not self._waiting or (self._state.status == "loading" and not self._state.card.contract):
            return
        waiting, self._waiting = list(self._waiting), {}
        for group in _groups(waiting, len(self._state.replicas)):
            call = _HandleCall({next(_keys): reply for reply in group})
            self._calls.update({reply: (key, call) for key, reply in call.replies.items()})
            self._calls_out += 1
            call.task = self._spawn(self._send(call.replies))
            call.task.add_done_callback(self._returned)

    async def _send(self, replies: dict[str, Reply]) -> None:
        ordered, stream = list(replies.values()), None
        failure: RequestError = _interrupted()
        try:
            handle = self._answering or (await self._connected()).options(**_ANSWER)
            self._answering = handle
            if _size(ordered[0]) > MAX_MESSAGE_BYTES:
                handle = ray_private.through_object_store(handle)
            requests = {key: reply.request for key, reply in replies.items()}
            sent = time.monotonic()
            stream = handle.remote(requests)
            async for frame in stream:  # pyright: ignore[reportGeneralTypeIssues]
                if any(isinstance(part, Response) and not part.refusal for _, part in frame):
                    self._gather_s = patience(time.monotonic() - sent, _GATHER_S)
                for index, part in frame:
                    ordered[index].put(part)
        except asyncio.CancelledError:
            if stream:
                stream.cancel()
            raise
        except BackPressureError:
            failure = queue_full(self._state.card.max_queue)
        except DeploymentUnavailableError:
            self._hurry()
            await asyncio.sleep(1)  # The next state names the reason, and fails these with it.
            failure = Unavailable(f"The model {self._state.name!r} has no replica that can serve.")
        except Exception as error:
            if not all(reply.closed for reply in ordered):
                self._hurry()
                log.warning("A call to %r failed: %s", self._state.name, type(error).__name__)
        finally:
            for reply in ordered:
                self._fail(reply, failure)

    def _returned(self, _: asyncio.Task[None]) -> None:
        self._calls_out -= 1
        if not self._all_busy():
            self._flush()

    def _all_busy(self) -> bool:
        return self._calls_out >= max(len(self._state.replicas), 1)

    def _closed(self, reply: Reply, done: bool) -> None:
        self._open.discard(reply)
        self._waiting.pop(reply, None)
        key, call = self._calls.pop(reply, ("", None))
        if done or call is None:
            return
        # Cancelling stops a call that waits for a replica, but not one that has reached it.
        if all(other.closed for other in call.replies.values()):
            call.task.cancel()
        if not self._dropped:
            self._spawn(self._announce_dropped())
        self._dropped.append(key)

    async def _announce_dropped(self) -> None:
        """Tells every replica, since the router does not say which one took a call."""
        await asyncio.sleep(_GATHER_S)
        keys, self._dropped = self._dropped, []
        try:
            async with asyncio.timeout(5):
                await (await self._connected()).broadcast("drop", keys).results_async()
        except Exception as error:
            log.info("%r was not told that callers left: %r", self._state.name, error)

    async def _connected(self) -> DeploymentHandle:
        if self._handle is None:
            self._handle = await asyncio.to_thread(serve.get_app_handle, self._state.name)
        return self._handle

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # In an empty context, or Serve would cancel it along with the request that began it.
        task = self._loop.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _fail(self, reply: Reply, error: RequestError) -> None:
        if not reply.closed:
            self._counts.add(self._state.name, error.status)
            reply.fail(error)

    def _load_failure(self) -> RequestError:
        return Unavailable(f"The model {self._state.name!r} failed to load: {self._state.error}")

    def _lateness(self) -> RequestError:
        state = self._state
        error: RequestError = timed_out(state.card.timeout_s)
        if state.status != "ready":
            cause = f"waiting for {state.waiting_for}" if state.waiting_for else "still loading"
            error = NotReady(f"The model {state.name!r} is {cause}. Try again later.")
        self._counts.add(state.name, error.status)
        return error


class _HandleCall:
    task: asyncio.Task[None]

    def __init__(self, replies: dict[str, Reply]) -> None:
        self.replies = replies


def _interrupted() -> RequestError:
    return RequestError(
        "The model's process ended before it answered, and is being restarted. The request was "
        "not tried again.",
        502,
    )


def _size(reply: Reply) -> int:
    request = reply.request
    return len(request.body) + len(request.query) + sum(map(len, request.headers.values())) + 1024


def _groups(replies: list[Reply], replicas: int) -> Iterator[list[Reply]]:
    """At least one group a replica, so that a burst spreads, and each within a message's size."""
    most = min(-(-len(replies) // max(replicas, 1)), _MAX_PER_CALL)
    group: list[Reply] = []
    size = 0
    for reply in replies:
        if group and (len(group) == most or size + _size(reply) > MAX_MESSAGE_BYTES):
            yield group
            group, size = [], 0
        group.append(reply)
        size += _size(reply)
    yield group
