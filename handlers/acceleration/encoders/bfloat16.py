"""Converts an encoder's bfloat16 weights to oneDNN's layout once, instead of on every call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..torch_compat import cpu_supports
from .layouts import Parts

_TYPICAL_TOKENS = 256  # The layout also works for other token counts.


def suits(layers: Sequence[Parts]) -> bool:
    return layers[0].query.weight.dtype == torch.bfloat16 and bool(cpu_supports(torch.bfloat16))


def with_onednn_weights(layers: Sequence[Parts]) -> list[Parts]:
    """The returned layers hold their own copy of the weights."""
    return [Parts(*(_linear(p) if type(p) is nn.Linear else p for p in parts)) for parts in layers]


def _linear(stock: nn.Linear) -> Callable[[Tensor], Tensor]:
    weight = torch.ops.mkldnn._reorder_linear_weight(stock.weight.detach(), _TYPICAL_TOKENS)
    multiply, bias = torch.ops.mkldnn._linear_pointwise.default, stock.bias
    return lambda tokens: multiply(tokens, weight, bias, "none", [], "")
