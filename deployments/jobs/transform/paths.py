"""The JSONPath of SageMaker's filters, whose slices and lists of keys are not the standard's."""

import re
from typing import Any

from ....configs import ConfigError

_NAME = r"""'[^']*'|"[^"]*\""""
_STEP = re.compile(rf"\.([^.\[\]\s]+)|\.?\[((?:{_NAME}|[^\]'\"])+)\]")
_RANGE = re.compile(r"(-?\d+)|(-?\d+)?\s*:\s*(-?\d+)?")

Selector = str | int | tuple[int | None, int | None]
_ALL: list[Selector] = []


class JsonPath:
    def __init__(self, text: str) -> None:
        self.text, self._steps = text, list[list[Selector]]()
        text, at = text.strip(), 1
        while text.startswith("$") and (step := _STEP.match(text, at)):
            self._steps.append(self._selectors(step[1], step[2]))
            at = step.end()
        if text[:1] != "$" or at < len(text):
            raise self._unsupported()

    @property
    def has_slice_with_end(self) -> bool:
        return any(isinstance(s, tuple) and s[1] is not None for step in self._steps for s in step)

    def __call__(self, value: Any) -> Any:
        """Apply the path. Raises `LookupError` if the value does not fit it."""
        return self._select(value, self._steps)

    def _select(self, value: Any, steps: list[list[Selector]]) -> Any:
        if not steps:
            return value
        step, rest = steps[0], steps[1:]
        keys = self._keys(value, step)
        if len(step) == 1 and not isinstance(step[0], tuple):
            return self._select(value[keys[0]], rest)
        if step and isinstance(value, dict):  # Several keys make a smaller object.
            return {key: self._select(value[key], rest) for key in keys}
        return [self._select(value[key], rest) for key in keys]

    def _keys(self, value: Any, step: list[Selector]) -> list[Any]:
        if isinstance(value, dict):
            for key in step:
                if key not in value:
                    raise LookupError(f"{self.text} asks for {key!r}, which the record lacks")
            return step or list(value)
        if not isinstance(value, list):
            raise LookupError(f"{self.text} goes into a value that has no parts")
        places, found = range(len(value)), []
        for selector in step or [(None, None)]:
            try:
                first, last = selector if isinstance(selector, tuple) else (selector, selector)
                # According to SageMaker's guide, a slice includes its end.
                begin = 0 if first is None else places[int(first)]
                found += places[begin : None if last is None else places[int(last)] + 1]
            except (IndexError, ValueError):
                raise LookupError(f"{self.text} does not fit a list of {len(value)}") from None
        return found

    def _selectors(self, name: str | None, listed: str | None) -> list[Selector]:
        if (name or listed or "").strip() == "*":
            return _ALL
        if name:
            return [name]
        parts = [part.strip() for part in re.findall(rf"(?:{_NAME}|[^,])+", listed or "")]
        if parts and all(re.fullmatch(_NAME, part) for part in parts):
            return [part[1:-1] for part in parts]
        ranges = list(filter(None, map(_RANGE.fullmatch, parts)))
        if not parts or len(ranges) < len(parts):
            raise self._unsupported()
        return [
            int(each[1]) if each[1] else (_number(each[2]), _number(each[3])) for each in ranges
        ]

    def _unsupported(self) -> ConfigError:
        return ConfigError(
            f"{self.text!r} is no filter. It starts with $, and goes on with any of .name, *, "
            "['a','b'], [1,3,-1] and [start:end]."
        )


def _number(text: str | None) -> int | None:
    return int(text) if text else None
