"""Queues an endpoint's asynchronous requests. Each is stored from before its receipt to its end."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from ....configs.endpoint import Async
from ....handlers import Request, RequestError, Response
from ....handlers.errors import BadRequest, ModelNotFound, TimedOut, Unavailable, summary
from ....sources import SourceError, places
from ...cluster import peers
from ...requests.asynchronous import AsyncRequest, AsyncStatus, Receipt
from ...requests.background import blocking, spawn
from ...requests.budget import Budget, Hold
from ...requests.pending import PendingRequest, too_large
from ...requests.streams import read_whole
from ..registry import ModelRegistry
from .counts import Counts, Hop
from .dispatcher import Dispatcher
from .records import Records, is_refusal
from .result_writer import ResultWriter, pauses

_SWEEP_S = 5
# Without permission to delete records, their listing grows. Spend at most about this share of the
# time on listing them.
_SWEEP_SHARE = 0.05
_REQUEUE_S = 2
# The memory limit for results that cannot be stored yet, and the overhead counted for each.
_SET_ASIDE_MB, _TASK_BYTES = 32, 4096
# The request itself may be what crashes its worker, so it is tried only this many times.
_MAX_CRASHES = 3


class AsyncBacklog:
    """Runs the asynchronous requests of one endpoint and one `async.output`.

    Once the routing table no longer has that output, the backlog is no longer current, and only
    finishes the requests that it has accepted.
    """

    def __init__(
        self,
        name: str,
        settings: Async,
        dispatcher: Dispatcher,
        *,
        models: ModelRegistry,
        budget: Budget,
        counts: Counts,
    ) -> None:
        self._name, self.settings, self._dispatcher = name, settings, dispatcher
        self._models, self._budget, self._counts = models, budget, counts
        self._report = partial(counts.report, name)
        self._records = Records(name, settings)
        self._result_writer = ResultWriter(self._records, self._report)
        self._aside_budget = Budget(_SET_ASIDE_MB)
        self._unfinished: set[str] = set()  # being stored, waiting, running or awaiting the store
        self._waiting: deque[tuple[str, bool]] = deque()  # id, and whether it may have a result
        self._running: set[str] = set()
        # These have run, and wait for their result to be stored.
        self._awaiting_store: set[str] = set()
        # The replica that owns each record that is not ours, or None if the record is unreadable.
        self._owners: dict[str, str | None] = {}
        self._changed, self._permissions_checked = asyncio.Event(), asyncio.Event()
        # Set after the first attempt to save this output in `KnownOutputs`, where a later ingress
        # looks for unfinished requests. No request is accepted before that.
        self.is_remembered = asyncio.Event()
        self.is_remembered.set()
        self._busy_at = time.monotonic()
        self.is_current = False
        self.missing_permission: str | None = None
        self._permissions_check: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._start(self._dispatch())
        self._start(self._keep_sweeping())

    def activate(self, settings: Async) -> None:
        """Makes the backlog current, with these settings for its output."""
        if self.is_current and settings == self.settings:
            return
        self._records = Records(self._name, settings)
        self._result_writer = ResultWriter(self._records, self._report)
        self.settings, self.is_current, self.missing_permission = settings, True, None
        self.is_remembered.clear()
        self._permissions_checked.clear()
        if self._permissions_check:
            self._permissions_check.cancel()
        self._permissions_check = self._start(self._check_permissions())

    def retire(self) -> None:
        if self.is_current:
            self.is_current, self._busy_at = False, time.monotonic()

    def route_by(self, dispatcher: Dispatcher) -> None:
        """Use a new dispatcher. If the endpoint was removed, keep the last one that had it."""
        if self._name in dispatcher.endpoints or self._name not in self._dispatcher.endpoints:
            self._dispatcher = dispatcher
            self._changed.set()

    @property
    def size(self) -> int:
        return len(self._unfinished)

    @property
    def idle_s(self) -> float:
        """How long the store has been seen to hold no request for this endpoint."""
        return 0 if self._unfinished else time.monotonic() - self._busy_at

    async def accept(self, queued: AsyncRequest) -> Receipt:
        self._records.require_allowed(queued)
        await self.is_remembered.wait()
        await self._permissions_checked.wait()
        if self.missing_permission:
            raise Unavailable(f"The request is not accepted. {self.missing_permission}")
        if self.size - len(self._awaiting_store) >= self.settings.max_backlog:
            raise Unavailable(
                f"{self._name} already has max_backlog ({self.settings.max_backlog}) unfinished "
                "requests. Try again later, or give its model more replicas."
            )
        queued.owner = peers.own_id()
        self._unfinished.add(queued.id)
        # If the caller leaves, a record that was written must still be run.
        return await asyncio.shield(spawn(self._store(queued)))

    async def progress(self, request_id: str) -> AsyncStatus:
        if request_id in self._running:
            return AsyncStatus("running")
        try:
            return await blocking(self._records.progress, request_id)
        except SourceError as error:
            raise Unavailable(str(error)) from None

    async def close(self) -> None:
        """Stops all work. Unfinished requests stay stored, and the next ingress takes them over."""
        while pending := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(pending, timeout=1)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _check_permissions(self) -> None:
        """Check the store's permissions until that succeeds. An outage does not block requests."""
        for pause_s in pauses():
            try:
                await blocking(self._records.check_permissions)
                self.missing_permission = None
                self._permissions_checked.set()
                return
            except Exception as error:
                if is_refusal(error):
                    self.missing_permission = (
                        f"{self._name} must be able to write, read and list its `async.output` "
                        f"and `async.failure`, with any `async.kms_key`: {error}"
                    )
                    self._report(self.missing_permission)
            self._permissions_checked.set()
            if not self.is_current:
                return
            await asyncio.sleep(pause_s)

    async def _store(self, queued: AsyncRequest) -> Receipt:
        try:
            receipt = await blocking(self._records.add, queued)
        except Exception as error:
            self._unfinished.discard(queued.id)
            if not isinstance(error, SourceError):
                raise
            raise Unavailable(
                f"The request cannot be stored, and is not accepted: {error}"
            ) from None
        self._enqueue(queued.id, False)
        return receipt

    def _enqueue(self, request_id: str, may_have_ended: bool) -> None:
        self._unfinished.add(request_id)
        self._waiting.append((request_id, may_have_ended))
        self._changed.set()

    async def _dispatch(self) -> None:
        """Start only as many requests as the workers can run, so real-time calls wait little."""
        output, models = self.settings.output, []
        label = f"{self._name} {output}"
        while True:
            self._changed.clear()
            each = self.settings.max_concurrency
            earlier_models, models = models, self._dispatcher.models_of(self._name)
            room = min((self._models.capacity(model, each) for model in models), default=0)
            while self._waiting and len(self._running) < room:
                request_id, may_have_ended = self._waiting.popleft()
                self._running.add(request_id)
                self._start(self._run(request_id, may_have_ended))
            self._counts.backlog(self._name, output, self.size)
            for model in {*earlier_models, *models}:
                self._models.note_backlog(
                    model, label, len(self._waiting) if model in models else 0
                )
            with suppress(TimeoutError):  # The capacity changes with the model's replicas.
                await asyncio.wait_for(self._changed.wait(), 1 if self._waiting else None)

    async def _run(self, request_id: str, may_have_ended: bool) -> None:
        records, hold, aside = self._records, Hold(self._budget), Hold(self._aside_budget)

        def set_aside(size: int) -> bool:
            if request_id in self._running:
                try:
                    aside.take_for_body(size + _TASK_BYTES)
                except Unavailable:
                    return False
                hold.release()
                self._running.remove(request_id)
                self._awaiting_store.add(request_id)
                self._changed.set()
            return True

        try:
            queued = await blocking(records.read, request_id)
            if queued and not (may_have_ended and await blocking(records.result, queued)):
                # Do not keep the response in a variable, so that `write` can free it if the store
                # refuses it.
                result = await self._result_writer.write(
                    queued, await self._outcome(queued, hold), set_aside
                )
                self._counts.result("async", self._name, result)
            await blocking(records.remove, request_id)
            self._unfinished.discard(request_id)
        except Exception as error:  # The request gives up its slot, so that it delays no other.
            self._report(f"The record {request_id} is tried again: {summary(error)}")
            asyncio.get_running_loop().call_later(_REQUEUE_S, self._enqueue, request_id, True)
        finally:
            hold.release()
            aside.release()
            self._running.discard(request_id)
            self._awaiting_store.discard(request_id)
            self._changed.set()

    async def _outcome(self, queued: AsyncRequest, hold: Hold) -> Response:
        """Retries failures that are not the request's fault, until its TTL has passed."""
        crashes, cause = 0, "others were before it"
        for pause_s in pauses():
            if time.time() > queued.accepted_at + queued.ttl_s:
                break
            pending = self._pending(queued)
            try:
                pending.request.body = await self._input(queued, hold)
                # `_input` may have added the object's content type.
                pending.request.headers |= queued.headers
                return await self._invoke(queued, pending)
            except RequestError as error:
                crashes += error.status == 502
                is_transient = error.status == 503 or (error.status == 504 and not pending.begun)
                if not (is_transient or (error.status == 502 and crashes < _MAX_CRASHES)):
                    return self._failure(pending, error)
                cause = error.message
            finally:
                pending.abandon()
            hold.release()
            await asyncio.sleep(pause_s)
        message = f"The request waited for longer than its TTL ({queued.ttl_s:g} s): {cause}"
        return self._failure(self._pending(queued), TimedOut(message))

    def _pending(self, queued: AsyncRequest) -> PendingRequest:
        pending = PendingRequest(Request(headers=dict(queued.headers), id=queued.id))
        pending.called = self._name
        return pending

    def _failure(self, pending: PendingRequest, error: RequestError) -> Response:
        if not error.is_logged:
            self._counts.failed(Hop(self._name), pending, error)
        return Response.of_error(error, pending.request.id)

    async def _invoke(self, queued: AsyncRequest, pending: PendingRequest) -> Response:
        try:
            async with asyncio.timeout(queued.timeout_s):
                response = await self._dispatcher.invoke(self._name, pending, is_stored=True)
                return await read_whole(response, self._budget.limit / 2**20)
        except TimeoutError:
            raise TimedOut(
                f"No answer came within InvocationTimeoutSeconds ({queued.timeout_s:g})."
            ) from None

    async def _input(self, queued: AsyncRequest, hold: Hold) -> bytes:
        if not queued.input:
            return queued.body
        place, key = places.of_file(queued.input)
        max_mb = self._dispatcher.max_body_mb(self._name)
        missing = BadRequest(f"The InputLocation {queued.input} does not exist.")
        try:
            if not (entry := await blocking(place.find, key)):
                raise missing
            if entry.size > max_mb * 2**20:
                raise too_large(max_mb)
            self._budget.fit_bodies_of(max_mb)
            hold.take_for_body(entry.size)
            # The SDK's AsyncPredictor sets the content type on the object, not on the call.
            if entry.content_type:
                queued.headers.setdefault("content-type", entry.content_type)
            if (body := await blocking(place.read, key)) is None:
                raise missing
            return body
        except RequestError:
            raise
        except Exception as error:
            raise (BadRequest if is_refusal(error) else Unavailable)(summary(error)) from None

    async def _keep_sweeping(self) -> None:
        while True:
            began_at = time.monotonic()
            try:
                await self._adopt_orphans()
            except Exception as error:
                if not is_refusal(error):
                    self._busy_at = time.monotonic()
                if not self.missing_permission:
                    self._report(f"Its records cannot be listed: {summary(error)}")
                await asyncio.sleep(_SWEEP_S)
            else:
                pause_s = (time.monotonic() - began_at) / _SWEEP_SHARE
                await asyncio.sleep(min(max(pause_s, _SWEEP_S), 12 * _SWEEP_S))

    async def _adopt_orphans(self) -> None:
        """The ingress's oldest replica takes over the requests of replicas that have gone."""
        if not (self.is_current or await self._can_answer()):
            return  # The requests now belong to another server, or wait for the name to return.
        listed = await blocking(lambda: list(self._records.ids()))
        if listed:
            self._busy_at = time.monotonic()
        others = [each for each in listed if each not in self._unfinished]
        # Ask Serve after the listing, so that it already knows the owner of every listed record.
        live_replicas = await blocking(peers.if_eldest) if others else None
        if live_replicas is None:
            return
        self._owners = {each: self._owners[each] for each in others if each in self._owners}
        for request_id in others:
            if request_id not in self._owners:
                await self._find_owner(request_id)
            owner = self._owners.get(request_id)
            if owner is not None and owner not in live_replicas - {peers.own_id()}:
                self._enqueue(request_id, True)

    async def _can_answer(self) -> bool:
        # Do not fall back to a model of the endpoint's name, which may be only one of its stages.
        if self._name not in self._dispatcher.endpoints:
            return False
        try:
            for model in self._dispatcher.models_of(self._name):
                await self._models.named(model)
        except ModelNotFound:
            return False
        return True

    async def _find_owner(self, request_id: str) -> None:
        try:
            queued = await blocking(self._records.read, request_id)
            self._owners[request_id] = queued and queued.owner
        except SourceError as error:
            self._report(f"The record {request_id} is tried again: {error}")
        except ValueError as error:
            self._report(f"The record {request_id} is left as it is: {error}")
            self._owners[request_id] = None
