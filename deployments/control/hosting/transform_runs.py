"""Runs a driver for each transform job that is in progress, and records how the job ends.

A driver stops when control does. The next control starts another, which skips the finished files.
"""

import time
from collections.abc import Sequence
from functools import partial

from ...jobs.transform.drivers import Drivers
from ...jobs.transform.hosted import JobSpec
from .. import permissions
from ..resources import Resource, Resources
from .account import Account, Due
from .transforms import KIND, UNFINISHED, State, log_file, settings_of

AT_ONCE = 4  # Each running job has a driver process on the head node, besides its workers.
KEPT = 1000  # the number of finished jobs to keep
_LONGEST_REASON = 1024


class TransformRuns:
    def __init__(self, drivers: Drivers, allow_sources: Sequence[str]) -> None:
        self._drivers = drivers
        self._guard = partial(permissions.allowed_source, prefixes=list(allow_sources))
        self._told_to_wait: set[str] = set()

    def follow(self, resources: Resources) -> None:
        """Stop the drivers of jobs that are stopping or have ended.

        This runs without the store's lock, so it also covers a job that another control has ended.
        """
        statuses = {log_file(e): e.status for e in resources.values() if e.status in UNFINISHED}
        self._told_to_wait &= statuses.keys()
        for job in self._drivers.jobs:
            if job not in statuses:
                self._drivers.forget(job)
            elif statuses[job] == "Stopping":
                self._drivers.stop(job)

    def due(self, account: Account, job: Resource) -> Due:
        if job.status not in UNFINISHED:
            return None
        key, state = log_file(job), State.model_validate(job.state)
        ending = key in self._drivers.jobs and self._drivers.ending(key)
        if ending is None:
            return None
        if job.status == "Stopping":
            return partial(self._end, job, "Stopped", None)
        if ending and not ending.is_interrupted:
            return partial(
                self._end, job, "Failed" if ending.failure else "Completed", ending.failure
            )
        if not state.started_at:
            return self._start_or_wait(account, job)
        if ending:
            self._drivers.forget(key)
        spec = JobSpec(
            key,
            settings_of(job.request),
            state.stages,
            job.request.get("Environment", {}),
            job.request["TransformResources"]["InstanceCount"],
            job.request.get("MaxConcurrentTransforms") or 1,
            self._guard,
        )
        self._drivers.start(key, spec)
        return None

    def close(self) -> None:
        self._drivers.close()

    def _start_or_wait(self, account: Account, job: Resource) -> Due:
        ahead = [
            each
            for each in account.all(KIND)
            if each.status in UNFINISHED
            and (each.state.get("started_at") or each.created_at < job.created_at)
        ]
        if len(ahead) < AT_ONCE:
            return partial(_begin, job)
        if (key := log_file(job)) not in self._told_to_wait:
            self._told_to_wait.add(key)
            text = f"The job is waiting for its turn, since {AT_ONCE} jobs run at once."
            self._drivers.note(key, text)
        return None

    def _end(self, job: Resource, status: str, failure: str | None, account: Account) -> None:
        state = State(started_at=job.state.get("started_at"), ended_at=time.time())
        failure = failure and failure[:_LONGEST_REASON]
        account.update(job, status=status, failure=failure, state=state.model_dump(mode="json"))
        finished = [each for each in account.all(KIND) if each.status not in UNFINISHED]
        for old in sorted(finished, key=lambda each: each.modified_at)[:-KEPT]:
            account.delete(old)
            self._drivers.delete_log(log_file(old))


def _begin(job: Resource, account: Account) -> None:
    account.update(job, state=job.state | {"started_at": time.time()})
