"""A graceful stop: requests in flight finish, while new callers get 503.

Serve cannot do this itself. Shutting it down kills the proxy first, and deleting an application
removes its route, so that callers get 404. So the replicas stay up, and refuse new requests.
"""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from ray.serve.exceptions import DeploymentUnavailableError

from ...handlers.errors import Unavailable
from . import ray_private
from .model_info import MODEL_DEPLOYMENT
from .serve_config import INGRESS_DEPLOYMENT

# These deployments have a `Gate`, and a method `refuse_new_requests` that closes it.
_GATED = {INGRESS_DEPLOYMENT, MODEL_DEPLOYMENT}
_POLL_S, _ANSWER_S = 0.2, 5
# The proxy may still hold the end of a reply that its replica has finished sending.
_LAST_BYTES_S = 2


class Gate:
    """Counts a replica's HTTP requests in flight, and refuses new ones once it is closed."""

    def __init__(self) -> None:
        self._is_closed = False
        self._in_flight: set[asyncio.Task[Any]] = set()

    def admit(self) -> None:
        """Count a request, or refuse it if the gate is closed.

        Call this in the request's own task, which ends once it has sent the whole reply.
        """
        if self._is_closed:
            raise Unavailable("The server is stopping. Try again when it is back.")
        task = asyncio.current_task()
        assert task
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)

    def close(self) -> int:
        """Close the gate, and return the number of requests that are still in flight."""
        self._is_closed = True
        return len(self._in_flight)


async def finish_requests() -> None:
    """Close every replica's gate, and return when Serve can shut down without losing a request."""
    began = time.monotonic()
    # Each round asks again, since a replica that was loading starts with an open gate.
    while any(await _ask_all(time.monotonic() - began)):
        await asyncio.sleep(_POLL_S)
    # Serve lists no deployments while a builder runs, and a user's own deployments have no gate.
    # Deleting such an application waits for its requests.
    applications = ray_private.applications()
    ungated = [
        name for name, each in applications.items() if not each["deployments"].keys() & _GATED
    ]
    await asyncio.to_thread(ray_private.delete, ungated)
    await asyncio.sleep(_LAST_BYTES_S)


async def _ask_all(waited_s: float) -> list[bool]:
    return await asyncio.gather(
        *[
            _is_busy(name, deployment)
            for name, application in ray_private.applications().items()
            for deployment in application["deployments"].values()
            if deployment["name"] in _GATED
            and waited_s < deployment["deployment_config"]["graceful_shutdown_timeout_s"]
        ]
    )


async def _is_busy(application: str, deployment: Mapping[str, Any]) -> bool:
    states = {replica["state"] for replica in deployment["replicas"]}
    counts = []
    if "RUNNING" in states:
        asking = ray_private.handle(application, deployment["name"]).broadcast(
            "refuse_new_requests"
        )
        try:
            counts = await asking.results_async(timeout_s=_ANSWER_S, return_exceptions=True)
        except (TimeoutError, DeploymentUnavailableError):
            return True  # Ask again later: the replica will answer, or Serve will list it as lost.
    # A replica that an update has replaced stops by itself, once its requests are answered.
    # One that has died gives an exception in place of a count.
    return "STOPPING" in states or any(isinstance(count, int) and count > 0 for count in counts)
