"""A model's plan becomes its Serve application."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import ray
from ray import serve

from ...configs import LoadError, ModelArgs
from ...handlers import secrets
from ...handlers.errors import reason
from ...handlers.planning import collection, planner
from ...handlers.planning.plan import Plan
from ..cluster import admission, autoscaling, keys, ray_private, resources, serve_config
from ..cluster.model_info import MODEL_DEPLOYMENT, ModelInfo, Origin, salvaged
from ..jobs import RayJobs
from ..replica import pins
from ..replica.app import ModelReplica
from . import as_typed

COMMON_OPTIONS: dict[str, Any] = {
    # Ray's default of 5 would starve batches. rehost applies `max_queue` itself.
    "max_ongoing_requests": 1_000_000,
    "graceful_shutdown_wait_loop_s": 0.5,
    # An update starts the new replicas before it stops the old ones.
    "max_surge_percent": 100,
    # At INFO, Serve formats each request's access log line even though it then discards it.
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
}
# A streamed reply may go on for longer than `timeout_s`. An idle replica stops at once.
DRAIN_S = 600


def from_file(args: Mapping[str, Any]) -> serve.Application:
    """Build the application for an entry of the Serve config.

    This never raises, since Serve would then stop the serving version. The new replica raises the
    error instead.
    """
    origin, running = Origin(args_digest=serve_config.digest(args)), 0
    try:
        running, is_overridden = _current(origin)
        # Do not plan it: the replica only waits until control restores the later deploy.
        if is_overridden:
            raise LoadError("A later deploy overrides this entry of the Serve config.")
        return of(planned(as_typed.restored(args)), origin, running, {})
    except Exception as error:
        refusal = LoadError(secrets.for_caller(reason(error)))
    kept = salvaged(args)
    # Keep the current number of replicas, or Serve would scale the serving version.
    kept = kept.model_copy(update={"replicas": running} if running else {})
    deployment = _deployment(kept, ModelInfo.of(kept), origin, {"num_cpus": 0})
    # Two tries, since Serve counts a late failure of the previous version as one of them.
    return deployment.options(max_constructor_retry_count=2).bind(refusal, origin)


def planned(args: Mapping[str, Any], version: str | None = None) -> Plan | ModelArgs:
    """Plan the model now, since its archive affects the resources that a replica must request."""
    if ray.is_initialized():
        keys.learn()
    given = ModelArgs.parse(args).anchored(ray_private.launch_folder())
    planner.hide_secrets(given)
    if given.multi_model:  # Each archive is planned when it is first called.
        collection.first(given)
        return given
    pins.drop_deleted()  # Planning may need the room that deleted models hold in the cache.
    return planner.plan(given, version).plan


def of(
    plan: Plan | ModelArgs, origin: Origin, running: int, entry: Mapping[str, Any]
) -> serve.Application:
    """Build the application for a plan.

    `running` is the current number of replicas. See `with_options` for `entry`.
    """
    jobs = None
    if isinstance(plan, ModelArgs):
        args, info, actor = plan, ModelInfo.of(plan), resources.wanted(plan)
    else:
        args = ModelArgs.parse(plan.settings)
        actor = resources.wanted(args)
        # The model's resources go to each job's workers, not to the replica.
        if plan.recipe.runs_jobs:
            args, jobs = args.model_copy(update={"replicas": 1, "gpus": 0}), RayJobs
            actor = resources.wanted(ModelArgs(source=args.source))
        info, origin = ModelInfo.of(args, plan), replace(origin, version=plan.version)
    deployment = with_options(_deployment(args, info, origin, actor, running), entry)
    return deployment.bind(plan, origin, info, jobs)


def with_options(deployment: Any, entry: Mapping[str, Any]) -> Any:
    """Applies an entry's `deployments` and `runtime_env`, which Serve does only for its config."""
    given = [each for each in entry.get("deployments") or [] if each["name"] == deployment.name]
    # Do not override `user_config`, which records the revision that the deployment runs.
    options = {k: v for each in given for k, v in each.items() if k not in ("name", "user_config")}
    actor = dict(options.get("ray_actor_options", deployment.ray_actor_options))
    shared, own = entry.get("runtime_env") or {}, actor.get("runtime_env") or {}
    if shared or own:
        variables = shared.get("env_vars", {}) | own.get("env_vars", {})
        actor["runtime_env"] = shared | own | {"env_vars": variables}
    return deployment.options(**options | {"ray_actor_options": actor})


def _current(origin: Origin) -> tuple[int, bool]:
    """Return the entry's number of running replicas, and whether a later deploy overrides it.

    A builder is not told its application's name, so the entry is found by its `args`.
    """
    config = ray_private.applied_config() if ray.is_initialized() else {}
    names = [
        name
        for name, entry in serve_config.models(config).items()
        if serve_config.digest(entry.get("args", {})) == origin.args_digest
    ]
    metadata = ray_private.replica_metadata() if names else {}
    running = max((len(metadata.get(name, ())) for name in names), default=0)
    ingress = serve_config.ingress(config)
    return running, bool(running and ingress and admission.are_overridden(ingress, names))


def _deployment(
    args: ModelArgs, info: ModelInfo, origin: Origin, actor: dict[str, Any], running: int = 0
) -> Any:
    return serve.deployment(
        name=MODEL_DEPLOYMENT,
        user_config=info.as_user_config() | {"origin": asdict(origin)},
        ray_actor_options=actor,
        health_check_period_s=2,
        graceful_shutdown_timeout_s=max(args.timeout_s + 5, DRAIN_S),
        **autoscaling.options(args.replicas, autoscaling.by_real_requests, running),
        **COMMON_OPTIONS,
    )(ModelReplica)
