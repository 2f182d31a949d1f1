"""LIBSVM text: a row on each line, as `index:value` pairs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..errors import BadRequest
from . import limits, tables, text


def lines(body: text.Body, content_type: str | None = None) -> list[str]:
    content = text.decode(body, content_type)
    text.require_content(content)
    limits.require_table(content, " \t:")
    return content.strip().splitlines()


def entries(table: Iterable[str]) -> tuple[list[int], list[int], list[float]]:
    """The row, column and value of each pair. An item without a colon is a label."""
    rows, columns, values = [], [], []
    for row, line in enumerate(table):
        for item in line.split():
            index, colon, value = item.partition(":")
            if not colon:
                continue
            if not (re.fullmatch(r"\+?[0-9]{1,10}", index) and tables.is_number(value)):
                raise BadRequest(f"Line {row + 1} holds {item[:40]!r}, which is not index:value.")
            rows.append(row)
            columns.append(int(index))
            values.append(float(value))
    return rows, columns, values


def require_pairs(columns: list[int]) -> None:
    if not columns:
        raise BadRequest("It has no index:value pair. For CSV, set Content-Type to text/csv.")
