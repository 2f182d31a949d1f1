"""A mapping of the YAML that checks its values and remembers which keys were never read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, TypeVar, cast

from ..errors import ConfigError

T = TypeVar("T")

_QUANTITY_UNITS = {"m": 1e-3, "": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_QUANTITY_UNITS.update({"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40})
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = r"(\d*\.?\d+)(ns|us|µs|ms|s|m|h)"
_KINDS = {
    str: "text",
    int: "a whole number",
    dict: "a mapping",
    list: "a list",
    float: "a number",
    bool: "true or false",
}


class Section:
    def __init__(self, values: Any, file: str, path: str = "") -> None:
        self._file, self._path = file, path
        if not isinstance(values, dict):
            raise self.error("", "must be a mapping")
        self._values = {key: value for key, value in values.items() if value is not None}
        self._read: set[str] = set()
        self._children: list[Section] = []

    def __contains__(self, key: str) -> bool:
        return key in self._values

    @property
    def values(self) -> dict[str, Any]:
        return self._values

    def holds(self, key: str, kind: type) -> bool:
        return isinstance(self._values.get(key), kind)

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(
            f"{self._file}: {(self._path + key).rstrip('.') or 'an entry'} {problem}."
        )

    def get(self, key: str, kind: type[T]) -> T | None:
        self._read.add(key)
        value: Any = self._values.get(key)
        if value is None or type(value) is kind or (kind is float and type(value) is int):
            return cast("T | None", value)
        raise self.error(key, f"must be {_KINDS[kind]}")

    def skip(self, key: str) -> None:
        self._read.add(key)

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise self.error(key, "is required")
        return value

    def count(self, key: str, least: int = 1) -> int | None:
        value = self.get(key, int)
        if value is not None and value < least:
            raise self.error(key, f"must be at least {least}")
        return value

    def section(self, key: str) -> Section:
        self._children.append(Section(self.get(key, dict) or {}, self._file, f"{self._path}{key}."))
        return self._children[-1]

    def sections(self, key: str) -> list[Section]:
        found = [
            Section(each, self._file, f"{self._path}{key}.") for each in self.get(key, list) or []
        ]
        self._children += found
        return found

    def quantity(self, key: str) -> float | None:
        """A Kubernetes quantity such as 200m or 2Gi."""
        self._read.add(key)
        if key not in self:
            return None
        found = re.fullmatch(r"(\d*\.?\d+)\s*([A-Za-z]*)", str(self._values[key]))
        if not found or found[2] not in _QUANTITY_UNITS:
            raise self.error(key, "must be a quantity such as 200m, 1.5 or 2Gi")
        return float(found[1]) * _QUANTITY_UNITS[found[2]]

    def seconds(self, key: str) -> float | None:
        """A Go duration such as 50ms or 1m30s."""
        self._read.add(key)
        if key not in self:
            return None
        text = str(self._values[key])
        if text != "0" and not re.fullmatch(f"(?:{_DURATION_PART})+", text):
            raise self.error(key, "must be a duration such as 50ms or 1m30s")
        return sum(
            float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text)
        )

    def unread(self) -> Iterator[str]:
        yield from (f"{self._path}{key}" for key in self._values if key not in self._read)
        for child in self._children:
            yield from child.unread()
