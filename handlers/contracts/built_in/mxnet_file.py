"""Finds the arrays in a file that `mxnet.nd.save` wrote, without reading their values."""

from __future__ import annotations

import math
import os
import struct
from typing import IO, Any, NamedTuple

MAGIC = struct.pack("<Q", 0x112)
_ARRAY_MAGIC, _ROW_SPARSE, _FLOAT32, _INT64 = 0xF993FAC9, 1, 0, 6


class Array(NamedTuple):
    """Where an array of float32 lies. A row-sparse one has only its rows that are not zero."""

    shape: tuple[int, ...]
    stored_shape: tuple[int, ...]
    values_at: int
    row_numbers_at: int | None = None  # they are int64


def arrays(file: IO[bytes], size: int) -> dict[str, Array]:
    """By name, or by position if they have none. Raises `ValueError` for another kind of file."""

    def numbers(layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", file.read(within(struct.calcsize(f"<{layout}"))))

    def within(length: int) -> int:
        if not 0 <= length <= size - file.tell():
            raise ValueError("it is cut short")
        return length

    def skip(length: int) -> int:
        return file.seek(within(length), os.SEEK_CUR) - length

    def shape() -> tuple[int, ...]:
        return numbers(f"{numbers('I')[0]}q")

    def array() -> Array:
        magic, storage = numbers("Ii")
        if magic != _ARRAY_MAGIC or storage not in (0, _ROW_SPARSE):
            raise ValueError("an array is neither dense nor row-sparse")
        stored = shape()
        whole = shape() if storage else stored
        if not whole:  # MXNet writes nothing more of an array that was never filled.
            return Array((0,), (0,), file.tell())
        if numbers("8xi") != (_FLOAT32,):
            raise ValueError("an array is not of float32")
        if not storage:
            return Array(whole, stored, skip(4 * math.prod(stored)))
        if (numbers("i"), shape(), stored[1:]) != ((_INT64,), stored[:1], whole[1:]):
            raise ValueError("a row-sparse array's shapes disagree")
        return Array(whole, stored, skip(4 * math.prod(stored)), skip(8 * math.prod(stored[:1])))

    magic, count = numbers("8s8xQ")
    if magic != MAGIC:
        raise ValueError("its weights are not in MXNet's format")
    found = [array() for _ in range(count)]
    names = [file.read(within(*numbers("Q"))).decode() for _ in range(*numbers("Q"))]
    return dict(zip(names or map(str, range(count)), found))
