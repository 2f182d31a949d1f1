"""Many archives in one replica, each loaded on first use and unloaded when room is needed."""

import asyncio
import logging
import re
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from ...configs import LoadError, ModelArgs
from ...handlers import RequestError, secrets
from ...handlers.errors import BadRequest, ModelNotFound, NotReady, Unavailable, reason
from ...handlers.planning import collection, planner
from ...handlers.worker.placement import Placement
from ...sources import Outage, cache
from ...sources.errors import Missing, NoCredentials
from ..requests import targets
from ..requests.background import blocking, spawn
from ..requests.pending import PendingRequest, queue_full
from ..telemetry.outcomes import Observer
from . import gpu_memory, sizing
from .load_slots import Load, LoadSlots
from .model import RunningModel
from .parents import Parents

log = logging.getLogger("rehost")

Result = TypeVar("Result")

_LOADS_AT_ONCE = 4
_MEASURED_EVERY_S = 5
# How torch and CUDA, TensorFlow, and ONNX Runtime report a full GPU.
_GPU_IS_FULL = re.compile(
    r"(?i:out.of.memory)|_ALLOC_FAILED|ResourceExhausted|Failed to allocate memory"
)


@dataclass(eq=False)
class _Loaded:
    name: str
    model: RunningModel
    memory_mb: float
    depth: int = 0
    drained: asyncio.Event = field(default_factory=asyncio.Event)


