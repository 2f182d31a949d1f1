"""Reads and writes CSV, including the variants that spreadsheets save."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, List, Tuple

import numpy as np
import orjson

from ..errors import BadRequest
from . import limits, text

# This limit is process-wide. Raising it is safe because `max_body_mb` already bounds a body.
csv.field_size_limit(2**31 - 1)

_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_PLAIN = re.compile(r"[-+0-9.eE, \r\n]*")
_NEGATIVE_ZERO = re.compile(r"-0(?![.\d])")  # JSON would read it as the integer 0.
_EXCEL_SEP_LINE = re.compile(r"sep=(.)\r?\n")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

Row = Tuple[int, List[str]]  # a line number and its cells


def rows(body: text.Body, content_type: str | None, others: str = ";\t") -> list[Row]:
    """Return the rows that are not blank, split at commas.

    A delimiter in `others` is used instead only if it yields numbers and the comma does not.
    """
    content = text.decode(body, content_type)
    text.require_content(content)
    if hint := _EXCEL_SEP_LINE.match(content):
        if not (table := _without_blank_lines(split(content, hint[1]))):
            raise BadRequest("The CSV has no rows.")
        return table if hint[1] == "," else _with_decimal_points(table)
    try:
        table = _without_blank_lines(split(content, ","))
    except _Malformed as error:
        table, failure = [], error
    else:
        failure = BadRequest("The CSV has no rows.")
    # A leading tab marks an empty first cell, but float() would ignore it and accept the number.
    starts_with_tab = "," not in content and any(row[0].startswith("\t") for _, row in table)
    if starts_with_tab or not (table and _are_numbers(table)):
        for delimiter in (each for each in others if each in content):
            with suppress(_Malformed):
                other = _without_blank_lines(split(content, delimiter))
                # Skip the first row, which may be a header.
                if _are_numbers(other[1:] or other, decimal_commas=True) and len(other[0][1]) > 1:
                    return _with_decimal_points(other)
    if not table:
        raise failure
    return table


def split(content: str, delimiter: str) -> list[Row]:
    """Split `content` into rows of cells, skipping empty lines."""
    if hint := _EXCEL_SEP_LINE.match(content):
        content = "\n" + content[hint.end() :]
    limits.require_table(content, delimiter)
    reader = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, strict=True)
    try:
        found = [(reader.line_num, row) for row in reader if row]
    except csv.Error as error:
        raise _Malformed(f"Line {reader.line_num} of the CSV is malformed: {error}.") from None
    if delimiter == " ":
        return [(line, [cell for cell in row if cell]) for line, row in found]
    return found


class _Malformed(BadRequest):
    pass


def _without_blank_lines(table: list[Row]) -> list[Row]:
    """Drop lines that are only white space. A quoted empty cell stays, as a missing value."""
    return [(line, row) for line, row in table if row and not (len(row) == 1 and row[0].isspace())]


def _are_numbers(table: list[Row], decimal_commas: bool = False) -> bool:
    return bool(table) and all(
        is_number(cell)
        or not cell.strip()
        or (decimal_commas and _DECIMAL_COMMA.fullmatch(cell.strip()))
        for _, row in table
        for cell in row
    )


def require_even(table: list[Row]) -> None:
    first_line, first = table[0]
    for line, cells in table:
        if len(cells) != len(first):
            raise BadRequest(
                f"Line {line} of the CSV has {len(cells)} cells, but line {first_line} has "
                f"{len(first)}. Every row needs the same number; quote cells that hold a comma."
            )


def require_filled(table: Iterable[Row]) -> None:
    """Reject a row of empty cells.

    It could be padding or all missing values, and the two would get different replies.
    """
    for line, cells in table:
        if not any(map(str.strip, cells)):
            raise BadRequest(
                f"Line {line} of the CSV has only empty cells. Remove it, or write nan."
            )


def read_numbers(body: text.Body, content_type: str | None, others: str) -> np.ndarray:
    """Read rows of numbers, all of the same length. An empty cell is NaN."""
    content = text.decode(body, content_type)
    if (plain := plain_numbers(content)) is not None:
        return plain
    table = rows(content, None, others)
    require_filled(table)
    require_even(table)
    return np.array([numbers(row, missing=True) for row in table])


def numbers(row: Row, *, missing: bool) -> list[float]:
    """A row's cells as numbers. With `missing`, an empty cell is NaN."""
    line, cells = row
    values = []
    for column, cell in enumerate(cells, 1):
        if is_number(cell):
            values.append(float(cell))
        elif missing and not cell.strip():
            values.append(np.nan)
        else:
            raise BadRequest(
                f"Line {line}, column {column} of the CSV holds {cell[:40]!r}, which is not a "
                "number. Send plain numbers only, with no header row and no separator at the end."
            )
    return values


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return "_" not in cell


