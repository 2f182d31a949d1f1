"""CSV as people save it."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import BadRequest
from . import text

# The limit is for the whole process, and bodies are already bounded by `max_body_mb`.
csv.field_size_limit(2**31 - 1)

_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

Row = tuple[int, list[str]]  # a line number and its cells


def rows(
    body: text.Body, content_type: str | None, delimiters: str = ";\t,", *, numeric: bool = True
) -> list[Row]:
    """The rows that are not blank. The first of `delimiters` on the first line separates cells."""
    content = text.decode(body, content_type)
    if hint := re.match(r"sep=(.)\r?\n", content):  # Excel's first line
        delimiters, content = hint[1], "\n" + content[hint.end() :]
    text.require_content(content)
    first = re.split(r"[\r\n]", re.sub(r'"[^"]*"', "", content.lstrip()[:65536]), maxsplit=1)[0]
    delimiter = next((d for d in delimiters if d in first.strip(" ")), ",")
    if delimiter != "," and "," in first and re.search(r"[^\W\deE]", first):
        # Text may hold either sign, and the comma is the standard one.
        delimiter = ","
    reader = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, strict=True)
    try:
        found = [(reader.line_num, row) for row in reader if len(row) > 1 or "".join(row).strip()]
    except csv.Error as error:
        raise BadRequest(f"Line {reader.line_num} of the CSV is malformed: {error}.") from None
    if not found:
        raise BadRequest("The CSV has no rows.")
    if delimiter == " ":
        return [(line, [cell for cell in row if cell]) for line, row in found]
    return found if delimiter == "," or not numeric else _with_decimal_points(found)


def require_even(table: list[Row]) -> None:
    first_line, first = table[0]
    for line, cells in table:
        if len(cells) != len(first):
            raise BadRequest(
                f"Line {line} of the CSV has {len(cells)} cells, but line {first_line} has "
                f"{len(first)}. Every row needs the same number; quote cells that hold a comma."
            )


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
                "number. Send plain numbers only, with no header row."
            )
    return values


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return "_" not in cell


def read_array(body: text.Body, content_type: str | None = None, *, numeric: bool) -> np.ndarray:
    """A 2-D array: int64 if every cell is whole, else float64, else (unless `numeric`) text."""
    table = rows(body, content_type)
    require_even(table)
    for line, cells in table:
        if not "".join(cells).strip():
            raise BadRequest(
                f"Line {line} of the CSV has only empty cells. Remove it, or write nan."
            )
    cells = [row for _, row in table]
    is_text = [any(c.strip() and not is_number(c) for c in row) for row in cells]
    has_header = is_text[0] and len(cells) > 1 and not any(is_text[1:])
    if any(is_text) and not numeric and not has_header:
        return np.array(cells)
    if all(re.fullmatch(r"\s*[+-]?\d{1,18}\s*", cell) for row in cells for cell in row):
        return np.array([[int(cell) for cell in row] for row in cells])
    return np.array([numbers(row, missing=True) for row in table])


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
    """Where commas do not separate cells, spreadsheets write 1.5 as 1,5."""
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
