"""Searches the objects of a script for its models."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

_MAX_DEPTH, _MAX_VALUES = 8, 20_000
_MAX_MEMBERS = 100  # A longer container is taken to hold data, not models.
# Objects from these modules refer to the whole process, or hold a compiled model.
_NOT_SEARCHED = ("rehost.", "logging", "torch._dynamo", "torch.jit")


def walk(roots: Iterable[Any], is_model: Callable[[Any], bool]) -> None:
    """Calls `is_model` once for each object, breadth first, and searches those that are not."""
    upcoming, seen = deque((root, 0) for root in roots), {}
    while upcoming and len(seen) < _MAX_VALUES:
        value, depth = upcoming.popleft()
        if id(value) in seen or issubclass(type(value), (str, int, float, type, ModuleType)):
            continue
        seen[id(value)] = value  # The reference keeps Python from reusing the id.
        if not is_model(value) and depth < _MAX_DEPTH:
            upcoming.extend((member, depth + 1) for member in _members(value))


def _members(value: Any) -> list[Any]:
    """Lists the members without running user code, since a property may load something."""
    kind = type(value)
    if kind is MethodType:
        return [value.__self__]
    if kind is FunctionType or str(kind.__module__).startswith(_NOT_SEARCHED):
        return []
    found = []
    for container in (dict, list, tuple):
        if issubclass(kind, container) and container.__len__(value) < _MAX_MEMBERS:
            found += dict.values(value) if container is dict else container.__iter__(value)
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return found
    return [*found, *attributes.values()] if isinstance(attributes, Mapping) else found
