"""Reads the values of a model's arrays."""

from __future__ import annotations

import math
import zipfile
from contextlib import ExitStack
from typing import Any

import numpy as np

from ....configs import LoadError
from .rows import BLOCK
from .saved import Saved


class Weights:
    def __init__(self, saved: Saved) -> None:
        self._saved = saved

    def stored(self, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        """Return an array's stored rows and, if it is row-sparse, their ascending row numbers."""
        array = self._saved.arrays[name]
        values = self._read(array.values_at, array.stored_shape, "<f4")
        # Unlike np.isfinite, a sum needs no second array of the model's size.
        if not math.isfinite(values.sum(dtype=np.float64)):
            raise self._unusable(f"its array {name} holds NaN or an infinite value")
        if array.row_numbers_at is None:
            return values, None
        numbers = self._read(array.row_numbers_at, array.stored_shape[:1], "<i8")
        if (np.diff(numbers, prepend=-1, append=array.shape[0]) <= 0).any():
            raise self._unusable(f"the rows of its array {name} are out of order or out of range")
        return values, numbers

    def dense(self, name: str) -> np.ndarray:
        values, numbers = self.stored(name)
        if numbers is None:
            return values
        whole = np.zeros(self._saved.arrays[name].shape, np.float32)
        whole[numbers] = values
        return whole

    def labels(self, count: int) -> np.ndarray:
        path = self._saved.labels_path
        try:
            labels = np.load(path, allow_pickle=False).astype(np.float64).reshape(count)
        except (ValueError, EOFError):
            labels = None
        if labels is None or not np.isfinite(labels).all():
            raise self._unusable(f"{path.name} does not hold a number for each of {count} points")
        return labels

    def _read(self, offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        saved, found = self._saved, np.empty(math.prod(shape), dtype)
        with ExitStack() as stack:
            file: Any = stack.enter_context(saved.path.open("rb"))
            if saved.member:
                file = stack.enter_context(zipfile.ZipFile(file).open(saved.member))
            file.seek(offset)
            # Read in blocks: zipfile copies what it reads, so a single read would double the
            # memory.
            for start in range(0, len(found), BLOCK):
                file.readinto(found[start : start + BLOCK].view(np.uint8))
        return found.reshape(shape)

    def _unusable(self, cause: str) -> LoadError:
        return LoadError(f"{self._saved.path.name} cannot be used: {cause}. Train the model again.")
