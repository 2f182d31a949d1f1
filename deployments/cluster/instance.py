"""A Ray cluster of this process's own, which can finish its requests before it stops."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ServeDeploySchema

from ...configs import ConfigError, LoadError
from . import ray_private
from .model_info import MODEL_DEPLOYMENT


def validated(config: Mapping[str, Any]) -> ServeDeploySchema:
    try:
        return ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        # Without the values, among which are those of `env`.
        problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
        raise ConfigError(f"Ray Serve refuses the config. {'; '.join(problems)}") from None


@contextmanager
def running(config: ServeDeploySchema) -> Iterator[None]:
    ray.init(address="local", namespace="serve")
    try:
        _deploy(config)
        yield
        serve.shutdown()
    finally:
        ray.shutdown()


def _deploy(config: ServeDeploySchema) -> None:
    try:
        ray_private.deploy(config)
    except (RayError, RayServeException, TimeoutError) as error:
        raise LoadError(
            f"Ray Serve did not start ({type(error).__name__}); its log is above. On a busy "
            "machine, raise RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S under `controller_options`."
        ) from None


def drain() -> None:
    """Deleting an application waits for its requests, which shutting Serve down does not."""
    applications = serve.status().applications
    models = {name for name, each in applications.items() if MODEL_DEPLOYMENT in each.deployments}
    # The ingress first, since it may hold requests that have yet to reach a model.
    ray_private.delete(applications.keys() - models)
    ray_private.delete(models)
