"""A model's plan becomes its Serve application."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray import serve

from ...configs import LoadError, ModelArgs
from ...handlers import secrets
from ...handlers.errors import reason
from ...handlers.planning import collection, planner
from ..cluster import autoscaling, ray_private, resources
from ..cluster.model_info import MODEL_DEPLOYMENT, ModelInfo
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
    # At INFO, Serve builds each request's access line before it drops it.
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
}
# A streamed reply may go on for longer than `timeout_s`. An idle replica stops at once.
DRAIN_S = 600


def model(args: Mapping[str, Any]) -> serve.Application:
    return of(ModelArgs.parse(as_typed.restored(args)).anchored(ray_private.launch_folder()))


def of(given: ModelArgs) -> serve.Application:
    """Resources must be known before a replica starts, and the archive has a say in them."""
    planner.hide_secrets(given)
    if given.multi_model:  # Each archive is planned when it is first called.
        collection.first(given)
        return _deployment(given, ModelInfo.of(given), resources.wanted(given)).bind(given)
    pins.drop_deleted()  # Planning may need the room that deleted models hold in the cache.
    planned = planner.plan(given)
    plan, settings, actor = planned.plan, planned.args, resources.wanted(planned.args)
    if plan.recipe.runs_jobs:  # The resources are for each job's workers.
        settings = settings.model_copy(update={"replicas": 1, "gpus": 0})
        actor = resources.wanted(ModelArgs(source=given.source))
    deployment = _deployment(settings, ModelInfo.of(settings, plan), actor)
    return deployment.bind(plan, RayJobs if plan.recipe.runs_jobs else None, os.urandom(8).hex())


def refused(args: Mapping[str, Any], error: Exception) -> serve.Application:
    """Fails as a replica, since a builder that raises makes Serve stop the version that serves."""
    kept = ModelArgs(source=str(args.get("source") or "?"))
    with suppress(LoadError):  # Fewer replicas would scale that version down.
        kept = kept.with_defaults({"replicas": args.get("replicas", 1)})
    # Two tries, since Serve counts a late failure of the previous version as one of them.
    deployment = _deployment(kept, ModelInfo.of(kept), {"num_cpus": 0})
    return deployment.options(max_constructor_retry_count=2).bind(
        LoadError(secrets.for_caller(reason(error)))
    )


def _deployment(args: ModelArgs, info: ModelInfo, actor: dict[str, Any]) -> Any:
    return serve.deployment(
        name=MODEL_DEPLOYMENT,
        user_config=info.as_user_config(),
        ray_actor_options=actor,
        health_check_period_s=2,
        graceful_shutdown_timeout_s=max(args.timeout_s + 5, DRAIN_S),
        **autoscaling.options(args.replicas, autoscaling.by_real_requests),
        **COMMON_OPTIONS,
    )(ModelReplica)