def read_array(body: text.Body, content_type: str | None = None, *, numeric: bool) -> np.ndarray:
    """A 2-D array: int64 if every cell is whole, else float64, bool or (unless `numeric`) text."""
    content = text.decode(body, content_type)
    if "." in content and (plain := plain_numbers(content)) is not None:
        return plain
    # numpy.savetxt writes its header as a comment. Strip comments only if that leaves a table of
    # numbers, so that a # in text or in #N/A is kept.
    if "#" in content and (bare := re.sub(r"#(?!\S).*", "", content)).strip():
        with suppress(BadRequest):
            content = bare if _are_numbers(rows(bare, None)) else content
    table = rows(content, None)
    require_filled(table)
    require_even(table)
    cells = [row for _, row in table]
    if all(cell.lower() in ("true", "false") for row in cells for cell in row):
        return np.array([[cell.lower() == "true" for cell in row] for row in cells])
    is_text = [any(c.strip() and not is_number(c) for c in row) for row in cells]
    has_header = is_text[0] and len(cells) > 1 and not any(is_text[1:])
    if any(is_text) and not numeric and not has_header:
        limits.require_text_array([cell for row in cells for cell in row])
        return np.array(cells)
    if all(re.fullmatch(r"\s*[+-]?\d{1,18}\s*", cell) for row in cells for cell in row):
        return np.array([[int(cell) for cell in row] for row in cells])
    return np.array([numbers(row, missing=True) for row in table])


def plain_numbers(content: str) -> np.ndarray | None:
    """Parse the common case, equally long rows of plain numbers. Return None for any other body.

    A JSON parser reads such rows several times faster than `float` does, and rounds them alike.
    """
    if not _PLAIN.fullmatch(content) or _NEGATIVE_ZERO.search(content):
        return None
    limits.require_table(content, ",")
    try:
        table = orjson.loads(f"[[{'],['.join(content.splitlines())}]]")
    except ValueError:
        return None
    return np.array(table, np.float64) if table[0] and len(set(map(len, table))) == 1 else None


def write_rows(table: Iterable[Iterable[Any]]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(table)
    return out.getvalue()


def write_array(value: Any, fmt: str = "%s") -> str:
    array = np.atleast_1d(np.asarray(value))
    if array.ndim > 2:
        raise BadRequest(
            f"The prediction has shape {array.shape}, which CSV cannot hold. Ask for JSON or NPY.",
            406,
        )
    out = io.StringIO()
    np.savetxt(out, array, delimiter=",", fmt=fmt)
    return out.getvalue()


def _with_decimal_points(table: list[Row]) -> list[Row]:
    """Convert decimal commas: with another delimiter, spreadsheets may write 1.5 as 1,5."""
    commas = [(n, c) for n, row in table for c in row if _DECIMAL_COMMA.fullmatch(c.strip())]
    if not commas:
        return table
    dotted = any("." in cell and is_number(cell) for _, row in table for cell in row)
    if dotted or all(_MAYBE_THOUSANDS.fullmatch(cell.strip()) for _, cell in commas):
        raise BadRequest(
            f"Line {commas[0][0]} of the CSV holds {commas[0][1]!r}, whose comma may mark decimals "
            "or thousands. Write numbers with a decimal point and no grouping."
        )
    return [
        (line, [c.replace(",", ".") if _DECIMAL_COMMA.fullmatch(c.strip()) else c for c in row])
        for line, row in table
    ]
