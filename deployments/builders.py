"""The functions that Serve calls with an application's `args`."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray import serve

from ..configs import Autoscaling, IngressArgs, LoadError
from .cluster import autoscaling, ray_private, resources, serve_config
from .control import applications, as_typed
from .control.app import Control
from .ingress.app import Ingress
from .telemetry import logs


def model(args: Mapping[str, Any]) -> serve.Application:
    logs.start()
    return applications.from_file(args)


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
    tries, built_at = 2 if isinstance(settings, LoadError) else 20, time.time()
    control: Any = serve.deployment(
        name=serve_config.CONTROL_DEPLOYMENT,
        # A store in a folder is on the head node.
        ray_actor_options={"num_cpus": 0, "resources": {ray_private.HEAD_NODE_RESOURCE: 0.001}},
        graceful_shutdown_timeout_s=10,
        health_check_period_s=2,
        max_constructor_retry_count=tries,
        **applications.COMMON_OPTIONS,
    )(Control)
    deployment: Any = serve.deployment(
        name=serve_config.INGRESS_DEPLOYMENT,
        ray_actor_options={"num_cpus": 0, **resources.apart(replicas, nodes)},
        health_check_period_s=2,
        graceful_shutdown_timeout_s=applications.DRAIN_S,
        max_constructor_retry_count=tries,
        **autoscaling.options(replicas),
        **applications.COMMON_OPTIONS,
    )(Ingress)
    return deployment.bind(settings, control.bind(settings, built_at), built_at)
