"""Helpers for stand-ins that implement only part of an API. Using the rest raises a clear error."""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn


class Partial:
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        refuse(type(self).__name__, name)


def refuse(owner: str, name: str) -> NoReturn:
    raise AttributeError(f"rehost does not support {owner}.{name}. Change the code that uses it.")


def modules(package: str, content: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Build the module table for `imports.stand_in`. A `property` member is computed on access."""
    table = {}
    for name, members in content.items():
        plain = {key: value for key, value in members.items() if not isinstance(value, property)}
        late = partial(_computed, f"{package}.{name}", members)
        table[f"{package}.{name}"] = {**plain, "__getattr__": late, "__all__": list(members)}
    return table


def _computed(module: str, members: dict[str, Any], name: str) -> Any:
    return members[name].fget(None) if name in members else refuse(module, name)
