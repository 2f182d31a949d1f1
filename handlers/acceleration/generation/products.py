"""Runs the matrix products of generation on ONNX Runtime, on CPUs where that is faster.

A decoding step multiplies a few rows by every weight matrix, so reading the weights dominates. ONNX
Runtime keeps a copy prepacked for its kernels, whereas torch repacks the weights on every call.
"""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor

from ...errors import summary
from .. import trials
from ..graphs import sessions
from ..guard import checks

log = logging.getLogger("rehost")

# Below this range Python's overhead dominates a step. Above it, the copy takes too much memory.
_MIN_WEIGHTS, _MAX_WEIGHTS = 16_000_000, 600_000_000
_TRIAL_LAYERS, _LEAST_GAIN = 24, 1.15
_USUAL_ROWS = 8
# A compromise: each graph has its own thread pool, but each layer in a graph slows all its calls.
_LAYERS_IN_A_GRAPH = 32
_GRAPH = "products ({inputs}) => ({outputs}) <{defaults}> {{ {steps} }}"
_PRODUCT = "product{n} = Gemm <transB = {is_transposed:d}> (rows{n}, weight{n})"


def install(model: Any, guard: checks.Guard) -> Products | None:
    """Returns None if the model's steps should use torch's own products."""
    layers = linear_layers(model)
    is_suited = model.device.type == "cpu" and model.dtype == torch.float32
    is_suited &= _MIN_WEIGHTS <= sum(each.weight.numel() for each in layers) <= _MAX_WEIGHTS
    if not (is_suited and sessions.is_available()):
        return None
    try:
        products = Products(layers)
        if not products.is_quicker_on(_USUAL_ROWS):
            return None
        guard.watch(model)
        return products
    except Exception as error:  # A full disk or the model's pinned packages can cause this.
        log.warning("ONNX Runtime cannot run the products, so torch will: %s", summary(error))
        return None


class Products:
    """Multiplies by ONNX Runtime's copy of the given layers' weights."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._places: dict[int, tuple[sessions.Sessions, int]] = {}  # by the id of a weight
        for first in range(0, len(layers), _LAYERS_IN_A_GRAPH):
            group = layers[first : first + _LAYERS_IN_A_GRAPH]
            run = _sessions_for(group)
            self._places.update({id(layer.weight): (run, n) for n, layer in enumerate(group)})

    def __contains__(self, weight: object) -> bool:
        return id(weight) in self._places

    def __call__(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns what the layer with this weight and bias would."""
        flat = rows.reshape(-1, rows.shape[-1]).numpy()
        run, number = self._places[id(weight)]
        product = run({f"rows{number}": flat}, f"product{number}")
        product = product.view(*rows.shape[:-1], product.shape[1])
        return product if bias is None else product.add_(bias)

    def is_quicker_on(self, rows: int) -> bool:
        calls = [(e, torch.ones(rows, _input_width(e))) for e in self._layers[-_TRIAL_LAYERS:]]
        found = trials.gain(
            lambda: [layer(given) for layer, given in calls],
            lambda: [self(given, layer.weight, layer.bias) for layer, given in calls],
        )
        return found > _LEAST_GAIN


def linear_layers(model: Any) -> list[Any]:
    return [each for each in model.modules() if type(each).__name__ in ("Linear", "Conv1D")]


def _input_width(layer: Any) -> int:
    return layer.in_features if isinstance(layer, torch.nn.Linear) else len(layer.weight)


def _sessions_for(layers: list[Any]) -> sessions.Sessions:
    """Build a graph with one input and output for each layer. Inputs not given are empty."""
    numbers = range(len(layers))
    graph = _GRAPH.format(
        inputs=", ".join(f"float[?, ?] rows{n}" for n in numbers),
        outputs=", ".join(f"float[?, ?] product{n}" for n in numbers),
        defaults=", ".join(f"float[0, {_input_width(layers[n])}] rows{n} = {{}}" for n in numbers),
        steps="\n".join(
            _PRODUCT.format(n=n, is_transposed=isinstance(layer, torch.nn.Linear))
            for n, layer in enumerate(layers)
        ),
    )
    weights = {f"weight{n}": layer.weight for n, layer in enumerate(layers)}
    return sessions.Sessions(graph, weights, in_lanes=False)
