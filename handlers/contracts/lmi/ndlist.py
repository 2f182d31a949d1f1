"""DJL's own format for a list of arrays, whose content type is tensor/ndlist."""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np

from ...codecs import arrays

_MARK, _VERSION = "NDAR", 3


def from_npz(encoded: bytes | bytearray) -> list[np.ndarray]:
    arrays.check_npz(encoded)
    return list(np.load(io.BytesIO(encoded)).values())


def from_nd_list(encoded: bytes | bytearray) -> list[np.ndarray]:
    if encoded[:2] == b"PK":
        return from_npz(encoded)
    stream = io.BytesIO(encoded)

    def take(size: int) -> bytes:
        if size < 0 or len(part := stream.read(size)) < size:
            raise ValueError("The body is not a whole NDList.")
        return part

    def number(size: int) -> int:
        return int.from_bytes(take(size), "big", signed=True)

    def text() -> str:
        return take(number(2)).decode()

    found = []
    for _ in range(number(4)):
        if (text(), number(4)) != (_MARK, _VERSION):
            raise ValueError(f"The body is not an NDList of version {_VERSION}.")
        if number(1) == 1:
            text()  # Skip the array's name.
        _, kind = text(), text().lower()
        shape = [number(8) for _ in range(number(4))]
        take(2 * number(4))  # Skip the layout, which labels each axis.
        if not kind.isalnum():
            raise ValueError("The NDList has an array of an unknown type.")
        dtype = np.dtype(kind).newbyteorder(">" if take(1) == b">" else "<")
        found.append(np.frombuffer(bytearray(take(number(4))), dtype).reshape(shape))
    return found


def to_nd_list(np_list: Any) -> bytearray:
    listed = np_list if isinstance(np_list, list) else [np_list]
    encoded = bytearray(struct.pack(">i", len(listed)))
    for array in listed:
        axes, little = array.ndim, array.astype(array.dtype.newbyteorder("<"), copy=False)
        encoded += _text(_MARK) + struct.pack(">ib", _VERSION, 0)
        encoded += _text("default") + _text(array.dtype.name.upper())
        encoded += struct.pack(f">i{axes}qi", axes, *array.shape, axes) + b"\0?" * axes
        encoded += struct.pack(">ci", b"<", array.nbytes) + little.tobytes()
    return encoded


def _text(value: str) -> bytes:
    return struct.pack(">h", len(value)) + value.encode()
