"""Joins calls to a model that takes an array of rows and returns a result for each row."""

import logging
import sys
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .joining import SharedCall

log = logging.getLogger("rehost")

_CHECKED_STACKS = 4


class Stacking:
    def __init__(self, predict: Callable[[Any], Any], max_rows: int) -> None:
        self._predict = predict
        self.shared = SharedCall(self._run, max_rows)
        self._exact = True  # until shown otherwise
        self._checks_left = _CHECKED_STACKS

    def __call__(self, rows: Any) -> Any:
        if not self._exact or not _library(rows) or rows.ndim < 2 or not len(rows):
            return self._predict(rows)
        return self.shared(rows, key=(type(rows), rows.dtype, rows.shape[1:]), rows=len(rows))

    def _run(self, inputs: list[Any]) -> list[Any]:
        if len(inputs) == 1 or not self._exact:
            return list(map(self._predict, inputs))
        stack = _library(inputs[0]).concatenate(inputs)
        result = self._predict(stack)
        if not _library(result) or result.shape[:1] != stack.shape[:1]:
            raise self._give_up("its result is not an array with a row for each input row")
        edges = pairwise([0, *accumulate(map(len, inputs))])
        copy = np.copy if isinstance(result, np.ndarray) else type(result).clone
        pieces = [copy(result[start:end]) for start, end in edges]
        if self._checks_left:
            if not all(map(_same, pieces, map(self._predict, inputs))):
                raise self._give_up("stacked rows got other answers than they get alone")
            # Copies of one request, as in a warm-up, prove nothing.
            self._checks_left -= not all(_same(inputs[0], each) for each in inputs[1:])
        return pieces

    def _give_up(self, reason: str) -> ValueError:
        self._exact = False
        log.warning("batch.merge is off for this model: %s.", reason)
        return ValueError(reason)


def _library(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Tensor:
        return torch
    return np if type(value) is np.ndarray else None


def _same(one: Any, other: Any) -> bool:
    one, other = np.asarray(one.tolist()), np.asarray(other.tolist())
    if one.shape == other.shape and one.dtype.kind == "f":
        return np.allclose(one, other, rtol=0, atol=1e-4, equal_nan=True)
    return np.array_equal(one, other)
