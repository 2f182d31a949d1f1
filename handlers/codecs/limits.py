"""Limits on how far a body may expand when decoded. Each is checked before memory is allocated."""

from __future__ import annotations

from collections.abc import Collection

from ..errors import TooLarge

MAX_BYTES = 1 << 30  # of an array
MAX_VALUES = 1 << 24  # in JSON or a table, where each value briefly becomes a Python object
MAX_ROWS = 1 << 22
MAX_COLUMNS = 1 << 26  # of a sparse matrix
MAX_PIXELS = 89_000_000
MAX_SAMPLES = 1 << 27  # of audio: over two hours at 16 kHz


def require(amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise TooLarge(f"The body expands past the limit of {limit:,} {unit}. Send less at a time.")


def require_values(content: str, separators: str) -> None:
    """Limit the number of values in `content`, estimated by counting the `separators`."""
    if len(content) > MAX_VALUES:
        require(sum(map(content.count, separators)), MAX_VALUES, "values")


def require_table(content: str, separators: str) -> None:
    if len(content) > MAX_ROWS:
        require(max(content.count("\n"), content.count("\r")), MAX_ROWS, "rows")
        require_values(content, f"\n{separators}")


def require_text_array(cells: Collection[object]) -> None:
    """Limit the size of a string array, in which numpy pads every cell to the longest.

    Each character takes four bytes.
    """
    longest = max((len(cell) for cell in cells if isinstance(cell, str)), default=0)
    require(4 * longest * len(cells), MAX_BYTES, "bytes")
