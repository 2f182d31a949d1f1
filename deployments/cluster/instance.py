"""Runs a Ray cluster that this process owns, and lets requests finish before it stops."""

import asyncio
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
from . import ray_private, stopping


def validated(config: Mapping[str, Any]) -> ServeDeploySchema:
    try:
        return ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        # Leave the values out of the message, since they include those of `env`.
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
    """Finish the requests in flight, and shut Serve down."""

    async def stop() -> None:
        await stopping.finish_requests()
        # Use the same event loop, since Serve's handles may be bound to it.
        await serve.shutdown_async()

    asyncio.run(stop())
