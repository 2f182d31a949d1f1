"""Runs revisions on Serve, as Serve would run their entries from a config."""

from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import ray
from ray import serve

from ...configs import ModelArgs
from ...handlers import RequestError, secrets
from ...handlers.errors import ModelNotFound, reason
from ...handlers.planning.plan import Plan
from ...sources.errors import Missing
from ..cluster import ray_private, resources, status
from ..cluster.model_info import MODEL_DEPLOYMENT, Origin
from ..cluster.state import is_canary
from ..telemetry import logs
from . import applications
from .reconciler import Planned
from .records import Revision


class Runner:
    def plan(self, revision: Revision) -> Future[Planned]:
        """Plan in a separate process, which has the entry's `runtime_env` like Serve's builder."""
        result: Future[Planned] = Future()
        try:
            task = _PLANNED.options(
                runtime_env=revision.entry.get("runtime_env") or {},
                num_cpus=resources.wanted(ModelArgs(source="?"))["num_cpus"],
            ).remote(revision.entry.get("args", {}), revision.version)
        except (TypeError, ValueError) as error:
            result.set_exception(RequestError(f"Ray refuses its runtime_env: {reason(error)}"))
            return result

        def finish(done: Future[Any]) -> None:
            error = done.exception()
            found = RequestError(status.reason(str(error))) if error else done.result()
            with suppress(InvalidStateError):  # The future was cancelled.
                is_plan = isinstance(found, Planned)
                result.set_result(found) if is_plan else result.set_exception(found)

        task.future().add_done_callback(finish)
        result.add_done_callback(lambda own: own.cancelled() and ray.cancel(task, force=True))
        return result

    def run(self, name: str, revision: Revision, planned: Planned, replicas: int) -> None:
        entry = revision.entry
        if is_canary(name) and isinstance(planned.plan, Plan) and planned.plan.recipe.runs_jobs:
            raise RequestError("A job's calls cannot be shared with a canary. Deploy without one.")
        if any(each["name"] != MODEL_DEPLOYMENT for each in entry.get("deployments") or []):
            raise RequestError(f"A model's only deployment is named {MODEL_DEPLOYMENT!r}.")
        try:
            application = applications.of(planned.plan, Origin(revision.id), replicas, entry)
            start(name, application, {**entry, "route_prefix": None} if is_canary(name) else entry)
        except Exception as error:
            raise RequestError(f"Serve refuses it: {status.reason(str(error))}") from None

    def delete(self, name: str) -> None:
        ray_private.start_deleting(name)


def start(name: str, application: serve.Application, entry: Mapping[str, Any]) -> None:
    """`serve.run`, without the wait."""
    target = serve.RunTarget(
        application,
        name,
        route_prefix=entry.get("route_prefix"),
        external_scaler_enabled=entry.get("external_scaler_enabled", False),
    )
    serve.run_many(
        [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )


def _planned(args: dict[str, Any], version: str | None) -> Planned | RequestError:
    logs.start()
    try:
        plan = applications.planned(args, version)
    except Exception as error:
        kind = ModelNotFound if isinstance(error, Missing) else RequestError
        return kind(secrets.for_caller(reason(error)))
    return Planned(plan.version if isinstance(plan, Plan) else None, plan)


# With max_calls=1 the process exits after each plan, which frees its memory and its cache locks.
_PLANNED: Any = ray.remote(max_calls=1, max_retries=2, enable_task_events=False)(_planned)  # pyright: ignore
