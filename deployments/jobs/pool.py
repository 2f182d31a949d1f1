"""Starts a job's workers as Ray actors, gives them work, and replaces those that die."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError

from ...configs import LoadError
from ...handlers.errors import summary
from .worker import WorkerDied

log = logging.getLogger("rehost")

T = TypeVar("T")

# After this many deaths in one call or one start, the cause is the model and not the cluster.
MAX_DEATHS = 3
DEATHS = (RayActorError, OutOfMemoryError, ObjectLostError, WorkerDied)


class WorkerPool:
    """A worker is an actor with `ping()` and `load(*load_args)`, which returns None or an error."""

    def __init__(
        self,
        actor_class: type,
        actor_options: Callable[[], dict[str, Any]],
        load_args: Sequence[Any],
        on_change: Callable[[dict[str, int]], None] = lambda _: None,
    ) -> None:
        """`on_change` gets the number of workers in each state."""
        self._actor_class: Any = ray.remote(actor_class)
        self._actor_options, self._load_args, self._on_change = actor_options, load_args, on_change
        self._states: dict[Any, str] = {}
        self._idle: asyncio.Queue[tuple[Any, asyncio.Event]] = asyncio.Queue()
        # With only the queue, a new caller could overtake waiting ones.
        self._first_in_line = asyncio.Lock()

    async def run(self, size: int, *feeders: Coroutine[Any, Any, None]) -> None:
        """Keeps `size` workers until the feeders, which use `call`, have all returned.

        It does not wait for workers that the cluster has no room for. Raises `LoadError` if a
        worker cannot load the model.
        """
        feeding = set(map(asyncio.create_task, feeders))
        tasks = feeding | {asyncio.create_task(self._keep_one_worker()) for _ in range(size)}
        try:
            while feeding & tasks:
                done, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def call(self, work: Callable[[Any], Awaitable[T]]) -> T:
        """Does the work on the next idle worker, and again on another if that one dies.

        Raises `WorkerDied` after `MAX_DEATHS` deaths.
        """
        causes: list[str] = []
        while len(causes) < MAX_DEATHS:
            async with self._first_in_line:
                worker, died = await self._idle.get()
            has_begun = False
            try:
                # Check the worker before a retry. A lost node's idle workers are dead too, which
                # must not count against this work.
                if causes:
                    await worker.ping.remote()
                has_begun = True
                result = await work(worker)
            except DEATHS as error:
                if has_begun:
                    causes.append(summary(error))
                log.warning("A worker or its node was lost, and is being replaced.")
                self._end(worker)
                died.set()
            else:
                self._idle.put_nowait((worker, died))
                return result
        raise WorkerDied(causes[-1])

    async def last_worker(self) -> Any:
        """After `run`, ends all workers but one that still answers. Starts one if none does."""
        chosen = None
        for worker, state in list(self._states.items()):
            if chosen is None and state == "running":
                with suppress(*DEATHS):
                    await worker.ping.remote()
                    chosen = worker
                    continue
            self._end(worker)
        return chosen or await self._start_worker()

    def close(self) -> None:
        for worker in list(self._states):
            self._end(worker)

    async def _keep_one_worker(self) -> None:
        while True:
            died = asyncio.Event()
            self._idle.put_nowait((await self._start_worker(), died))
            await died.wait()

    async def _start_worker(self) -> Any:
        for _ in range(MAX_DEATHS):
            worker = self._actor_class.options(**self._actor_options()).remote()
            try:
                self._set_state(worker, "pending")
                await worker.ping.remote()
                self._set_state(worker, "initializing")
                failure = await worker.load.remote(*self._load_args)
            except DEATHS:
                self._end(worker)
                continue
            if failure:
                raise LoadError(failure)
            self._set_state(worker, "running")
            return worker
        raise LoadError(f"{MAX_DEATHS} workers in a row died while they started.")

    def _end(self, worker: Any) -> None:
        ray.kill(worker)
        self._set_state(worker, None)

    def _set_state(self, worker: Any, state: str | None) -> None:
        self._states.pop(worker, None)
        if state:
            self._states[worker] = state
        self._on_change(dict(Counter(self._states.values())))