class MultiModel:
    """Has the interfaces of both a `RunningModel` and its queue."""

    is_down, lasting_fault, load_seconds, max_workers = False, None, 0.0, 1

    def __init__(
        self, args: ModelArgs, placement: Placement, observer: Observer | None = None
    ) -> None:
        assert args.multi_model
        self.args, self.queue, self.description = args, self, dict[str, Any]()
        self._placement, self._observer = placement, observer or Observer()
        self._max_loaded = args.multi_model.max_loaded or float("inf")
        self._parents = cache.with_room(Parents)
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()  # the least recently used first
        self._leaving: set[_Loaded] = set()
        # The requests waiting for each archive that is loading.
        self._waiting: dict[str, dict[PendingRequest, None]] = {}
        self._loads: set[asyncio.Task[None]] = set()
        self._slots = LoadSlots(int(min(_LOADS_AT_ONCE, self._max_loaded)), args.timeout_s)
        self._making_room = asyncio.Lock()
        self._load_count = 0
        self._parents_mb, self._measured_at = 0.0, 0.0
        self._last_error: str | None = None
        self.depth = self.admitted = 0
        self.on_depth: Callable[[], None] | None = None

    @property
    def pids(self) -> list[int]:
        return list(self._parents.pids)

    @property
    def workers(self) -> int:
        return sum(len(each.model.pool.ready) for each in self._loaded.values())

    def refuse_if_unable(self) -> None:
        if max(self.depth, len(self._loads)) > self.args.max_queue:
            raise queue_full(self.args.max_queue)

    def submit(self, pending: PendingRequest) -> None:
        try:
            self.refuse_if_unable()
        except Unavailable as error:
            self._fail(pending, error)
        else:
            self.admit(pending)

    def admit(self, pending: PendingRequest) -> None:
        self.admitted += 1
        name = collection.name_of(pending.request.headers.get(targets.MODEL, ""))
        if name is None:
            self._fail(pending, _no_target(self.args.source))
        elif loaded := self._loaded.get(name):
            self._loaded.move_to_end(name)
            loaded.model.queue.submit(pending)
        else:
            self._wait_for(name, pending)

    async def describe(self, *other_pids: int) -> dict[str, Any]:
        pids = await blocking(sizing.with_descendants, self.pids)
        total = await blocking(sizing.memory_mb, {*pids, *other_pids})
        on_gpu = await blocking(gpu_memory.used_mb, pids) if self._placement.gpu else None
        return {
            "multiModel": {"loaded": list(self._loaded), "loads": self._load_count},
            "device": self._placement.device,
            "workers": self.workers,
            "memoryMb": round(total),
            **({"gpuMemoryMb": on_gpu} if on_gpu else {}),
            "requests": self.depth,
            "lastError": self._last_error,
        }

    async def close(self) -> None:
        for task in self._loads:
            task.cancel()
        await asyncio.gather(*self._loads, return_exceptions=True)
        await asyncio.gather(*[e.model.close() for e in [*self._loaded.values(), *self._leaving]])
        await self._parents.close()

    def _wait_for(self, name: str, pending: PendingRequest) -> None:
        if name not in self._waiting:
            self._waiting[name] = {}
            self._loads.add(task := spawn(self._load(name)))
            task.add_done_callback(self._loads.discard)
        waiting = self._waiting[name]
        waiting[pending] = None
        self._count(1)

        def leave(pending: PendingRequest, answered: bool) -> None:
            del waiting[pending]
            self._count(-1)
            pending.record(self._observer)

        pending.on_close = leave
        late = NotReady(f"The archive {name!r} is still loading. Try again later.")
        pending.set_timeout(self.args.timeout_s, partial(PendingRequest.fail, error=late))

    async def _load(self, name: str) -> None:
        """Load an archive.

        This continues if its callers leave, so that their next try finds it loaded.
        """
        args = None
        try:
            args = await blocking(collection.member, self.args, name)
            async with self._slots.taken() as load:
                loaded = await self._start(name, args, load)
        except Exception as error:
            if args:
                cache.release(args.source)
            failure = self._failure(name, error, was_found=bool(args))
            for pending in list(self._waiting.pop(name)):
                pending.fail(failure)
            return
        self._loaded[name] = loaded
        for pending in self._waiting.pop(name):
            pending.on_close = None
            self._count(-1)
            pending.restart_timeout()
            loaded.model.queue.submit(pending)

    async def _start(self, name: str, args: ModelArgs, load: Load) -> _Loaded:
        planned = await self._evicting(lambda: blocking(planner.plan, args))
        async with self._making_room:
            while self._loaded and await self._lacks_room():
                await self._unload_one()
            load.has_room = True
        model = await self._evicting(
            lambda: RunningModel.start(
                planned, self._placement, self._observer, parents=self._parents, on_pool=load.follow
            )
        )
        if load.has_stalled:  # Other loads may have taken this one's room meanwhile.
            async with self._making_room:
                while self._loaded and len(self._loaded) + self._slots.starting >= self._max_loaded:
                    await self._unload_one()
        self._load_count += 1
        loaded = _Loaded(name, model, sizing.own_memory_mb(model.pool.pids))
        model.queue.on_depth = partial(self._follow_depth, loaded)
        log.info("Loaded %r in %.2f s.", name, model.load_seconds)
        return loaded

    async def _evicting(self, step: Callable[[], Awaitable[Result]]) -> Result:
        """Unload models until `step` fits. Only a load shows how much disk and GPU it needs."""
        while True:
            try:
                return await step()
            except LoadError as error:
                is_gpu_full = self._placement.gpu and _GPU_IS_FULL.search(str(error))
                if not (is_gpu_full or isinstance(error, cache.DiskFull)):
                    raise
                async with self._making_room:
                    if not self._loaded:
                        raise
                    await self._unload_one()

    async def _lacks_room(self) -> bool:
        starting = self._slots.starting
        if len(self._loaded) + starting >= self._max_loaded:
            return True
        if self._placement.gpu:
            pids = [each.model.pool.pids for each in self._loaded.values()]
            largest = await blocking(lambda: max(gpu_memory.used_mb(each) or 0 for each in pids))
            if not await blocking(gpu_memory.has_spare, largest * (starting + 1)):
                return True
        if self.args.memory_mb and time.monotonic() - self._measured_at > _MEASURED_EVERY_S:
            await self._measure()
        sizes = [each.memory_mb for each in self._loaded.values()]
        # The next model may be as large as the largest loaded one.
        needed = max(sizes, default=0) * (starting + 1)
        is_over = self._parents_mb + sum(sizes) + needed > (self.args.memory_mb or float("inf"))
        return is_over or not sizing.has_spare(needed)

    async def _measure(self) -> None:
        """Measure the loaded models again, since workers grow as they serve."""
        loaded = {each: each.model.pool.pids for each in self._loaded.values()}
        sizes = await blocking(lambda: list(map(sizing.own_memory_mb, loaded.values())))
        for each, size in zip(loaded, sizes, strict=True):
            each.memory_mb = size
        self._parents_mb = sizing.resident_mb(self._parents.pids)
        self._measured_at = time.monotonic()

    async def _unload_one(self) -> None:
        """Unload the least recently used idle model.

        If all are busy, drain and unload the oldest.
        """
        candidates = self._loaded.values()
        oldest = next((each for each in candidates if not each.depth), next(iter(candidates)))
        self._leaving.add(self._loaded.pop(oldest.name))
        if oldest.depth:
            oldest.drained.clear()
            await oldest.drained.wait()
        await oldest.model.close()
        self._leaving.remove(oldest)
        cache.release(oldest.model.args.source)
        log.info("Unloaded %r, to make room.", oldest.name)

    def _follow_depth(self, loaded: _Loaded) -> None:
        before, loaded.depth = loaded.depth, loaded.model.queue.depth
        self._count(loaded.depth - before)
        if not loaded.depth:
            loaded.drained.set()

    def _count(self, change: int) -> None:
        self.depth += change
        self._observer.admitted(self.depth)
        if self.on_depth:
            self.on_depth()

    def _fail(self, pending: PendingRequest, error: RequestError) -> None:
        pending.fail(error)
        pending.record(self._observer)

    def _failure(self, name: str, error: Exception, was_found: bool) -> RequestError:
        if isinstance(error, Missing) and not was_found:
            return ModelNotFound(str(error))
        message = f"The archive {name!r} failed to load: {reason(error)}"
        log.error("%s", secrets.hidden(message))
        self._last_error = secrets.for_caller(message)
        return (Unavailable if isinstance(error, Outage | NoCredentials) else RequestError)(
            self._last_error
        )


def _no_target(source: str) -> BadRequest:
    return BadRequest(
        f"This endpoint has many models. Give as TargetModel the path of an archive below {source}."
    )
