"""Exact float32 linear layers, with the weights laid out once for this processor."""

import platform

import torch
from torch import Tensor, nn
from torch.nn import functional

from .memory import page_out

_TYPICAL_ROWS = 128


def can_prepack(device: torch.device) -> bool:
    return (
        device.type == "cpu"
        and platform.machine() in ("x86_64", "AMD64")
        and torch.backends.mkldnn.is_available()
    )


class Linear:
    """One or more `nn.Linear` layers over the same input, with their outputs side by side."""

    def __init__(self, *layers: nn.Linear) -> None:
        weight, self._bias = layers[0].weight.detach(), layers[0].bias.detach()
        if len(layers) > 1:
            weight = torch.cat([layer.weight.detach() for layer in layers])
            self._bias = torch.cat([layer.bias.detach() for layer in layers])
        self._prepacked = can_prepack(weight.device)
        if self._prepacked:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
            page_out(layer.weight for layer in layers)
        self._weight = weight

    def __call__(self, rows: Tensor) -> Tensor:
        if self._prepacked:
            return torch.ops.mkldnn._linear_pointwise(
                rows, self._weight, self._bias, "none", [], ""
            )
        return functional.linear(rows, self._weight, self._bias)
