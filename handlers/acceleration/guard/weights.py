"""Detects any write to the weights that a fast path has copied, whatever code makes it.

torch's version counter misses writes through `.data`, numpy or a pointer. So the weights are moved
to a copy-on-write mapping of a file. A write makes Linux copy the page, and /proc/self/pagemap
shows which pages have been copied.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy
import torch
from torch import Tensor

from ..graphs.shared_files import SharedFiles
from ..memory import page_out
from ..suitability import Unsuited
from ..torch_compat import storage_references

_ALIGNMENT = 64
# Flags in the last byte of a pagemap entry: the page is in memory, in swap, or backed by the file.
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_UNWRITTEN = bytes(
    flags for flags in range(256) if flags & _FILE or not flags & (_PRESENT | _SWAPPED)
)


class WatchedWeights:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        """Raises `Unsuited` if a write could go unnoticed."""
        if max(map(_storage_references, weights)) > _storage_references(torch.empty(1)):
            raise Unsuited("something holds a view of its weights, which must go on changing them")
        arrays = list(map(_as_array, weights))
        sizes = [math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT for array in arrays]
        *starts, size = accumulate(sizes, initial=0)

        def write(folder: Path) -> None:
            with (folder / "weights").open("wb") as file:
                for start, array in zip(starts, arrays):
                    file.seek(start)
                    file.write(array.tobytes())
                file.truncate(size)

        self._files = SharedFiles()
        with (self._files.once("weights", arrays, write) / "weights").open("rb") as file:
            self._map = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        content = numpy.frombuffer(self._map, numpy.uint8)
        self._first_page = content.ctypes.data // mmap.PAGESIZE
        self._pages = math.ceil(size / mmap.PAGESIZE)
        self._require_pagemap(content)
        mapped = [
            torch.from_numpy(content[start : start + a.nbytes].view(a.dtype).reshape(a.shape))
            for start, a in zip(starts, arrays)
        ]
        page_out(weights)
        for weight, new in zip(weights, mapped):
            weight.data = new.view(weight.dtype)

    @property
    def are_written(self) -> bool:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(8 * self._first_page)
            return bool(pagemap.read(8 * self._pages)[7::8].translate(None, _UNWRITTEN))

    def release(self) -> None:
        """Frees the pages that the stock model has read. Its next use reads them back."""
        if not self.are_written:
            self._map.madvise(mmap.MADV_DONTNEED)

    def _require_pagemap(self, content: numpy.ndarray) -> None:
        try:
            before = self.are_written
            content[0] = content[0]  # The page map must show this write.
            is_working = self.are_written and not before
        except OSError:
            is_working = False
        if not is_working:
            raise Unsuited("this kernel does not tell which pages were written")
        self._map.madvise(mmap.MADV_DONTNEED)


def _as_array(weight: Tensor) -> numpy.ndarray:
    kind = torch.int16 if weight.dtype == torch.bfloat16 else weight.dtype  # numpy has no bfloat16.
    return weight.detach().contiguous().view(kind).numpy()


def _storage_references(weight: Tensor) -> int:
    """Count the tensors that share the weight's memory, not counting the base of a view."""
    return storage_references(weight) - weight._is_view()
