"""Converts tensors between JSON, bytes and numpy arrays. Text is an array of `bytes` objects."""

from __future__ import annotations

import array
import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from ...codecs import limits
from ...errors import BadRequest

# Keyed by the names used in requests, in the order of Triton's type numbers, which start at 1.
DTYPES = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_IN_JSON = {
    "b": ({bool}, "true or false"),
    "u": ({int}, "whole numbers"),
    "i": ({int}, "whole numbers"),
    "f": ({int, float}, "numbers"),
    "O": ({str}, "strings"),
}
_LENGTH = struct.Struct("<I")
_MAX_AXES = 32
# Limits the other axes of an empty tensor, which is free to send but whose shape a model may
# allocate.
_MAX_EMPTY = 1 << 16


def datatype_of(declared: str) -> str:
    """Convert a type's name in config.pbtxt to its name in a request."""
    return "BYTES" if declared == "TYPE_STRING" else declared[len("TYPE_") :]


def declared_as(datatype: str) -> str:
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


def require_shape(name: str, shape: Any) -> None:
    is_list = isinstance(shape, list) and len(shape) <= _MAX_AXES
    if not (is_list and all(type(size) is int and size >= 0 for size in shape)):
        raise BadRequest(f"The shape of the input {name!r} must be a list of whole numbers from 0.")
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY:
        raise BadRequest(f"The input {name!r} is empty, and its other axes are too long: {shape}.")


def from_json(name: str, data: Any, datatype: str, shape: Sequence[int]) -> np.ndarray:
    dtype = DTYPES[datatype]
    if datatype == "FP16":
        raise BadRequest(f"The input {name!r} is FP16, which can only be sent as binary data.")
    if not isinstance(data, list):
        raise BadRequest(f"The input {name!r} needs a list as `data`, or binary_data_size.")
    for _ in range(_MAX_AXES):
        if list not in (kinds := set(map(type, data))):
            break
        rows = data if len(kinds) == 1 else (v if type(v) is list else [v] for v in data)
        data = list(chain.from_iterable(rows))
    allowed, description = _IN_JSON[dtype.kind]
    if not kinds <= allowed:  # pyright: ignore[reportPossiblyUnboundVariable]
        raise BadRequest(f"The input {name!r} is {datatype}, so its data must be {description}.")
    _require_count(name, len(data), shape, "values")
    try:
        if dtype.kind == "O":
            return objects([text.encode() for text in data]).reshape(shape)
        # Unlike numpy before 2.0, `array` refuses an integer that its type cannot hold.
        packed = array.array("B" if dtype.kind == "b" else dtype.char, data)
    except (OverflowError, UnicodeError):
        raise BadRequest(f"The input {name!r} has a value that {datatype} cannot hold.") from None
    return np.frombuffer(packed, dtype).reshape(shape)


def from_bytes(name: str, data: memoryview, datatype: str, shape: Sequence[int]) -> np.ndarray:
    """The array may be a view of `data`, and so read-only."""
    dtype = DTYPES[datatype]
    if dtype.kind == "O":
        limits.require(math.prod(shape), limits.MAX_VALUES, "values")
        values = strings_from(data, math.prod(shape) + 1)
        _require_count(name, len(values), shape, "strings")
        return values.reshape(shape)
    _require_count(name, len(data), shape, "bytes", dtype.itemsize)
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    # Align the data for the kernels, because it follows JSON of arbitrary length.
    return np.require(np.frombuffer(data, dtype), requirements="A").reshape(shape)


def strings_from(data: memoryview, at_most: float = math.inf) -> np.ndarray:
    found, start = [], 0
    while start < len(data) and len(found) < at_most:
        first = start + _LENGTH.size
        start = first + int.from_bytes(data[start:first], "little")
        if start > len(data):
            raise BadRequest("A string in a BYTES tensor is longer than the tensor's binary data.")
        found.append(bytes(data[first:start]))
    return objects(found)


def to_bytes(values: np.ndarray) -> bytes | memoryview:
    if values.dtype != object:
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    return b"".join([_LENGTH.pack(len(each)) + each for each in values.flat])


def to_json(name: str, values: np.ndarray) -> np.ndarray | list[Any]:
    """Flatten a tensor for orjson. Text becomes a list, since orjson cannot write such an array."""
    flat = np.ascontiguousarray(values).reshape(-1)
    try:
        if flat.dtype == object:
            return [each.decode() for each in flat]
        if flat.dtype != np.float16:
            return flat.astype(np.float64, copy=False) if flat.dtype.kind == "f" else flat
        what = "is FP16"
    except UnicodeError:
        what = "has bytes that are not UTF-8"
    raise BadRequest(f"The output {name!r} {what}, which JSON cannot carry. Ask for binary_data.")


def encoded(values: np.ndarray) -> np.ndarray:
    """Convert an array of any string type to an array of `bytes` objects."""
    items = values.reshape(-1).tolist()
    return objects([v if type(v) is bytes else str(v).encode() for v in items]).reshape(
        values.shape
    )


def decoded(name: str, values: np.ndarray) -> np.ndarray:
    try:
        return objects([each.decode() for each in values.flat]).reshape(values.shape)
    except UnicodeError:
        raise BadRequest(f"The input {name!r} must be UTF-8 text for this model.") from None


def objects(items: Sequence[Any]) -> np.ndarray:
    found = np.empty(len(items), object)
    found[:] = items
    return found


def _require_count(name: str, given: int, shape: Sequence[int], unit: str, each: int = 1) -> None:
    if given != (needed := math.prod(shape) * each):
        amount = "more" if given > needed else f"only {given}"
        raise BadRequest(
            f"The input {name!r} of shape {list(shape)} needs {needed} {unit}, and has {amount}."
        )
