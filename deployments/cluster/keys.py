"""Tells the cluster's other processes of the ingress's `keys`: their settings, and no value.

Control publishes them before it lets any model load. They outlast control, so a replica that starts
while control is away, or after a failed update of the ingress, is guarded too.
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
    """The published keys, whose variables this process then keeps from models' code. It blocks."""
    keys = _KEYS.validate_json(ray_private.recall(_ENTRY) or "{}")
    withhold(each.from_env for each in keys.values())
    return keys
