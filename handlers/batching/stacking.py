"""Batches calls to a model that takes an array of rows and returns a result for each row.

In place of either array there may be `Named` ones, which all have the same number of rows.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Hashable
from itertools import accumulate, repeat
from typing import Any, Dict

import numpy as np

from .scheduler import BatchedCall

log = logging.getLogger("rehost")

_CHECKED_STACKS = 4


class Named(Dict[str, Any]):
    """numpy arrays by name."""


class Stacking:
    def __init__(
        self,
        predict: Callable[..., Any],
        max_rows: int,
        may_stack: Callable[[], bool] = lambda: True,
    ) -> None:
        self._predict, self._may_stack = predict, may_stack
        self.batched = BatchedCall(self._run, max_rows)
        self._exact = True  # until shown otherwise
        self._checks_left = _CHECKED_STACKS

    def __call__(self, *values: Any, **named: Any) -> Any:
        key = _key(values[0]) if self._exact and len(values) == 1 and not named else None
        if key is None:
            return self._predict(*values, **named)
        return self.batched(values[0], key=key, rows=_rows(values[0]))

    def _run(self, inputs: list[Any]) -> list[Any]:
        if len(inputs) == 1 or not (self._exact and self._may_stack()):
            return list(map(self._predict, inputs))
        result, ends = self._predict(_joined(inputs)), list(accumulate(map(_rows, inputs)))
        arrays = result.values() if isinstance(result, Named) else [result]
        if not all(_library(each) and each.shape[:1] == (ends[-1],) for each in arrays):
            raise self._give_up("its result is not an array with a row for each input row")
        pieces = [_piece(result, start, end) for start, end in zip([0, *ends], ends)]
        if self._checks_left:
            # Identical requests, as in a warm-up, need only one reference call, and do not count as
            # a check.
            are_copies = all(_same(inputs[0], each, 0) for each in inputs[1:])
            alone = repeat(self._predict(inputs[0])) if are_copies else map(self._predict, inputs)
            if not all(map(_same, pieces, alone)):
                raise self._give_up("stacked rows got other answers than they get alone")
            self._checks_left -= not are_copies
        return pieces

    def _give_up(self, reason: str) -> ValueError:
        self._exact = False
        log.warning("This model's rows are no longer stacked: %s.", reason)
        return ValueError(reason)


def _rows(value: Any) -> int:
    return min(map(len, value.values()), default=0) if isinstance(value, Named) else len(value)


def _joined(inputs: list[Any]) -> Any:
    if isinstance(inputs[0], Named):
        return Named({name: _joined([each[name] for each in inputs]) for name in inputs[0]})
    library = _library(inputs[0])
    return library.concatenate(inputs) if library else sys.modules["pandas"].concat(inputs)


def _piece(result: Any, start: int, end: int) -> Any:
    if isinstance(result, Named):
        return Named({name: _piece(each, start, end) for name, each in result.items()})
    return result[start:end].copy() if isinstance(result, np.ndarray) else result[start:end].clone()


def _key(rows: Any) -> Hashable:
    """Equal for inputs that can be stacked, and None for one that cannot."""
    if isinstance(rows, Named):
        kinds = frozenset((name, each.dtype, each.shape[1:]) for name, each in rows.items())
        return kinds if _rows(rows) else None
    if _library(rows):
        return (type(rows), rows.dtype, rows.shape[1:]) if rows.ndim > 1 and len(rows) else None
    if type(rows) is getattr(sys.modules.get("pandas"), "DataFrame", None) and len(rows):
        return tuple(rows.columns), tuple(rows.dtypes)
    return None


def _library(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Tensor:
        return torch
    return np if type(value) is np.ndarray else None


def _same(one: Any, other: Any, tolerance: float = 1e-4) -> bool:
    if isinstance(one, Named):
        return one.keys() == other.keys() and all(_same(one[k], other[k], tolerance) for k in one)
    if not _library(one):
        return one.equals(other)
    if not isinstance(one, np.ndarray):
        one, other = np.asarray(one.tolist()), np.asarray(other.tolist())
    if np.array_equal(one, other):
        return True
    are_floats = one.shape == other.shape and one.dtype.kind == "f"
    return are_floats and np.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True)
