"""Keeps a deployed model's files in its node's cache, also while the model has no replica."""

import os

from ray import serve
from ray.serve.schema import ApplicationStatus

from ...sources import cache

# Ray gives its workers the raylet's process id in this variable. A pin lasts as long as the raylet.
_RAYLET_VARIABLE = "RAY_RAYLET_PID"


def keep(name: str) -> None:
    """Pins what this replica has fetched and installed."""
    cache.pin(name, int(os.environ[_RAYLET_VARIABLE]))


def drop_deleted() -> None:
    """Unpins deleted models. Call it before a load, since Serve tells no node of a deletion."""
    if raylet := os.environ.get(_RAYLET_VARIABLE):  # Ray does not set it for a driver.
        cache.unpin_all_but(_deployed, int(raylet))


def _deployed() -> list[str]:
    """List the applications that are not being deleted.

    The replicas of a model that is being deleted lock their own files until they end.
    """
    found = serve.status().applications
    return [name for name, each in found.items() if each.status != ApplicationStatus.DELETING]
