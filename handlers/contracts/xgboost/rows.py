"""A request's rows, from CSV, libsvm and RecordIO, as a dense or a sparse matrix."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Union

import numpy as np
from scipy import sparse

from ....sources.compat import removesuffix
from ...codecs import libsvm, limits, recordio, tables, text
from ...errors import BadRequest

Rows = Union[np.ndarray, sparse.csr_matrix]  # NaN, or an absent entry, is a missing value

_DELIMITERS = ",;\t| "
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_COLUMNS = 2**31 - 1


def from_csv(body: text.Body, content_type: str | None) -> np.ndarray:
    # Keep tabs, which may mark empty cells.
    content = text.decode(body, content_type).strip(" \r\n")
    text.require_content(content)
    limits.require_table(content, _DELIMITERS)
    lines = content.splitlines()
    if len(lines) == 1 and "," in content:
        # Fast path for a single row, which is quicker to validate without numpy.
        with suppress(ValueError):
            row = list(map(float, content.split(",")))
            if sum(map(abs, row)) < _FLOAT32_MAX:
                return np.array([row], np.float32)
    if len(lines) == 1:  # The container dropped a trailing tab, even after the last feature.
        lines = [removesuffix(content, "\t")]
    delimiter = next((each for each in _DELIMITERS if each in lines[0]), ",")
    if delimiter == "," and (plain := tables.plain_numbers(content)) is not None:
        return finite(plain)
    with suppress(ValueError):  # First split the lines as the container did.
        cells = [line.split(delimiter) for line in lines]
        if len(set(map(len, cells))) == 1:
            values = finite([[float(c) if c.strip() else np.nan for c in row] for row in cells])
            tables.require_filled(enumerate(cells, 1))
            return values
    # That split fails on spreadsheets' CSV, and does not say where. The full parser handles both.
    return finite(tables.read_numbers(content, None, ";\t| "))


def from_libsvm(body: text.Body, content_type: str | None = None) -> Any:
    lines = libsvm.lines(body, content_type)
    rows, columns, values = libsvm.entries(lines)
    libsvm.require_pairs(columns)
    return of_entries(len(lines), rows, columns, values)


def from_recordio(body: bytes) -> Rows:
    found = recordio.read(body)
    counts = found.value_counts
    if not found.is_sparse.any():
        if (counts != counts[0]).any():
            raise BadRequest("The records differ in length. Every row needs the same.")
        return finite(found.values).reshape(len(counts), counts[0])
    rows = np.repeat(np.arange(len(counts)), counts)
    return of_entries(len(counts), rows, found.columns(), found.values, int(found.widths.max()))


def counted_from_one(rows: Any) -> Any:
    """Shift libsvm indices down by one unless the request has an index 0, as image 3.2-0 does."""
    return rows[:, 1:] if rows.indices.min() > 0 else rows


def from_libsvm_file(body: text.Body) -> tuple[Any, list[float]]:
    """Parse libsvm as xgboost's file parser does: a line's first item is always its label."""
    lines = list(filter(None, (line.partition("#")[0].split() for line in libsvm.lines(body))))
    try:
        labels = [float(line[0].partition(":")[0]) for line in lines]
    except ValueError:
        raise BadRequest("Each line must start with a label, which is a number.") from None
    pairs = (" ".join(item for item in line[1:] if not item.startswith("qid:")) for line in lines)
    return of_entries(len(lines), *libsvm.entries(pairs)), labels


def of_entries(count: int, rows: Any, columns: Any, values: Any, width: int = 0) -> Any:
    width = max(width, int(np.max(columns)) + 1 if len(columns) else 0)
    if width > _MAX_COLUMNS:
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
    """Widen `rows` to `width` with missing values, which xgboost 3.2 does not do itself."""
    count, columns = rows.shape
    if columns >= width:
        return rows
    # Make the rows sparse, because dense padding could make a small request huge.
    if isinstance(rows, np.ndarray):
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
