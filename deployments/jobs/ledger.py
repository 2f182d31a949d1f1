"""The actor that runs a model's jobs and remembers them, and a replica's client for it."""

import asyncio
from typing import Any

import ray

from ...configs import ModelArgs
from ...handlers import secrets
from ...handlers.jobs import Job, Jobs, JobStatus
from ...handlers.planning.plan import Plan
from ..cluster import ray_private, resources
from ..telemetry import logs
from .run import ActorSpec, JobRun

KEPT_JOBS = 1000
_CALL_TIMEOUT_S = 50


class RayJobs(Jobs):
    def __init__(self, name: str, plan: Plan) -> None:
        wanted = resources.wanted(ModelArgs.parse(plan.settings))
        environment = dict(ray.get_runtime_context().runtime_env)
        self._actor = ActorSpec(name, plan, {**wanted, "runtime_env": environment})

    def start(self, job: Job) -> None:
        ray.get(self._ledger().start.remote(job, self._actor), timeout=_CALL_TIMEOUT_S)

    def status(self, job_id: str) -> JobStatus | None:
        return ray.get(self._ledger().status.remote(job_id), timeout=_CALL_TIMEOUT_S)

    def stop(self, job_id: str) -> JobStatus | None:
        return ray.get(self._ledger().stop.remote(job_id), timeout=_CALL_TIMEOUT_S)

    def _ledger(self) -> Any:
        actor: Any = ray.remote(Ledger)
        return actor.options(
            name=f"rehost-jobs:{self._actor.name}",
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            # The ledger stays on the head node, since other nodes come and go.
            resources={ray_private.HEAD_NODE_RESOURCE: 0.001},
        ).remote(self._actor.name)


class Ledger:
    def __init__(self, name: str) -> None:
        logs.start(name)
        self._runs: dict[str, tuple[JobStatus, asyncio.Task[None]]] = {}

    async def start(self, job: Job, actor_spec: ActorSpec) -> None:
        secrets.register(ModelArgs.parse(actor_spec.plan.settings).secrets())
        ended = [job_id for job_id, (_, task) in self._runs.items() if task.done()]
        for job_id in ended[:-KEPT_JOBS]:
            del self._runs[job_id]
        run = JobRun(job, actor_spec)
        self._runs[job.id] = run.status, asyncio.create_task(run.run())
        await asyncio.sleep(0)  # The job must be inside its `try` before a stop can cancel it.

    async def status(self, job_id: str) -> JobStatus | None:
        return self._runs[job_id][0] if job_id in self._runs else None

    async def stop(self, job_id: str) -> JobStatus | None:
        if job_id in self._runs:
            task = self._runs[job_id][1]
            task.cancel()
            await asyncio.wait([task])
        return await self.status(job_id)
