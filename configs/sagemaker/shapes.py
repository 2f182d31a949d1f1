"""Checks a request against botocore's model of its AWS service."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import botocore.session
import regex
from botocore.model import ServiceModel

_TYPES: dict[str, tuple[type, ...]] = {
    "structure": (dict,),
    "map": (dict,),
    "list": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "long": (int,),
    "float": (int, float),
    "double": (int, float),
    "timestamp": (int, float),
}
_MATCH_S = 0.1  # A few of botocore's patterns backtrack without end on some inputs.


@cache
def service_model(service: str) -> ServiceModel:
    return botocore.session.get_session().get_service_model(service)


def input_shape(service: str, operation: str) -> Any:
    return service_model(service).operation_model(operation).input_shape


def output_fields(service: str, operation: str) -> list[str]:
    shape: Any = service_model(service).operation_model(operation).output_shape
    return list(shape.members) if shape else []


def problems(shape: Any, value: Any, path: str = "") -> Iterator[str]:
    """Yield a message for each way in which `value` violates `shape`.

    botocore's own validator does not check patterns, enums or upper limits. No message includes a
    value, since an environment variable may be secret.
    """
    kind = shape.type_name
    if not _is_of_type(value, kind):
        yield _failed(path, f"be of the type {kind}")
    elif limit := _broken_limit(shape, value):
        yield _failed(path, limit)
    elif kind == "structure":
        yield from _of_members(shape, value, f"{path}." if path else "")
    elif kind == "list":
        for number, each in enumerate(value, 1):
            yield from problems(shape.member, each, f"{path}.{number}")
    elif kind == "map":
        for key, each in value.items():
            yield from problems(shape.key, key, f"{path}.key")
            yield from problems(shape.value, each, f"{path}.{key[:100]}")


def _is_of_type(value: Any, kind: str) -> bool:
    return type(value) in _TYPES[kind] and (type(value) is not float or math.isfinite(value))


def _of_members(shape: Any, value: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name in shape.required_members:
        if value.get(name) is None:
            yield _failed(prefix + name, "not be null")
    for name, each in value.items():
        if name not in shape.members:
            yield f"rehost does not know the field {prefix + name[:100]!r}"
        elif each is not None:
            yield from problems(shape.members[name], each, prefix + name)


def _broken_limit(shape: Any, value: Any) -> str | None:
    limits = shape.metadata
    size, word = (
        (len(value), "length") if isinstance(value, str | list | dict) else (value, "value")
    )
    if size < limits.get("min", size):
        return f"have {word} greater than or equal to {limits['min']}"
    if size > limits.get("max", size):
        return f"have {word} less than or equal to {limits['max']}"
    if (allowed := limits.get("enum")) and value not in allowed:
        return f"satisfy enum value set: [{', '.join(allowed)}]"
    if (pattern := limits.get("pattern")) and not _matches(pattern, str(value)):
        return f"satisfy regular expression pattern: {pattern}"
    return None


@cache
def compiled(pattern: str) -> "regex.Pattern[str]":
    """Compile a pattern that is written in Java's syntax.

    `re` lacks Java's Unicode character classes, and Java writes a character above U+FFFF as a pair
    of escapes, as JSON does.
    """
    pair = r"\\uD[89AB]\w\w\\uD[C-F]\w\w"
    return regex.compile(regex.sub(pair, lambda found: json.loads(f'"{found[0]}"'), pattern))


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(compiled(pattern).fullmatch(text, timeout=_MATCH_S))
    except TimeoutError:
        return False


def _failed(path: str, constraint: str) -> str:
    return f"Value at {path!r} failed to satisfy constraint: Member must {constraint}"
