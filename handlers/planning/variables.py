"""Tells rehost's own settings from the variables that may be secret."""

from collections.abc import Mapping
from typing import Any

from .. import secrets
from .detection import registry


def private(env: Mapping[str, Any]) -> dict[str, str]:
    public = registry.conventions().public_variables
    return {k: v for k, v in env.items() if v and isinstance(v, str) and k not in public}


def hidden(env: Mapping[str, Any]) -> dict[str, Any]:
    """`env` with its values marked, so that they are neither shown nor written to a config."""
    values = private(env)
    secrets.register(values.values())
    return {**env, **{name: {"hidden": value} for name, value in values.items()}}
