"""Encodes the algorithms' replies. Numbers are formatted as Python's `repr` formats them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import orjson

from ...codecs import media, recordio
from ...errors import NotAcceptable
from . import KMEANS, KNN, LINEAR, PCA
from .models import Columns

TYPES = (media.JSON, media.JSON_LINES, media.RECORDIO, media.CSV)

_MIN_VALUES_FOR_ORJSON = 64
_DECIMALS = 15


def write(columns: Columns, kind: str, algorithm: str) -> bytes:
    if kind == media.RECORDIO:
        return recordio.write(columns, "float64" if algorithm == KNN else "float32")
    if kind == media.CSV:
        if len(columns) > 1 and algorithm != KMEANS:
            raise NotAcceptable(
                f"The order of {' and '.join(columns)} in this algorithm's CSV is not published. "
                f"Set Accept to {media.JSON} or {media.JSON_LINES}."
            )
        cells = [_cells(each, ",") for each in columns.values()]
        return "\n".join([*map(",".join, zip(*cells)), ""]).encode()
    if kind == media.JSON:
        items = ", ".join(_items(columns, ", ", ": "))
        return f'{{"{"projections" if algorithm == PCA else "predictions"}": [{items}]}}'.encode()
    if algorithm == LINEAR:
        lines = _items(dict(sorted(columns.items())), ",", ":", _truncated)
    else:
        lines = _items(columns, ", ", ": ")
    return "\n".join([*lines, ""]).encode()


def _items(
    columns: Columns, comma: str, colon: str, edit: Callable[[str], str] | None = None
) -> list[str]:
    """A JSON object for each row."""
    pairs = (f'"{key}"{colon}{"[%s]" if each.ndim > 1 else "%s"}' for key, each in columns.items())
    template = f"{{{comma.join(pairs)}}}"
    return [template % row for row in zip(*(_cells(c, comma, edit) for c in columns.values()))]


def _cells(column: np.ndarray, comma: str, edit: Callable[[str], str] | None = None) -> list[str]:
    """The text of each row's number, or of its numbers joined by `comma`."""
    texts = _texts(column.ravel())
    if edit and column.dtype.kind == "f":
        texts = list(map(edit, texts))
    if column.ndim == 1:
        return texts
    width = column.shape[1]
    return [comma.join(texts[start : start + width]) for start in range(0, len(texts), width)]


def _texts(numbers: np.ndarray) -> list[str]:
    values = numbers.tolist()
    if len(values) < _MIN_VALUES_FOR_ORJSON:
        return list(map(repr, values))
    # orjson is many times faster than repr, and differs only where repr uses an exponent.
    texts, sizes = orjson.dumps(values)[1:-1].decode().split(","), np.abs(numbers)
    for place in np.flatnonzero(((sizes < 2e-4) & (sizes > 0)) | (sizes > 1e15)).tolist():
        texts[place] = repr(values[place])
    return texts


def _truncated(number: str) -> str:
    """Truncate the decimals without rounding, as Linear Learner does in JSON Lines."""
    return number if "e" in number else number[: number.find(".") + 1 + _DECIMALS]
