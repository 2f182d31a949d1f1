"""A replica's queue: requests wait here, are collected into batches, and run off the event loop."""

import asyncio
import logging
import re
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from ray import serve

from ..configs import ModelArgs
from ..handlers import Handler, Request, secrets
from ..handlers.answering import Batches, Call, Part, answer
from ..handlers.errors import Unavailable, as_request_error
from .metrics import ModelMetrics
from .reply import Reply, queue_full, timed_out

log = logging.getLogger("rehost")

# How many requests are collected at once. The handler splits them by its own cap in rows.
DEFAULT_COLLECTED = 64
# After one of these, every later CUDA call in the process fails.
_LASTING_CUDA_FAULT = re.compile(
    r"CUDA error: .*(device-side assert|illegal|misaligned|launch failure|launch timed out|ECC)"
)


class Worker:
    def __init__(
        self, handler: Handler, thread: ThreadPoolExecutor, args: ModelArgs, metrics: ModelMetrics
    ) -> None:
        self._handler, self._args, self._metrics = handler, args, metrics
        self._loop = asyncio.get_running_loop()
        self._open: set[Reply] = set()
        self._unawaited: set[Call] = set()  # still running, with nobody waiting
        self._collecting: set[asyncio.Task[None]] = set()
        self._fault: str | None = None
        self.last_error: str | None = None

        room = asyncio.Event()
        self._batches = Batches(handler, partial(self._loop.call_soon_threadsafe, room.set))
        self._run_due = False

        @serve.batch(
            max_batch_size=args.batch.max_size or DEFAULT_COLLECTED,
            batch_wait_timeout_s=args.batch.max_wait_ms / 1000,
        )
        async def collect(calls: list[Call]) -> list[None]:
            metrics.batch(len(calls))
            room.clear()
            self._batches.add(calls)
            if not self._run_due:
                self._run_due = True
                self._loop.run_in_executor(thread, self._answer_batches)
            await room.wait()
            return [None] * len(calls)

        self._collect = collect
        # Plain queues both ways: a future and a wake-up for each request cost more than an echo.
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._parts: deque[tuple[Reply, Part]] = deque()
        self._delivery_due = False
        threads = thread if handler.threads == 1 else ThreadPoolExecutor(handler.threads)
        for _ in range(0 if handler.joins_requests else handler.threads):
            threads.submit(self._answer_until_closed)

    @property
    def depth(self) -> int:
        return len(self._open)

    def refuse_if_full(self) -> None:
        if self._fault:
            raise Unavailable(f"The model is being restarted: {self._fault}.")
        if len(self._open) >= self._args.max_queue + self._handler.threads:
            raise queue_full(self._args.max_queue)

    def submit(self, reply: Reply) -> None:
        try:
            self.refuse_if_full()
        except Unavailable as error:
            self._metrics.answered(error.status)
            reply.fail(error)
            return
        call = Call(reply.request, partial(self._emit, reply))
        self._open.add(reply)
        reply.on_close = partial(self._closed, reply, call)
        reply.expire(self._args.timeout_s, partial(timed_out, self._args.timeout_s))
        if self._handler.joins_requests:
            task = self._loop.create_task(self._collect(call))
            self._collecting.add(task)
            task.add_done_callback(self._collecting.discard)
        else:
            self._calls.put(call)

    def close(self) -> None:
        for _ in range(self._handler.threads):
            self._calls.put(None)

    def fault(self) -> str | None:
        """Why this process must be replaced, if it must. A thread cannot be stopped."""
        running = {call: started for call in self._unawaited if (started := call.started)}
        self._unawaited = {call for call in self._unawaited if call.started or call.afterwards}
        if running and time.monotonic() - min(running.values()) > self._args.timeout_s:
            self._give_up(
                f"a call has been running for more than timeout_s ({self._args.timeout_s:g} s)"
            )
        return self._fault

    def _answer_batches(self) -> None:
        self._run_due = False
        self._batches.run()

    def _answer_until_closed(self) -> None:
        while call := self._calls.get():
            try:
                answer(self._handler, call)
            except BaseException:
                log.exception("Request %s got no answer.", call.request.id)
            del call  # Or its body would stay in memory until the next.

    def _emit(self, reply: Reply, part: Part) -> None:
        """Called on the model's thread."""
        self._parts.append((reply, part))
        if not self._delivery_due:
            self._delivery_due = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._parts:
            reply, part = self._parts.popleft()
            reply.put(part)

    def _closed(self, reply: Reply, call: Call, done: bool) -> None:
        self._open.discard(reply)
        self._metrics.answered(reply.status or 499, call.stages if done else None)
        if not done:
            call.abandoned = True
            if not call.started:
                call.request = reply.request = Request()  # Frees the body while the call queues.
        if call.afterwards or (call.started and not done):
            self._unawaited.add(call)
        if error := call.error:
            call.error = None
            self.last_error = secrets.for_caller(as_request_error(error).message)
            if isinstance(error, RuntimeError) and _LASTING_CUDA_FAULT.match(str(error)):
                self._give_up("the GPU reported a fault that lasts for the life of the process")

    def _give_up(self, reason: str) -> None:
        if self._fault:
            return
        self._fault = reason
        log.error("This replica must be replaced: %s.", reason)
        for reply in list(self._open):
            reply.fail(Unavailable(f"The model is being restarted: {reason}."))
