"""A DLR model, with the checks that keep one caller's input from reaching the next."""

from __future__ import annotations

import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from ....configs import LoadError
from ...errors import BadRequest
from ...planning.archive import Archive
from ...worker.placement import Placement
from . import artifact

# DLR 1.6 to 1.8 treat every 0 as a missing value, so 0 is replaced with this number. Trees test
# `value < threshold`, so it takes the same branch as 0. A smaller, subnormal number would be read
# as 0 by a processor in flush-to-zero mode.
_NEARLY_ZERO = np.finfo(np.float32).tiny
_TOO_WIDE_ADVICE = ". Send no label column and no separator at the end of a line."


class CompiledModel:
    """Not thread-safe: a model has one set of input buffers. Handlers call it on one thread."""

    def __init__(self, archive: Archive, placement: Placement) -> None:
        found = artifact.inspect(archive)
        self.kind = found.kind
        self.device = "gpu" if placement.gpu and found.kind != "trees" else "cpu"
        if found.device and found.device != self.device:
            advice = "Set `gpus: 1`." if found.device == "gpu" else "Remove `gpus` and USE_GPU."
            raise LoadError(
                f"The model was compiled for a {found.device}, not a {self.device}. {advice}"
            )
        # Loading would otherwise pin this thread to core 0.
        os.environ.setdefault("TVM_BIND_THREADS", "0")
        os.environ.setdefault("TREELITE_BIND_THREADS", "0")
        os.environ.setdefault("TVM_NUM_THREADS", str(placement.threads))
        self._model = _load(str(archive.root), self.device)
        self.input_names: list[str] = list(self._model.get_input_names())
        self._tensors, self._is_sparse = found.tensors, found.is_sparse
        self._repair(self._model._impl)

    def run(self, inputs: Any) -> list[np.ndarray]:
        named = self._named(inputs)
        for name, array in named.items():
            if name in self._tensors:
                _check_tensor(name, array, *self._tensors[name])
            elif self.kind == "trees":
                named[name] = self._tree_rows(array)
        try:
            return self._model._impl.run(named)
        except Exception as error:
            # A graph model's inputs were validated above. Other kinds of model reveal a wrong input
            # only by failing.
            if self.kind != "graph" and (isinstance(error, ValueError) or "ismatch" in str(error)):
                advice = _TOO_WIDE_ADVICE if self.kind == "trees" else ""
                raise BadRequest(
                    f"The model cannot take this input: {_first_line(str(error))}{advice}"
                ) from None
            raise

    def _tree_rows(self, array: np.ndarray) -> np.ndarray:
        if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
            raise BadRequest(
                f"A tree model takes rows of numbers, not {array.dtype.name} of the shape "
                f"{list(array.shape)}."
            )
        rows = array.astype(np.float32)
        rows[rows == 0] = np.nan if self._is_sparse else _NEARLY_ZERO
        return rows

    def _named(self, inputs: Any) -> dict[str, np.ndarray]:
        """Return exactly the model's inputs, by name.

        DLR would reuse the previous value of a missing input, and would overwrite a weight if an
        input had its name.
        """
        names = self.input_names
        if isinstance(inputs, (np.ndarray, np.generic)):
            if len(names) != 1:
                raise BadRequest(
                    f"The model has the inputs {names}, so it needs a dict, not one array."
                )
            inputs = {names[0]: inputs}
        if not isinstance(inputs, dict):
            raise BadRequest(
                f"The model needs a numpy array or a dict, not a {type(inputs).__name__}."
            )
        missing, unknown = (
            [n for n in names if n not in inputs],
            [n for n in inputs if n not in names],
        )
        if missing or unknown:
            raise BadRequest(
                f"The inputs do not match the model's: missing {missing}, unknown {unknown}."
            )
        try:
            return {name: np.asarray(inputs[name]) for name in names}
        except ValueError as error:
            raise BadRequest(f"An input is not an array: {error}") from None

    def _repair(self, impl: Any) -> None:
        """Work around two bugs in dlr 1.6.0.

        It checks an input's index against the number of outputs, and it sorts the inputs' names but
        not their dtypes.
        """
        if self.kind == "graph":
            impl.input_dtypes = [self._tensors[name][0] for name in self.input_names]
        impl.get_input_dtype = lambda index: impl.input_dtypes[index]


def _check_tensor(name: str, array: np.ndarray, dtype: str, shape: list[int]) -> None:
    if array.size != math.prod(shape):
        raise BadRequest(
            f"The input {name!r} has the shape {list(array.shape)}; the model takes {shape}."
        )
    if array.dtype.name != dtype and not (dtype == "float32" and array.dtype.kind in "biuf"):
        raise BadRequest(f"The input {name!r} is {array.dtype.name}; the model takes {dtype}.")


def _load(folder: str, device: str) -> Any:
    if ":" in folder:
        raise LoadError("DLR cannot load from a path with a colon. Set REHOST_CACHE to another.")
    import dlr

    with _native_stderr() as captured:
        try:
            return dlr.DLRModel(folder, device, 0)
        except Exception as error:
            captured.seek(0)
            native = re.findall(
                r"\[\d\d:\d\d:\d\d\] \S+ (.*)", captured.read().decode(errors="replace")
            )
            reason = " ".join(native) or _first_line(str(error))
    raise LoadError(f"DLR cannot load the model: {reason[:600]}")


@contextmanager
def _native_stderr() -> Iterator[IO[bytes]]:
    """DLR writes the reason for a failed load to file descriptor 2, not into its exception."""
    saved = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _first_line(message: str) -> str:
    return re.sub(r"^\[[\d:]+\] \S+ ", "", message.strip().partition("\n")[0])
