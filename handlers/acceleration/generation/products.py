"""Runs the matrix products of generation on ONNX Runtime, on CPUs where that is faster.

A decoding step multiplies a few rows by every weight matrix, so reading the weights dominates. ONNX
Runtime keeps a copy prepacked for its kernels, whereas torch repacks the weights on every call.
"""

import logging
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...errors import summary
from ..graphs import sessions
from ..guard import checks

log = logging.getLogger("rehost")

# Below this range Python's overhead dominates a step. Above it, the copy takes too much memory.
_MIN_WEIGHTS, _MAX_WEIGHTS = 16_000_000, 600_000_000
_TRIALS, _TRIAL_LAYERS, _LEAST_GAIN = 3, 24, 1.15
_USUAL_ROWS = 8
# A compromise: each graph has its own thread pool, but each layer in a graph slows all its calls.
_LAYERS_IN_A_GRAPH = 32
_GRAPH = "products ({inputs}) => ({outputs}) <{defaults}> {{ {steps} }}"
_PRODUCT = "product{n} = Gemm <transB = {is_transposed:d}> (rows{n}, weight{n})"


def install(model: Any, guard: checks.Guard) -> "Products | None":
    """Returns None if the model's steps should use torch's own products."""
    layers = [each for each in model.modules() if type(each).__name__ in ("Linear", "Conv1D")]
    is_suited = model.device.type == "cpu" and model.dtype == torch.float32
    is_suited &= _MIN_WEIGHTS <= sum(each.weight.numel() for each in layers) <= _MAX_WEIGHTS
    if not (is_suited and sessions.is_available()):
        return None
    try:
        guard.watch(model)
        products = Products(layers)
        return products if products.is_quicker_on(_USUAL_ROWS) else None
    except Exception as error:  # A full disk or the model's pinned packages can cause this.
        log.warning("ONNX Runtime cannot run the products, so torch will: %s", summary(error))
        return None


class Products(TorchFunctionMode):
    """Inside this context, the given layers multiply by ONNX Runtime's copy of their weights."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self._layers = layers
        self._places: dict[int, tuple[sessions.Sessions, int]] = {}  # by the id of a weight
        for first in range(0, len(layers), _LAYERS_IN_A_GRAPH):
            group = layers[first : first + _LAYERS_IN_A_GRAPH]
            run = _sessions_for(group)
            self._places |= {id(layer.weight): (run, n) for n, layer in enumerate(group)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs and id(args[1]) in self._places:
            return self._product(*args)
        if func is torch.addmm and not kwargs and id(args[2]) in self._places:
            return self._product(args[1], args[2], args[0])  # GPT-2's Conv1D calls this.
        return func(*args, **kwargs or {})

    def is_quicker_on(self, rows: int) -> bool:
        return self._seconds(rows, nullcontext()) > _LEAST_GAIN * self._seconds(rows, self)

    def _product(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        flat = rows.reshape(-1, rows.shape[-1]).numpy()
        run, number = self._places[id(weight)]
        product = run({f"rows{number}": flat}, f"product{number}")
        product = product.view(*rows.shape[:-1], product.shape[1])
        return product if bias is None else product.add_(bias)

    @torch.no_grad()
    def _seconds(self, rows: int, mode: AbstractContextManager[object]) -> float:
        def once() -> float:
            started = time.perf_counter()
            with mode:
                for layer in self._layers[-_TRIAL_LAYERS:]:
                    layer(torch.ones(rows, _input_width(layer)))
            return time.perf_counter() - started

        return min(once() for _ in range(_TRIALS))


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
