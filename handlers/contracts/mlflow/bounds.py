"""Refuses a small body that pandas or numpy would pad to a huge table. MLflow has no such limit."""

from __future__ import annotations

import io
import re
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from typing import Any

from ...codecs import limits

_MAX_CELLS = limits.MAX_BYTES // 8
# A body up to this size needs no check: n bytes expand to at most n/4 rows of n/4 cells, or to n/6
# strings that each take 4 * n/2 bytes.
SMALL_BODY = 40_000
_FIRST_LINE = re.compile(rb'(?:"[^"]*"|[^"\r\n]+)*')


def check_csv(body: bytes) -> None:
    """Limit the number of cells, given that pandas pads every row to the header's width."""
    header = _FIRST_LINE.match(body.lstrip())
    rows = max(body.count(b"\n"), body.count(b"\r"))
    limits.require(header[0].count(b",") * rows if header else 0, _MAX_CELLS, "cells")


def check_parquet(body: bytes) -> None:
    with suppress(ImportError, ValueError, OSError):  # MLflow reports these errors itself.
        from pyarrow import parquet

        file = parquet.read_metadata(io.BytesIO(body))
        groups = [file.row_group(number) for number in range(file.num_row_groups)]
        values = (each.column(n).num_values for each in groups for n in range(file.num_columns))
        limits.require(sum(values), _MAX_CELLS, "cells")
        size = sum(each.total_byte_size for each in groups)
        limits.require(size, limits.MAX_BYTES, "bytes")
        # Parquet stores a repeated value once. Reading the column as a dictionary measures its
        # expanded size without expanding it.
        columns = [file.schema.column(n) for n in range(file.num_columns)]
        for n, column in enumerate(columns):
            size += column.length * sum(each.column(n).num_values for each in groups)
        texts = [each.path for each in columns if each.physical_type == "BYTE_ARRAY"]
        reader = parquet.ParquetFile(io.BytesIO(body), read_dictionary=texts)
        for number in range(len(groups)):
            table = reader.read_row_group(number, texts)
            size += sum(_repeated_bytes(part) for each in table.columns for part in each.chunks)
        limits.require(size, limits.MAX_BYTES, "bytes")


def _repeated_bytes(array: Any) -> int:
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        lengths = compute.call_function("binary_length", [array.dictionary])
        return lengths.take(array.indices).sum().as_py() or 0
    if types.is_struct(array.type):
        return sum(map(_repeated_bytes, array.flatten()))
    return _repeated_bytes(array.values) if types.is_nested(array.type) else 0


def check_json(value: Any, depth: int = 2) -> None:
    """Limit the size of the tables in a JSON body.

    A table may be at the top level, under a key such as `inputs`, or under an input's name there.
    """
    if isinstance(value, dict) and depth >= 0:
        index, columns = (value.get(key) for key in ("index", "columns"))
        if isinstance(index, list) and isinstance(columns, list):
            limits.require(len(index) * len(columns), _MAX_CELLS, "cells")
        for key, each in value.items():
            check_json(each, depth - 1)
            if key in ("inputs", "instances"):
                _check_texts([each])
    elif isinstance(value, list):
        keys = set(chain.from_iterable(row for row in value if isinstance(row, dict)))
        longest = max((len(row) for row in value if isinstance(row, list)), default=0)
        limits.require(len(value) * max(len(keys), longest), _MAX_CELLS, "cells")


def _check_texts(cells: list[Any]) -> None:
    """Limit the size of string arrays: nested lists become one array, and objects one per key."""
    kinds = set(map(type, cells))
    if str in kinds:
        limits.require_text_array(cells)
    if list in kinds:
        _check_texts(list(chain.from_iterable(each for each in cells if isinstance(each, list))))
    if dict in kinds:
        columns = defaultdict(list)
        for row in (each for each in cells if isinstance(each, dict)):
            for key, cell in row.items():
                columns[key].append(cell)
        for column in columns.values():
            _check_texts(column)
