"""One job that a model has started, from its items to its final state."""

import asyncio
import json
import logging
import tempfile
import time
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import IO, Any

from ...configs import LoadError
from ...handlers import secrets
from ...handlers.errors import summary
from ...handlers.jobs import Job, JobStatus
from ...handlers.planning.plan import Plan
from .pool import DEATHS, WorkerPool
from .worker import WorkerActor, WorkerDied

log = logging.getLogger("rehost")


@dataclass(frozen=True)
class ActorSpec:
    name: str
    plan: Plan
    options: dict[str, Any]


class _EnqueueFailed(Exception):
    pass


class _HookFailed(Exception):
    pass


class JobRun:
    def __init__(self, job: Job, actor_spec: ActorSpec) -> None:
        self.status = JobStatus(job.spec)
        self._job, self._actor = job, actor_spec

    async def run(self) -> None:
        status = self.status
        try:
            # Batches wait on disk, so memory does not grow with the job.
            with tempfile.TemporaryFile() as spool:
                async with asyncio.timeout(self._job.timeout_s):
                    await asyncio.to_thread(self._enqueue, spool)
                    status.state = "running"
                    await self._run_batches(enumerate(spool, 1))
            status.state = "completed_with_failures" if status.failed else "succeeded"
        except _EnqueueFailed as error:
            status.state, status.error = "enqueue_failed", secrets.hidden(str(error))
        except (LoadError, _HookFailed) as error:
            status.state, status.error = "worker_error", secrets.hidden(str(error))
        except TimeoutError:
            status.state = "timed_out"
        except asyncio.CancelledError:
            status.state = "stopped"
        except Exception as error:
            log.exception("Job %s failed.", self._job.id)
            status.state, status.error = "unexpected_error", secrets.hidden(summary(error))
        status.ended, status.waiting = time.time(), 0
        log.info("Job %s ended as %s. %s", self._job.id, status.state, status.error or "")

    def _enqueue(self, spool: IO[bytes]) -> None:
        try:
            for batch in import_module(self._job.reader).batches(self._job.items):
                spool.write(json.dumps(batch).encode() + b"\n")
                self.status.total += 1
        except Exception as error:
            raise _EnqueueFailed(summary(error)) from None
        if not self.status.total:
            raise _EnqueueFailed("No file matches, or the files hold no items.")
        self.status.waiting = self.status.total
        spool.seek(0)

    async def _run_batches(self, batches: Iterator[tuple[int, bytes]]) -> None:
        actor, status = self._actor, self.status
        load_args = actor.name, actor.plan, self._job.spec | {"total_batch_count": status.total}
        show_workers = partial(setattr, status, "workers")
        pool = WorkerPool(WorkerActor, lambda: actor.options, load_args, show_workers)
        size = min(self._job.workers, status.total)
        try:
            await pool.run(size, *(self._feed(pool, batches) for _ in range(size)))
            await _complete(await pool.last_worker())
        finally:
            pool.close()

    async def _feed(self, pool: WorkerPool, batches: Iterator[tuple[int, bytes]]) -> None:
        """Runs one batch after another. All the feeders of a job share the iterator."""
        status = self.status
        for number, line in batches:
            try:
                for _ in range(self._job.attempts):
                    if (seconds := await pool.call(partial(self._send, number, line))) is not None:
                        status.succeeded += 1
                        status.seconds += seconds
                        break
                    status.failed += 1
            except WorkerDied:
                log.warning("Batch %s-%s has killed too many workers.", self._job.id, number)
                status.failed += 1

    def _send(self, number: int, line: bytes, worker: Any) -> Awaitable[float | None]:
        self.status.waiting = min(self.status.waiting, self.status.total - number)
        return worker.run.remote(f"{self._job.id}-{number}", line)


async def _complete(worker: Any) -> None:
    """Runs the job's closing hook."""
    try:
        failure = await worker.complete.remote()
    except DEATHS:
        failure = "The worker died while it completed the job."
    if failure:
        raise _HookFailed(failure)
