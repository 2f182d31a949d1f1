"""A request's rows, dense or sparse. No operation lets one row's result depend on other rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Union

import numpy as np

BLOCK = 1 << 19  # the most numbers in an intermediate array, unless one row needs more


@dataclass(frozen=True)
class Sparse:
    """Rows in CSR format: row `n` has the entries `ends[n]` to `ends[n + 1]`, sorted by column."""

    values: np.ndarray
    columns: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, rows: slice) -> Sparse:
        ends = self.ends[rows.start : rows.stop + 1]
        entries = slice(ends[0], ends[-1])
        return Sparse(self.values[entries], self.columns[entries], ends - ends[0])

    def sums(self, terms: np.ndarray) -> np.ndarray:
        """Sum `terms`, which has one element per entry, within each row."""
        starts = self.ends[:-1]
        is_filled = starts < self.ends[1:]
        found = np.zeros((len(self), *terms.shape[1:]))
        found[is_filled] = np.add.reduceat(terms, starts[is_filled])
        return found


Rows = Union[np.ndarray, Sparse]  # of float32


def ends_of(counts: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])


def values_of(rows: Rows) -> np.ndarray:
    return rows.values if isinstance(rows, Sparse) else rows


def as_sparse(rows: Rows) -> Sparse:
    if isinstance(rows, Sparse):
        return rows
    is_set = rows != 0
    return Sparse(rows[is_set], is_set.nonzero()[1], ends_of(is_set.sum(axis=1)))


def as_dense(rows: Rows, features: int) -> np.ndarray:
    if not isinstance(rows, Sparse):
        return rows
    found = np.zeros((len(rows), features), np.float32)
    found[np.repeat(np.arange(len(rows)), np.diff(rows.ends)), rows.columns] = rows.values
    return found


def product(rows: Rows, matrix: np.ndarray) -> np.ndarray:
    """Multiply `rows` by `matrix` in float64.

    Each row is multiplied separately, because BLAS's rounding depends on a row's position in a
    batch.
    """
    if isinstance(rows, Sparse):
        return rows.sums(matrix[rows.columns] * rows.values[:, None])
    return np.matmul(rows.astype(np.float64)[:, None], matrix)[:, 0]


def stacked(parts: list[Any]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], Sparse):
        return np.concatenate(parts)
    return Sparse(
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.columns for part in parts]),
        ends_of(np.concatenate([part.ends[1:] - part.ends[:-1] for part in parts])),
    )


def blocks(rows: Rows, per_row: int, per_entry: int) -> Iterator[Rows]:
    """Split `rows` into blocks that each need at most `BLOCK` intermediate numbers.

    A row needs `per_row` numbers, plus `per_entry` for each of its entries.
    """
    count = len(rows)
    if count * per_row + values_of(rows).size * per_entry <= BLOCK:
        yield rows
        return
    positions = np.arange(count + 1)
    entries = rows.ends if isinstance(rows, Sparse) else positions * rows.shape[1]
    needs, start = positions * per_row + entries * per_entry, 0
    while start < count:
        stop = max(int(needs.searchsorted(needs[start] + BLOCK, "right")) - 1, start + 1)
        yield rows[start:stop]
        start = stop
