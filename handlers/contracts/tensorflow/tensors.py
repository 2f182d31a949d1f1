"""Tensors from and to JSON, by TensorFlow Serving's rules."""

from __future__ import annotations

import base64
import json
import math
from itertools import chain
from typing import Any

import numpy as np

from ...errors import BadRequest, RequestError

_FLOATS = {"float32": "float", "float64": "double"}
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint32", "uint64")
_POWERS_OF_TEN = np.array([10**n for n in range(13)], np.float64)
_MAX_AXES = 32
_JSON_TYPES = {str: "String", dict: "Object", list: "Array", int: "Number", float: "Number"}


class WrongType(BadRequest):
    def __init__(self, value: Any, expected: str, row: int) -> None:
        kind = _JSON_TYPES.get(type(value)) or json.dumps(value).title()
        super().__init__(
            f"JSON Value: {_excerpt(value)} Type: {kind} is not of expected type: {expected}"
        )
        self.row = row


def is_bytes(value: Any) -> bool:
    return type(value) is dict and value.keys() == {"b64"}


def as_bytes(value: Any) -> bytes:
    try:
        if not is_bytes(value):
            return value.encode()
        # TensorFlow Serving skips white space, such as MIME's line breaks, and needs no padding.
        digits = "".join(value["b64"].split())
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except (ValueError, AttributeError):
        raise BadRequest(
            f"JSON Value: {_excerpt(value)} is neither valid text nor base64."
        ) from None


def read(value: Any, name: str, dtype: str) -> np.ndarray:
    shape, values = _flattened(value, name)
    if dtype == "string":
        _require(["" if is_bytes(each) else each for each in values], (str,), shape, dtype)
        return np.array(list(map(as_bytes, values)), object).reshape(shape)
    if dtype in _FLOATS:
        _require(values, (float, int), shape, _FLOATS[dtype])
    elif dtype in _INTEGERS:
        _require(values, (int,), shape, dtype)
        limits = np.iinfo(dtype)
        if values and not limits.min <= min(values) <= max(values) <= limits.max:
            raise BadRequest(f"A value of the input {name} is out of the range of {dtype}.")
    elif dtype == "bool":
        _require(values, (bool,), shape, dtype)
    else:
        raise RequestError(f"The input {name} is {dtype}, which JSON cannot be turned into.", 501)
    try:
        with np.errstate(over="ignore"):
            return np.array(values, dtype).reshape(shape)
    except OverflowError:
        raise BadRequest(f"A value of the input {name} is out of the range of {dtype}.") from None


def write(array: np.ndarray, name: str = "") -> Any:
    """Nested lists for `json.dumps`."""
    if array.dtype.kind in "OS":
        wraps = name.endswith("_bytes")
        values = [
            {"b64": base64.b64encode(each).decode()}
            if wraps
            else each.decode(errors="surrogateescape")
            for each in array.ravel()
        ]
        return np.array(values, object).reshape(array.shape).tolist()
    if array.dtype.kind in "iub" or array.dtype == np.float64:
        return array.tolist()
    if array.dtype.kind == "c":
        raise RequestError(f"The output {name} is complex, which JSON cannot hold.", 501)
    # Write six significant digits if they round-trip to the same float32, and otherwise nine.
    exact = array.astype(np.float32).ravel()
    digits = _rounded(exact, 6)
    inexact = digits.astype(np.float32) != exact
    digits[inexact] = _rounded(exact[inexact], 9)
    return digits.reshape(array.shape).tolist()


def _rounded(values: np.ndarray, digits: int) -> np.ndarray:
    """Round float32 values to this many significant digits, exactly as formatting them would."""
    rounded = values.astype(np.float64)
    with np.errstate(all="ignore"):
        shift = digits - 1 - np.floor(np.log10(np.abs(rounded)))
    # A float32 times a power of ten up to the twelfth is exact in float64.
    is_exact = (shift >= 0) & (shift <= 12)
    scale = _POWERS_OF_TEN[shift[is_exact].astype(int)]
    rounded[is_exact] = np.rint(rounded[is_exact] * scale) / scale
    rounded[~is_exact] = [float(f"{each:.{digits}g}") for each in rounded[~is_exact].tolist()]
    return rounded


def _flattened(value: Any, name: str) -> tuple[list[int], list[Any]]:
    shape, level = [], [value]
    while level and type(level[0]) is list:
        shape.append(len(level[0]))
        if len(shape) > _MAX_AXES:
            raise BadRequest(f"The input {name} has more than {_MAX_AXES} axes.")
        if any(type(each) is not list or len(each) != shape[-1] for each in level):
            raise BadRequest(
                f"The lists of the input {name} differ in length at axis {len(shape) - 1}."
            )
        level = list(chain.from_iterable(level))
    return shape, level


def _require(values: list[Any], types: tuple[type, ...], shape: list[int], expected: str) -> None:
    if set(map(type, values)) - set(types):
        index = next(index for index, each in enumerate(values) if type(each) not in types)
        raise WrongType(values[index], expected, index // math.prod(shape[1:]))


def _excerpt(value: Any) -> str:
    return json.dumps(value)[:60]
