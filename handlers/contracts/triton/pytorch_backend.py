"""Triton's pytorch backend, which runs TorchScript."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....configs import LoadError
from ...errors import BadRequest, RequestError, summary
from . import tensors
from .graphs import Graph
from .models import Arrays, Source

_DYNAMIC_QUANTIZATION = re.compile(r"quantized::\w+_dynamic\(|aten::quantized_(lstm|gru)\(")


class TorchScriptModel(Graph):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._device = source.placement.device
        try:
            # Like Triton, do not call eval(): the model stays in the mode in which it was saved.
            self._module = torch.jit.load(str(source.file), map_location=self._device)
        except RuntimeError as error:
            raise LoadError(
                f"{source.file.name} cannot be read as TorchScript, which torch.jit.save writes. "
                f"{summary(error)}"
            ) from None
        self.settle()
        setting = self.config["parameters"].get("DISABLE_OPTIMIZED_EXECUTION", {})
        self._optimizes = setting.get("string_value", "").lower() not in ("true", "on", "1")
        self._order = self._arguments([*self.inputs, *self.counts])
        self._positions = _positions(list(self.outputs))

    def forward(self, inputs: Arrays) -> Arrays:
        given = {name: self._argument(name, values) for name, values in inputs.items()}
        if lacking := [name for name in self._order or () if name not in given]:
            raise BadRequest(f"The model {self.name} needs the input {lacking[0]!r}.")
        arguments = [given[name] for name in self._order] if self._order else [given]
        try:
            with torch.no_grad(), torch.jit.optimized_execution(self._optimizes):  # pyright: ignore
                returned = self._module(*arguments)
        except (RuntimeError, torch.jit.Error) as error:  # pyright: ignore
            # TorchScript puts its own traceback first.
            reason = str(error).strip().rpartition("\n")[2]
            status = 507 if "out of memory" in reason else 500
            raise RequestError(f"The model {self.name} failed: {reason[:600]}", status) from error
        returned = returned if isinstance(returned, tuple) else (returned,)
        return {
            name: self._output(name, returned[position : position + 1])
            for name, position in self._positions.items()
        }

    def quantizes_dynamically(self) -> bool:
        return bool(_DYNAMIC_QUANTIZATION.search(str(self._module.inlined_graph)))

    def _arguments(self, names: list[str]) -> list[str] | None:
        """The inputs in the order of forward's arguments, or None if it takes one dict."""
        declared = self._module.forward.schema.arguments[1:]
        if len(declared) == 1 and declared[0].type.kind() == "DictType":
            return None
        expected, positions = [each.name for each in declared], _positions(names)
        if set(names) == set(expected):
            return expected
        if sorted(positions.values()) != list(range(len(expected))):
            raise LoadError(
                f"forward takes {', '.join(expected)}, and config.pbtxt has the inputs "
                f"{', '.join(names)}. Give it one for each argument, by its name or as NAME__0."
            )
        return sorted(names, key=positions.__getitem__)

    def _argument(self, name: str, values: np.ndarray) -> Any:
        if values.dtype == object:
            return tensors.decoded(name, values).reshape(-1).tolist()
        # Copy, because the model may modify its input.
        return torch.from_numpy(values.copy()).to(self._device)

    def _output(self, name: str, returned: Sequence[Any]) -> np.ndarray:
        value = returned[0] if returned else None
        if isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16:
            # Copy, because the tensor may be a buffer that the model's next call overwrites.
            values = np.array(value.detach().cpu().numpy(), order="C")
        elif isinstance(value, list) and all(isinstance(each, str) for each in value):
            values = tensors.objects([each.encode() for each in value])
        else:
            raise RequestError(
                f"The model {self.name} gave nothing that can be the output {name!r}. It must "
                "return a tensor, a list of strings, or a tuple with one of those for each output."
            )
        expected = tensors.datatype_of(self.outputs[name]["data_type"])
        if (found := tensors.DATATYPES.get(values.dtype, values.dtype)) != expected:
            raise BadRequest(f"The output {name!r} is {found}, and config.pbtxt says {expected}.")
        return values


def _positions(names: list[str]) -> dict[str, int]:
    """Map names to positions: by the N of NAME__N if all have one, or else by config order."""
    numbers = [name.partition("__")[2] for name in names]
    if all(re.fullmatch("[0-9]+", each) for each in numbers):
        return dict(zip(names, map(int, numbers)))
    return {name: place for place, name in enumerate(names)}
