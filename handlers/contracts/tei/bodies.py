"""Parses a request's JSON as strictly as TEI does. Like TEI, it ignores unknown keys."""

from __future__ import annotations

from typing import Any, Callable, List, Tuple, Union

import orjson

from ...codecs import media, text
from ...errors import BadRequest
from ...interface import Request
from .release import Release

Input = Union[str, Tuple[str, str], List[int]]  # a text, a pair of texts, or token ids


def read(request: Request, release: Release) -> Body:
    if not media.essence(request.content_type).endswith("+json"):
        media.require(request.content_type, [media.JSON])
    try:
        return Body(orjson.loads(text.decode(request.body, request.content_type)), release)
    except orjson.JSONDecodeError as error:
        raise BadRequest(f"Failed to parse the request body as JSON: {error}") from None


class Body:
    def __init__(self, given: Any, release: Release) -> None:
        if not isinstance(given, dict):
            raise _schema_error("expected an object")
        self._given, self._release = release.reads(given), release

    def part(self, name: str, is_required: bool) -> Body:
        found = self._get(name, "an object", lambda v: isinstance(v, dict), not is_required)
        return Body(found or {}, self._release)

    def flag(self, name: str, usual: bool) -> bool:
        found = self._get(name, "true or false", lambda v: isinstance(v, bool), True)
        return usual if found is None else found

    def count(self, name: str) -> int | None:
        return self._get(name, "a whole number", lambda v: type(v) is int and v >= 0, True)

    def choice(self, name: str, choices: tuple[str, ...]) -> str:
        """Return the field's value, which must be one of `choices`. The first is the default."""
        return self._get(name, " or ".join(choices), choices.__contains__, True) or choices[0]

    def text(self, name: str, is_optional: bool = False) -> Any:
        return self._get(name, "a string", _is_text, is_optional)

    def texts(self, name: str) -> list[str]:
        return self._get(name, "a list of strings", _list_of(_is_text))

    def one_or_more_texts(self, name: str) -> list[str]:
        return self._batch(name, "a string", _is_text)

    def id_lists(self, name: str) -> list[list[int]]:
        return self._batch(name, "a list of token ids", _is_ids)

    def inputs(self, name: str) -> list[Input]:
        return self._batch(name, "a string or token ids", lambda v: _is_text(v) or _is_ids(v))

    def sequences(self, name: str) -> tuple[list[Input], bool]:
        """A classifier's inputs, and whether they came as a batch. Two strings are one pair."""

        def is_one(value: Any) -> bool:
            return _list_of(_is_text)(value) and len(value) in (1, 2)

        def is_any(value: Any) -> bool:
            return _is_text(value) or is_one(value) or (_list_of(is_one)(value) and value)

        shapes = "a string, a pair [string, string], or a batch [[string], [string, string], ...]"
        found = self._get(name, shapes, is_any)
        if _is_text(found):
            return [found], False
        rows = [found] if is_one(found) else found
        return [tuple(row) if len(row) == 2 else row[0] for row in rows], not is_one(found)

    def _batch(self, name: str, shape: str, is_one: Callable[[Any], bool]) -> list[Any]:
        shapes = f"{shape}, or a list of those"
        found = self._get(name, shapes, lambda v: is_one(v) or _list_of(is_one)(v))
        return [found] if is_one(found) else found

    def _get(
        self, name: str, shape: str, fits: Callable[[Any], Any], is_optional: bool = False
    ) -> Any:
        value = self._given.get(name)
        if (value is None and is_optional) or fits(value):
            return value
        raise _schema_error(
            f"`{name}` must be {shape}" if name in self._given else f"missing field `{name}`"
        )


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(fits, value))


_is_ids = _list_of(lambda value: type(value) is int and 0 <= value < 1 << 32)


def _schema_error(cause: str) -> BadRequest:
    return BadRequest(f"Failed to deserialize the JSON body into the target type: {cause}", 422)
