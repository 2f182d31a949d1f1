"""`@serve.batch` forms a batched model's batches, and each goes whole to one worker."""

import asyncio
from collections.abc import Callable
from typing import Any

from ..requests.pending import PendingRequest
from ..telemetry.outcomes import Observer
from .dispatch import WorkerDispatcher

Batcher = Callable[..., Any]  # `serve.batch`, which works only inside a Serve replica


class Batching:
    def __init__(
        self, batcher: Batcher, dispatcher: WorkerDispatcher, wait_s: float, observer: Observer
    ) -> None:
        self._dispatcher, self._max_size = dispatcher, dispatcher.max_batch_size
        self._tasks: dict[PendingRequest, asyncio.Task[None]] = {}

        @batcher(max_batch_size=self._max_size, batch_wait_timeout_s=wait_s)
        async def send_batch(batch: list[PendingRequest]) -> list[None]:
            observer.batch(len(batch))
            await dispatcher.send_batch(batch)
            # Each reply goes to its own request as soon as it is ready, and may be a stream.
            return [None] * len(batch)

        self._send_batch = send_batch

    def add(self, pending: PendingRequest) -> None:
        self._tasks[pending] = asyncio.create_task(self._send_batch(pending))

    def remove(self, pending: PendingRequest) -> None:
        """Cancel the request's call, so that Serve leaves it out of its batch."""
        self._tasks.pop(pending).cancel()

    def apply_size_limit(self) -> None:
        if (size := self._dispatcher.max_batch_size) != self._max_size:
            self._max_size = size
            self._send_batch.set_max_batch_size(size)
