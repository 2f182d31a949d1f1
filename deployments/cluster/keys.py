"""Shares the settings of the ingress's `keys`, but never their values, across the cluster.

Control publishes them before it lets any model load. They outlast control, so they also protect a
replica that starts while control is down, or after a failed update of the ingress.
"""

from collections.abc import Mapping

from pydantic import TypeAdapter

from ...configs.keys import Key
from ...configs.model import withhold
from . import ray_private

_ENTRY = "keys"
_KEYS = TypeAdapter(dict[str, Key])


def publish(keys: Mapping[str, Key]) -> None:
    withhold(each.from_env for each in keys.values())
    ray_private.remember(_ENTRY, _KEYS.dump_json(dict(keys)).decode())


def learn() -> dict[str, Key]:
    """Return the published keys, and hide their variables from model code. This call blocks."""
    keys = _KEYS.validate_json(ray_private.recall(_ENTRY) or "{}")
    withhold(each.from_env for each in keys.values())
    return keys
