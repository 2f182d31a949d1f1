"""Finds where two replies differ, for `rehost replay` and for an endpoint's shadow."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from .codecs import arrays, media, text
from .errors import RequestError

STATUS, CONTENT_TYPE = "status", "content type"
# With these statuses a server says that the model did not answer.
_UNANSWERED = (0, 429, 502, 503, 504)
# Between these sizes the tolerance is absolute. Outside them it is in proportion to the number.
_SMALL, _LARGE = 0.1, 100
# A number with a zero in front, such as 007, is a label.
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)


class _Text(str):
    """Plain text. It never equals a JSON string, because `_equal` also compares types."""


_ABSENT = _Text("(absent)")


class Reply(Protocol):
    @property
    def status(self) -> int: ...

    @property
    def content_type(self) -> str | None: ...

    @property
    def body(self) -> bytes: ...


@dataclass(frozen=True)
class Difference:
    path: str
    expected: Any
    found: Any
    field: str  # the path, with row indices left out


@dataclass(frozen=True)
class Comparison:
    tolerance: float = 1e-4
    ignored: Sequence[str] = ()

    def __call__(self, expected: Reply, found: Reply) -> list[Difference]:
        if expected.status != found.status or found.status in _UNANSWERED:
            reason = "" if found.status == 200 else found.body[:400].decode(errors="replace")
            outcome = " ".join([str(found.status or "no reply"), *reason.split()])
            return [Difference(STATUS, expected.status, outcome, STATUS)]
        if expected.status >= 400:  # Each server words its errors in its own way.
            return []
        kind = media.essence(found.content_type)
        if expected.content_type and media.essence(expected.content_type) != kind:
            return [
                Difference(CONTENT_TYPE, expected.content_type, found.content_type, CONTENT_TYPE)
            ]
        if expected.body == found.body:
            return []
        wanted, given = _value(expected.body, kind), _value(found.body, kind)
        if not expected.content_type and isinstance(wanted, _Text) and wanted == given:
            return []  # A recording with no type may mean the text or the JSON string.
        differences = self._between(wanted, given, "$", "$")
        return [each for each in differences if not self._is_ignored(each)]

    def _between(
        self, expected: Any, found: Any, path: str, field: str, least: float = 0
    ) -> Iterator[Difference]:
        if isinstance(expected, dict) and isinstance(found, dict):
            for key in expected | found:
                values = expected.get(key, _ABSENT), found.get(key, _ABSENT)
                yield from self._between(*values, f"{path}.{key}", f"{field}.{key}")
        elif isinstance(expected, list) and isinstance(found, list):
            if len(expected) != len(found):
                yield Difference(f"{path}.length", len(expected), len(found), f"{field}.length")
            has_columns, least = len(set(map(type, expected))) > 1, _least_size(expected)
            for index, pair in enumerate(zip(expected, found, strict=False)):
                column = index if has_columns else ""
                yield from self._between(*pair, f"{path}[{index}]", f"{field}[{column}]", least)
        elif not self._equal(expected, found, least):
            yield Difference(path, expected, found, field)

    def _equal(self, expected: Any, found: Any, least: float) -> bool:
        kinds = {type(expected), type(found)}
        if float not in kinds or not kinds <= {int, float}:
            return len(kinds) == 1 and expected == found
        with suppress(OverflowError):
            if math.isnan(expected) and math.isnan(found):
                return True
            size = max(abs(expected), abs(found), least)
            absolute = self.tolerance * min(size / _SMALL, 1)
            # An integer is a count or an id, so it gets no relative tolerance.
            relative = 0 if int in kinds else self.tolerance / _LARGE
            return math.isclose(expected, found, rel_tol=relative, abs_tol=absolute)
        return False

    def _is_ignored(self, difference: Difference) -> bool:
        return any(
            path == ignored or path.startswith((f"{ignored}.", f"{ignored}["))
            for ignored in self.ignored
            for path in (difference.path, difference.field)
        )


def _least_size(values: list[Any]) -> float:
    """Return the smallest magnitude to use when scaling the tolerance for a list's numbers.

    Small numbers share the rounding error of the list's largest one. That error is greater where
    signs differ, as in an embedding, since large terms then cancel.
    """
    numbers = [each for each in values if type(each) is float and math.isfinite(each)] or [0]
    return min(max(map(abs, numbers)), 1) * (1e-2 if min(numbers) < 0 else 2e-4)


def _value(body: bytes, kind: str) -> Any:
    """The body's values. Scripts often send JSON under another type, so it is always tried."""
    with suppress(ValueError, RequestError, csv.Error, RecursionError):
        if kind == media.NPY:
            return arrays.from_npy(body).tolist()
        if kind == media.CSV:
            rows = csv.reader(io.StringIO(text.decode(body).rstrip("\r\n"), newline=""))
            return [list(map(_cell, row)) for row in rows]
        if re.search(r"json-?lines|jsonl|ndjson", kind):
            return [json.loads(line) for line in body.splitlines() if line.strip()]
        return json.loads(body)
    with suppress(UnicodeError):
        return _Text(body.decode())
    return body


def _cell(cell: str) -> Any:
    if not _NUMBER.fullmatch(cell.strip()):
        return cell
    return float(cell) if re.search("[.eE]", cell) else int(cell)
