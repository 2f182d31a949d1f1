"""Validated `args` become Serve applications."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray import serve

from ..configs import IngressArgs, LoadError, ModelArgs
from ..configs.model import anchor
from ..handlers import launch, planning, secrets
from ..handlers.errors import reason
from ..sources import environment
from . import logs, ray_private, resources, scaling
from .card import MODEL_DEPLOYMENT, Card
from .gateway import Ingress
from .replica import ModelReplica

_COMMON: dict[str, Any] = {
    # Ray's default of 5 would starve batches. rehost applies `max_queue` itself.
    "max_ongoing_requests": 1_000_000,
    "graceful_shutdown_wait_loop_s": 0.5,
    # An update starts the new replicas before it stops the old ones.
    "max_surge_percent": 100,
    # At INFO, Serve builds each request's access line before it drops it.
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
}
# A streamed reply may go on for longer than `timeout_s`. An idle replica stops at once.
_DRAIN_S = 600


def model(args: Mapping[str, Any]) -> serve.Application:
    logs.start()
    try:
        return planned_model(args)
    except Exception as error:
        return _refused(args, error)


def planned_model(args: Mapping[str, Any]) -> serve.Application:
    """Resources and packages must be known before a replica starts, and the archive has a say."""
    settings = ModelArgs.parse(args).anchored(ray_private.launch_folder())
    secrets.register(settings.secrets(), settings.private_values())
    plan = planning.plan(settings)
    chosen, actor = plan.args, resources.wanted(plan.args)
    if plan.facts.get("runs_jobs"):  # The resources are for each job's workers.
        chosen, actor = chosen.model_copy(update={"replicas": 1, "gpus": 0}), {"num_cpus": 0}
    if plan.pins.unmet:
        environment.python_for(plan.pins, plan.archive.env)
        command, variables = shlex.join(launch.COMMAND), launch.variables(settings)
        actor = actor | {"runtime_env": {"py_executable": command, "env_vars": variables}}
    return _deployment(chosen, plan.contract.name, ray_actor_options=actor).bind(settings)


def _refused(args: Mapping[str, Any], error: Exception) -> serve.Application:
    """Fails as a replica, since a builder that raises makes Serve stop the version that serves."""
    kept = ModelArgs(source=str(args.get("source") or "?"))
    with suppress(LoadError):  # Fewer replicas would scale that version down.
        kept = kept.with_defaults({"replicas": args.get("replicas", 1)})
    # Two tries, since Serve counts a late failure of the previous version as one of them.
    options = {"ray_actor_options": {"num_cpus": 0}, "max_constructor_retry_count": 2}
    return _deployment(kept, None, **options).bind(LoadError(secrets.for_caller(reason(error))))


def _deployment(args: ModelArgs, contract: str | None, **options: Any) -> Any:
    return serve.deployment(
        name=MODEL_DEPLOYMENT,
        user_config=Card.of(args, contract).as_user_config(),
        health_check_period_s=2,
        graceful_shutdown_timeout_s=max(args.timeout_s + 5, _DRAIN_S),
        **scaling.options(args.replicas, scaling.by_real_requests),
        **_COMMON,
        **options,
    )(ModelReplica)


def ingress(args: Mapping[str, Any]) -> serve.Application:
    settings = IngressArgs.parse(args)
    deployment = serve.deployment(
        name="ingress",
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=_DRAIN_S,
        **scaling.options(settings.replicas),
        **_COMMON,
    )(Ingress)
    folder = ray_private.launch_folder()
    return deployment.bind([anchor(prefix, folder) for prefix in settings.allow_sources])
