"""A request's rows, from CSV and libsvm, as a dense or a sparse matrix."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, Union

import numpy as np
from scipy import sparse

from ...codecs import limits, tables, text
from ...errors import BadRequest

Rows = Union[np.ndarray, sparse.csr_matrix]  # NaN, or an absent entry, is a missing value

_DELIMITERS = ",;\t| "
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MOST_COLUMNS = 2**31 - 1


def from_csv(body: text.Body, content_type: str | None, strips: bool = True) -> np.ndarray:
    content = text.decode(body, content_type)
    content = content.strip() if strips else content.rstrip("\r\n")
    text.require_content(content)
    limits.require_table(content, _DELIMITERS)
    lines = content.split("\n")
    if len(lines) == 1 and "," in content:
        with suppress(ValueError):  # The usual request, whose check is quicker without numpy.
            row = list(map(float, content.split(",")))
            if sum(map(abs, row)) < _FLOAT32_MAX:
                return np.array([row], np.float32)
    delimiter = next((each for each in _DELIMITERS if each in lines[0]), ",")
    with suppress(ValueError):  # As the container read it.
        cells = [line.split(delimiter) for line in lines]
        if len(set(map(len, cells))) == 1:
            return finite([[float(c) if c.strip() else np.nan for c in row] for row in cells])
    # That fails on what spreadsheets write, and does not say where.
    table = tables.rows(content, None, ";\t| ")
    tables.require_even(table)
    return finite([tables.numbers(row, missing=True) for row in table])


def from_libsvm(body: text.Body, shifts: bool) -> sparse.csr_matrix:
    """Items without a colon are labels. With `shifts`, indices start at 1 unless one is 0."""
    lines = _libsvm_text(body).strip().split("\n")
    found: Any = sparse_rows([[item for item in line.split() if ":" in item] for line in lines])
    if not found.shape[1]:
        raise BadRequest("It has no index:value pair. For CSV, set Content-Type to text/csv.")
    return found[:, 1:] if shifts and found.indices.min() > 0 else found


def from_libsvm_file(body: text.Body) -> tuple[sparse.csr_matrix, list[float]]:
    """As xgboost's own parser, to which a line's first item is its label, whatever its form."""
    lines = [line.partition("#")[0].split() for line in _libsvm_text(body).splitlines()]
    lines = list(filter(None, lines))
    try:
        labels = [float(line[0].partition(":")[0]) for line in lines]
    except ValueError:
        raise BadRequest("Each line must start with a label, which is a number.") from None
    return sparse_rows(
        [[i for i in line[1:] if not i.startswith("qid:")] for line in lines]
    ), labels


def _libsvm_text(body: text.Body) -> str:
    content = text.decode(body)
    limits.require_table(content, " \t:")
    return content


def sparse_rows(lines: list[list[str]]) -> sparse.csr_matrix:
    rows, columns, values = [], [], []
    for row, items in enumerate(lines):
        for item in items:
            index, _, value = item.partition(":")
            if not (re.fullmatch(r"\+?[0-9]{1,10}", index) and tables.is_number(value)):
                raise BadRequest(f"Line {row + 1} holds {item[:40]!r}, which is not index:value.")
            rows.append(row)
            columns.append(int(index))
            values.append(float(value))
    return of_entries(len(lines), rows, columns, values)


def of_entries(count: int, rows: Any, columns: Any, values: Any, width: int = 0) -> Any:
    width = max(width, max(columns, default=-1) + 1)
    if width > _MOST_COLUMNS:
        raise BadRequest(f"It has {width} columns, which no model takes.")
    return sparse.csr_matrix((finite(values), (rows, columns)), shape=(count, width))


def finite(values: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.asarray(values, np.float32)
    if np.isinf(array).any():
        raise BadRequest(
            "A value is infinite, or too large for float32. Leave it out if it is missing."
        )
    return array


def widened(rows: Any, width: int) -> Any:
    """With missing values in the further columns, which xgboost 3.2 would not assume."""
    count, columns = rows.shape
    if columns >= width:
        return rows
    if isinstance(rows, np.ndarray):  # Padding could make a small request huge.
        parts = rows.ravel(), np.tile(np.arange(columns), count), np.arange(count + 1) * columns
    else:
        parts = rows.data, rows.indices, rows.indptr
    return sparse.csr_matrix(parts, shape=(count, width))


def zero_filled(rows: Any) -> np.ndarray:
    limits.require(4 * rows.shape[0] * rows.shape[1], limits.MAX_BYTES, "bytes")
    return rows.toarray()


def stacked(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return (
        np.concatenate(parts) if isinstance(parts[0], np.ndarray) else sparse.vstack(parts, "csr")
    )
