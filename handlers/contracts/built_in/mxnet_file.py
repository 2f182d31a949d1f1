"""Finds the arrays in a file that `mxnet.nd.save` wrote, without reading their values."""

from __future__ import annotations

import math
import os
import struct
from typing import IO, Any, NamedTuple

MAGIC = struct.pack("<Q", 0x112)
_ARRAY_MAGIC, _ROW_SPARSE, _FLOAT32, _INT64 = 0xF993FAC9, 1, 0, 6


class Array(NamedTuple):
    """The location of a float32 array in the file. A row-sparse array stores only non-zero rows."""

    shape: tuple[int, ...]
    stored_shape: tuple[int, ...]
    values_at: int
    row_numbers_at: int | None = None  # the offset of the int64 row numbers, if row-sparse


def arrays(file: IO[bytes], size: int) -> dict[str, Array]:
    """Return the file's arrays by name, or by position if they are unnamed.

    Raises `ValueError` if the file is in another format.
    """

    def unpack(layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", file.read(checked_length(struct.calcsize(f"<{layout}"))))

    def checked_length(length: int) -> int:
        if not 0 <= length <= size - file.tell():
            raise ValueError("it is cut short")
        return length

    def skip(length: int) -> int:
        return file.seek(checked_length(length), os.SEEK_CUR) - length

    def shape() -> tuple[int, ...]:
        return unpack(f"{unpack('I')[0]}q")

    def array() -> Array:
        magic, storage = unpack("Ii")
        if magic != _ARRAY_MAGIC or storage not in (0, _ROW_SPARSE):
            raise ValueError("an array is neither dense nor row-sparse")
        stored = shape()
        full_shape = shape() if storage else stored
        if (
            not full_shape
        ):  # For an uninitialised array, MXNet writes nothing after the empty shape.
            return Array((0,), (0,), file.tell())
        if unpack("8xi") != (_FLOAT32,):
            raise ValueError("an array is not of float32")
        if not storage:
            return Array(full_shape, stored, skip(4 * math.prod(stored)))
        if (unpack("i"), shape(), stored[1:]) != ((_INT64,), stored[:1], full_shape[1:]):
            raise ValueError("a row-sparse array's shapes disagree")
        return Array(
            full_shape, stored, skip(4 * math.prod(stored)), skip(8 * math.prod(stored[:1]))
        )

    magic, count = unpack("8s8xQ")
    if magic != MAGIC:
        raise ValueError("its weights are not in MXNet's format")
    found = [array() for _ in range(count)]
    names = [file.read(checked_length(*unpack("Q"))).decode() for _ in range(*unpack("Q"))]
    return dict(zip(names or map(str, range(count)), found))
