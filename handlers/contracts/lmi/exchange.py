"""The `Input` and `Output` of a script's `handle`, with the same API as in djl_python."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ...codecs import limits, text
from ..container.partial import Partial
from . import ndlist

MAX_BATCH = 1000
# In a batch, each request's keys and properties are prefixed with its index.
IN_BATCH = re.compile(r"batch_(\d+)\.(.*)", re.DOTALL)
_SCALARS = {str, int, float, bool, type(None)}


class PairList(Partial):
    def __init__(
        self, keys: Any = None, values: Any = None, pair_list: Any = None, pair_map: Any = None
    ) -> None:
        self.keys: list[Any] = keys or []
        self.values: list[Any] = values or []
        if len(self.keys) != len(self.values):
            raise ValueError("There must be as many keys as values.")
        for pair in pair_list or (pair_map or {}).items():
            self.add(pair=pair)

    def add(self, key: Any = None, value: Any = None, index: Any = None, pair: Any = None) -> None:
        if pair or value is not None:
            key, value = pair or (key, value)
            place = self.size() if index is None else index
            self.keys.insert(place, key)
            self.values.insert(place, value)

    def add_all(self, other: PairList | None) -> None:
        if other:
            self.keys += other.keys
            self.values += other.values

    def size(self) -> int:
        return len(self.keys)

    def is_empty(self) -> bool:
        return not self.keys

    def get(self, key: Any) -> Any:
        return self.values[self.keys.index(key)] if key in self.keys else None

    def key_at(self, index: int) -> Any:
        return self.keys[index]

    def value_at(self, index: int) -> Any:
        return self.values[index]

    def get_keys(self) -> list[Any]:
        return self.keys

    def get_values(self) -> list[Any]:
        return self.values


def main_part(content: PairList) -> Any:
    """The value under the key `data`, or else the first."""
    return content.get("data") if "data" in content.keys else next(iter(content.values), None)


class Input(Partial):
    def __init__(self) -> None:
        self.function_name: str | None = None
        self.properties: dict[str, Any] = {}
        self.content = PairList()

    def __str__(self) -> str:
        parts = (f"\n{key}: {self.get_data(key)}" for key in self.content.keys)
        return f"properties: {self.properties}{''.join(parts)}"

    def is_batch(self) -> bool:
        return "batch_size" in self.properties

    def get_batch_size(self) -> int:
        return int(self.properties.get("batch_size", 1))

    def get_batches(self) -> list[Input]:
        if not self.is_batch():
            return [self]
        if self.get_batch_size() > MAX_BATCH:  # A caller can also set batch_size, in a header.
            raise ValueError(f"A batch has at most {MAX_BATCH} requests.")
        batch = [Input() for _ in range(self.get_batch_size())]
        for key, value in self.properties.items():
            if found := IN_BATCH.fullmatch(key):
                batch[int(found[1])].properties[found[2]] = value
        for key, value in zip(self.content.keys, self.content.values):
            if not (found := IN_BATCH.fullmatch(key)):
                raise ValueError(f"The key {key!r} belongs to no request of the batch.")
            batch[int(found[1])].content.add(found[2], value)
        return batch

    def get_function_name(self) -> str | None:
        return self.function_name

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def get_property(self, key: str) -> Any:
        return next((v for k, v in self.properties.items() if k.lower() == key.lower()), None)

    def get_content(self) -> PairList:
        return self.content

    def contains_key(self, key: str) -> bool:
        return self.content.get(key) is not None

    def is_empty(self) -> bool:
        return self.content.is_empty()

    def get_data(self, key: str | None = None) -> Any:
        kind = self.get_property("content-type") or ""
        readers = {
            "tensor/ndlist": self.get_as_numpy,
            "tensor/npz": self.get_as_npz,
            "application/json": self.get_as_json,
            "text/": self.get_as_string,
            "image/": self.get_as_image,
            "": self.get_as_bytes,
        }
        return next(read for start, read in readers.items() if kind.startswith(start))(key)

    def get_as_bytes(self, key: str | None = None) -> Any:
        if not key or self.is_empty():
            return main_part(self.content)
        if not self.contains_key(key):
            raise KeyError(f"The request has no part named {key}.")
        return self.content.get(key)

    def get_as_string(self, key: str | None = None) -> str:
        return self.get_as_bytes(key).decode("utf-8-sig")

    def get_as_json(self, key: str | None = None) -> Any:
        limits.require_values(content := self.get_as_string(key), ",[{:")
        return json.loads(content)

    def get_as_csv(self, key: str | None = None) -> list[dict[str, Any]]:
        return list(csv.DictReader(io.StringIO(self.get_as_string(key))))

    def get_as_image(self, key: str | None = None) -> Any:
        from ...codecs import images

        return images.decode(self.get_as_bytes(key), mode=None)

    def get_as_numpy(self, key: str | None = None) -> list[np.ndarray]:
        return ndlist.from_nd_list(self.get_as_bytes(key))

    def get_as_npz(self, key: str | None = None) -> list[np.ndarray]:
        return ndlist.from_npz(self.get_as_bytes(key))


def as_bytes(value: Any) -> bytearray:
    """Encode text as UTF-8, keep bytes unchanged, and encode anything else as JSON."""
    if isinstance(value, (bytes, bytearray)):
        return bytearray(value)
    return bytearray((value if type(value) is str else _json(value)).encode())


def _json(value: Any, margin: str = "\n") -> str:
    """Write JSON indented by 2, with no space after a colon.

    With `indent`, the json module falls back to its slow Python encoder. To keep the C encoder,
    each flat list or object is encoded in one call, with the indentation as its item separator.
    """
    if not isinstance(value, (dict, list, tuple, *_SCALARS)):
        value = text.plain(value)
    inner = margin + "  "
    write = _encoder(inner).encode
    if not (isinstance(value, (dict, list, tuple)) and value):
        return write(value)
    is_object = isinstance(value, dict)
    if _SCALARS.issuperset(map(type, value.values() if is_object else value)):
        items = [write(value)[1:-1]]
    elif is_object:
        items = [write({key: 0})[1:-2] + _json(each, inner) for key, each in value.items()]
    else:
        items = [_json(each, inner) for each in value]
    opening, closing = "{}" if is_object else "[]"
    return f"{opening}{inner}{f',{inner}'.join(items)}{margin}{closing}"


@lru_cache(64)
def _encoder(margin: str) -> json.JSONEncoder:
    return json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=("," + margin, ":"))


def _line(item: Any) -> bytearray:
    return as_bytes(json.dumps({"outputs": item}) + "\n")


class Output(Partial):
    _failure = "invoke handler failure"  # `Service` replaces this for older releases.

    def __init__(self, code: int = 200, message: str = "OK") -> None:
        self.code, self.message = code, message
        self.properties: dict[str, Any] = {}
        self.content = PairList()
        self.stream_content: Iterable[Any] | None = None
        self.stream_output_formatter: Callable[[Any], Any] | None = None
        self.finalize_function: Callable[..., Any] | None = None
        self.finalize_args: tuple[Any, ...] | None = None

    def __str__(self) -> str:
        kinds = {k: f"type: {type(v)}" for k, v in zip(self.content.keys, self.content.values)}
        shown = {"code": self.code, "message": self.message, "properties": self.properties}
        return json.dumps({**shown, "content": kinds}, indent=2)

    def set_code(self, code: int) -> Output:
        self.code = code
        return self

    def set_message(self, message: str) -> Output:
        self.message = message
        return self

    def error(self, error: str, code: int = 424, message: str | None = None) -> Output:
        self.code, self.message = code, self._failure if message is None else message
        self.add_property("content-type", "application/json")
        return self.add_as_json({"code": code, "message": self.message, "error": error})

    def add_property(self, key: str, val: Any) -> Output:
        self.properties[key] = val
        return self

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def get_property(self, key: str) -> Any:
        return self.properties.get(key)

    def add(self, value: Any, key: Any = None, batch_index: int | None = None) -> Output:
        key = None if key is None else str(key)
        if batch_index is not None:
            key = f"batch_{batch_index}.{key or ''}"
        self.content.add(key, as_bytes(value))
        return self

    def add_as_json(self, val: Any, key: Any = None, batch_index: int | None = None) -> Output:
        return self.add(_json(val), key, batch_index)

    def add_as_numpy(self, np_list: Any, key: Any = None, batch_index: int | None = None) -> Output:
        return self.add(ndlist.to_nd_list(np_list), key, batch_index)

    def add_as_npz(self, np_list: Any, key: Any = None, batch_index: int | None = None) -> Output:
        np.savez(packed := io.BytesIO(), *np_list)
        return self.add(packed.getvalue(), key, batch_index)

    def add_stream_content(
        self, stream_content: Iterable[Any], output_formatter: Callable[[Any], Any] | None = _line
    ) -> Output:
        self.stream_content, self.stream_output_formatter = stream_content, output_formatter
        return self

    def finalize(self, finalize_function: Callable[..., Any], *args: Any) -> Output:
        self.finalize_function, self.finalize_args = finalize_function, args
        return self

    def execute_finalize(self) -> Any:
        return self.finalize_function and self.finalize_function(*self.finalize_args or ())
