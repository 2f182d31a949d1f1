"""Validated `args` become Serve applications."""

import shlex
from collections.abc import Mapping
from typing import Any

from ray import serve

from ..configs import IngressArgs, LoadError, ModelArgs
from ..configs.model import anchor
from ..handlers import launch, planning, secrets
from ..sources import environment
from . import logs, ray_private, scaling
from .card import MODEL_DEPLOYMENT, Card
from .gateway import Ingress
from .replica import ModelReplica

_COMMON: dict[str, Any] = {
    # Ray's default of 5 would starve batches. rehost applies `max_queue` itself.
    "max_ongoing_requests": 1_000_000,
    "graceful_shutdown_wait_loop_s": 0.5,
    # An update starts the new replicas before it stops the old ones.
    "max_surge_percent": 100,
    "logging_config": {"enable_access_log": False},
}
_INGRESS_DRAIN_S = 600


def model(args: Mapping[str, Any]) -> serve.Application:
    logs.start()
    settings = ModelArgs.parse(args).anchored(ray_private.launch_folder())
    secrets.register(settings.secrets())
    actor: dict[str, Any] = {}
    try:
        # Resources and packages must be known before a replica starts, and the archive has a say.
        plan = planning.plan(settings)
        if plan.pins.unmet:
            environment.python_for(plan.pins, plan.archive.env)
            actor["runtime_env"] = {
                "py_executable": shlex.join(launch.COMMAND),
                "env_vars": launch.variables(settings),
            }
    except LoadError as error:
        raise LoadError(secrets.hidden(str(error))) from None
    chosen = plan.args
    deployment = serve.deployment(
        name=MODEL_DEPLOYMENT,
        ray_actor_options={
            "num_cpus": chosen.cpus or 0,
            "num_gpus": chosen.gpus_per_replica,
            **actor,
        },
        user_config=Card.of(chosen, plan.contract.name).as_user_config(),
        health_check_period_s=2,
        graceful_shutdown_timeout_s=chosen.timeout_s + 5,
        **scaling.options(chosen.replicas, scaling.by_real_requests),
        **_COMMON,
    )(ModelReplica)
    return deployment.bind(settings)


def ingress(args: Mapping[str, Any]) -> serve.Application:
    settings = IngressArgs.parse(args)
    deployment = serve.deployment(
        name="ingress",
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=_INGRESS_DRAIN_S,
        **scaling.options(settings.replicas),
        **_COMMON,
    )(Ingress)
    folder = ray_private.launch_folder()
    return deployment.bind([anchor(prefix, folder) for prefix in settings.allow_sources])
