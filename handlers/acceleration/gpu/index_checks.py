"""Checks the indices of a stock model's embeddings on a GPU, as a CPU does.

On a GPU, one index out of range, as from a text that is too long, makes every later call fail.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.jit._trace import is_tracing

from ..guard import overriding

# `__call__` is overridden because TorchScript could not compile an overridden `forward`.
_CALL = "__call__"
# Old releases of torch lack this class. They get no index checks, but must import this module.
_FunctionMode: Any = getattr(torch.overrides, "TorchFunctionMode", object)


def check_embeddings(model: Any) -> None:
    for table in model.modules():
        if isinstance(table, nn.Embedding):
            overriding.override(table, _CALL, partial(_call, table))


def _call(table: nn.Embedding, *values: Any, **named: Any) -> Any:
    with _Checking():  # A subclass may work out the indices itself.
        return overriding.stock_method(table, _CALL)(*values, **named)


class _Checking(_FunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding and len(args) > 1 and _can_be_read(args[0]):
            least, most = torch.stack(args[0].aminmax()).tolist()
            if least < 0 or most >= len(args[1]):
                raise IndexError("index out of range in self")
        return func(*args, **kwargs or {})


def _can_be_read(indices: torch.Tensor) -> bool:
    """Reading indices synchronizes with the GPU, which a trace or a CUDA graph cannot record."""
    is_recorded = is_tracing() or (indices.is_cuda and torch.cuda.is_current_stream_capturing())
    return indices.numel() > 0 and not is_recorded
