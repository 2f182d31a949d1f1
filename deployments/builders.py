"""The functions that Serve calls with an application's `args`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray import serve

from ..configs import Autoscaling, IngressArgs, LoadError
from .cluster import autoscaling, ray_private, resources
from .control import applications, as_typed
from .ingress.app import Ingress
from .telemetry import logs


def model(args: Mapping[str, Any]) -> serve.Application:
    logs.start()
    try:
        return applications.model(args)
    except Exception as error:
        return applications.refused(args, error)


def ingress(args: Mapping[str, Any]) -> serve.Application:
    settings: IngressArgs | LoadError
    nodes = len(resources.live_nodes())
    replicas: int | Autoscaling = 2 if nodes > 1 else 1
    try:
        settings = IngressArgs.parse(as_typed.restored(args)).anchored(ray_private.launch_folder())
    except LoadError as error:  # The replica raises it, and so the running ingress stays.
        settings = LoadError(str(error))
    with suppress(LoadError):
        replicas = IngressArgs.parse({"replicas": args.get("replicas", replicas)}).replicas
    deployment = serve.deployment(
        name="ingress",
        ray_actor_options={"num_cpus": 0, **resources.apart(replicas, nodes)},
        health_check_period_s=2,
        graceful_shutdown_timeout_s=applications.DRAIN_S,
        max_constructor_retry_count=2 if isinstance(settings, LoadError) else 20,
        **autoscaling.options(replicas),
        **applications.COMMON_OPTIONS,
    )(Ingress)
    return deployment.bind(settings)
