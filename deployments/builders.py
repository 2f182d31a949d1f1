"""The functions that Serve calls with an application's `args`."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ray import serve

from ..configs import Autoscaling, IngressArgs, LoadError
from ..configs.keys import read_values
from .cluster import autoscaling, ray_private, resources, serve_config
from .control import applications, as_typed
from .telemetry import logs


def model(args: Mapping[str, Any]) -> serve.Application:
    logs.start()
    return applications.from_file(args)


def ingress(args: Mapping[str, Any]) -> serve.Application:
    settings: IngressArgs | LoadError
    try:
        settings = IngressArgs.parse(as_typed.restored(args)).anchored(ray_private.launch_folder())
        read_values(settings.keys)
    except LoadError as error:  # The new replica raises the error, so the running ingress stays up.
        settings = LoadError(str(error))
    replicas: int | Autoscaling = 2 if len(resources.live_nodes()) > 1 else 1
    with suppress(LoadError):
        replicas = IngressArgs.parse({"replicas": args.get("replicas", replicas)}).replicas
    return _ingress(settings, replicas, {})


def _ingress(
    settings: IngressArgs | LoadError, replicas: int | Autoscaling, entry: Mapping[str, Any]
) -> serve.Application:
    """Build the ingress's application.

    Control calls this again, with the application's config entry, to repair a failed update.
    """
    # Import lazily, since every model's builder and replica imports this module but needs neither.
    from .control.app import Control
    from .ingress.app import Ingress

    common = {
        "health_check_period_s": 2,
        "max_constructor_retry_count": 2 if isinstance(settings, LoadError) else 20,
        **applications.COMMON_OPTIONS,
    }
    control = serve.deployment(
        name=serve_config.CONTROL_DEPLOYMENT,
        # Control runs on the head node, since a store in a local folder is there.
        ray_actor_options={"num_cpus": 0, "resources": {ray_private.HEAD_NODE_RESOURCE: 0.001}},
        graceful_shutdown_timeout_s=10,
        **common,
    )(Control)
    front = serve.deployment(
        name=serve_config.INGRESS_DEPLOYMENT,
        ray_actor_options={"num_cpus": 0, **resources.apart(replicas, len(resources.live_nodes()))},
        graceful_shutdown_timeout_s=applications.DRAIN_S,
        **autoscaling.options(replicas),
        **common,
    )(Ingress)
    control, front = (applications.with_options(each, entry) for each in (control, front))
    built_at, rebuild = time.time(), partial(_ingress, settings, replicas)
    return front.bind(settings, control.bind(settings, built_at, rebuild), built_at)
