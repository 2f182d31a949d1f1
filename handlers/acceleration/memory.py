"""Hints to Linux and glibc that reduce a model's memory use and page faults."""

from __future__ import annotations

import ctypes
import mmap
import platform
from collections.abc import Iterable

from torch import Tensor

_MADV_PAGEOUT = 21
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def page_out(weights: Iterable[Tensor]) -> None:
    """Let Linux drop the stock model's weights from memory. Any later use reads them back.

    transformers maps the weights from the checkpoint, so only the fast path's copy stays in memory,
    and the script can still use the originals. Pages that were changed, or are not from a file,
    stay.
    """
    if platform.system() != "Linux":
        return
    madvise = ctypes.CDLL(None).madvise
    for weight in weights:
        if weight.device.type == "cpu":
            start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
            length = weight.data_ptr() + weight.numel() * weight.element_size() - start
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)


def trim() -> None:
    """Returns to the system the heap memory that a run of the stock model freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reuse_activations() -> None:
    """Makes glibc keep large freed blocks. Otherwise every layer faults its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 48 << 20)
