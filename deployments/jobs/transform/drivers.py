"""Runs each hosted transform in an actor on the head node, which Ray ends with its owner."""

import logging
import threading
from collections.abc import Collection
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import ray

from ....handlers import secrets
from ....handlers.errors import summary
from ...cluster import keys, ray_private, replica_logs
from ...telemetry import logs
from . import hosted
from .hosted import Interrupted, JobSpec
from .journal import Journal, Line
from .workers import HostedRun

log = logging.getLogger("rehost")

_RESTARTS = 2
# A job that takes longer to stop, as during a download, is killed. Its lock then has to expire.
_STOP_S, _CLOSE_S = 10, 2


@dataclass(frozen=True)
class Ending:
    failure: str | None = None
    is_interrupted: bool = False


class Drivers:
    """Manages the driver actors, by the name of each job's log file.

    Only `close` waits for them.
    """

    def __init__(self) -> None:
        self._running: dict[str, tuple[Any, Future[Ending]]] = {}

    @property
    def jobs(self) -> Collection[str]:
        return list(self._running)

    def start(self, job: str, spec: JobSpec) -> None:
        actor = _DRIVER.options(resources={ray_private.HEAD_NODE_RESOURCE: 0.001}).remote(job)
        self._running[job] = actor, actor.run.remote(spec).future()

    def stop(self, job: str) -> None:
        self._running[job][0].stop.remote()

    def ending(self, job: str) -> Ending | None:
        """Return how the job ended, or None while it runs. An ended job's actor is killed."""
        actor, result = self._running[job]
        if not result.done():
            return None
        ray.kill(actor)
        if error := result.exception():
            cause = secrets.for_caller(summary(error))
            return Ending(f"The job's process on the head node keeps dying: {cause}")
        return result.result()

    def forget(self, job: str) -> None:
        ray.kill(self._running.pop(job)[0])

    def note(self, job: str, text: str) -> None:
        with suppress(OSError), closing(Journal(replica_logs.path_of(job))) as journal:
            journal.add([(logging.INFO, text)])

    def delete_log(self, job: str) -> None:
        with suppress(OSError):
            replica_logs.path_of(job).unlink()

    def close(self) -> None:
        """Stop the jobs, and wait briefly for them to release their locks for the next control."""
        for job in self.jobs:
            self.stop(job)
        wait([result for _, result in self._running.values()], _CLOSE_S)


class _Driver:
    def __init__(self, job: str) -> None:
        logs.start("transform")
        self._journal = Journal(replica_logs.path_of(job))
        log.addHandler(self._journal)
        self._is_stopped, self._stopped_or_done = threading.Event(), threading.Event()
        self._ending = Ending(is_interrupted=True)

    def run(self, spec: JobSpec) -> Ending:
        keys.learn()
        hosted_run = HostedRun(ray.get_runtime_context().current_actor, self._check)
        thread = threading.Thread(target=self._carry_out, args=(spec, hosted_run), daemon=True)
        thread.start()
        self._stopped_or_done.wait()
        thread.join(_STOP_S)
        return self._ending

    def stop(self) -> None:
        self._is_stopped.set()
        self._stopped_or_done.set()

    def note(self, lines: list[Line]) -> None:
        self._journal.add(lines)

    def _check(self) -> None:
        if self._is_stopped.is_set():
            raise Interrupted

    def _carry_out(self, spec: JobSpec, hosted_run: HostedRun) -> None:
        try:
            with suppress(Interrupted):
                self._ending = Ending(hosted.carry_out(spec, hosted_run))
        finally:
            self._stopped_or_done.set()


# `run` holds one thread for as long as the job lasts.
_DRIVER: Any = ray.remote(
    num_cpus=0, max_concurrency=3, max_restarts=_RESTARTS, max_task_retries=_RESTARTS
)(_Driver)  # pyright: ignore
