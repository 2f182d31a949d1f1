"""An ensemble, whose steps pass tensors from one model to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....configs import LoadError
from . import config as configs
from .models import Call, Model, Result, Source


class Ensemble(Model):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settle()
        self._steps = [
            (step, source.server.model(step["model_name"], step["model_version"]))
            for step in configs.ordered_steps(self.config)
        ]
        # For each tensor, the member model that produces it, and that model's name for it.
        self._producers: dict[str, tuple[Model, str]] = {}
        for step, member in self._steps:
            configs.check_step(step, member.config)
            self._producers.update({v: (member, key) for key, v in step["output_map"].items()})
        self._check_types()

    def run(self, call: Call) -> Result:
        available = dict(call.inputs)
        for step, member, outputs in self._needed(call.outputs):
            inputs = {
                key: self._converted(available[name], name, member, member.inputs[key]["dims"])
                for key, name in step["input_map"].items()
                if name in available
            }
            result = member.infer(replace(call, inputs=inputs, outputs=outputs))
            available.update(
                {step["output_map"][key]: each for key, each in result.outputs.items()}
            )
        sequence = {
            "sequence_id": call.correlation_id,
            "sequence_start": bool(call.flags & 1),
            "sequence_end": bool(call.flags & 2),
        }
        outputs = {
            name: self._converted(
                available[name], name, self, configs.inner_dims(self.outputs[name])
            )
            for name in sorted(available.keys() & call.outputs)  # A script may leave an output out.
        }
        return Result(outputs, sequence if outputs else {})

    def labels(self, output: str) -> Sequence[bytes]:
        member, its_name = self._producers.get(output, (None, ""))
        return super().labels(output) or (member.labels(its_name) if member else ())

    def _needed(self, outputs: Sequence[str]) -> list[tuple[dict[str, Any], Model, list[str]]]:
        """Return the steps needed to produce `outputs`, each with the outputs needed from it."""
        wanted, found = set(outputs), []
        for step, member in reversed(self._steps):
            if own := [key for key, name in step["output_map"].items() if name in wanted]:
                wanted.update(step["input_map"].values())
                found.append((step, member, own))
        return found[::-1]

    def _converted(self, values: np.ndarray, name: str, to: Model, dims: list[int]) -> np.ndarray:
        """Add or remove a batch axis of size 1, if only one of the two models has that axis."""
        has_rows = self._producers.get(name, (self,))[0].has_rows
        if has_rows == to.has_rows:
            return values
        if to.has_rows:
            return values[None] if configs.fits(values.shape, dims) else values
        is_one = values.shape[:1] == (1,) and not configs.fits(values.shape, dims)
        return values.reshape(values.shape[1:]) if is_one else values

    def _check_types(self) -> None:
        declared = [*self.inputs.items(), *self.outputs.items()]
        for step, member in self._steps:
            declared += [(name, member.inputs[key]) for key, name in step["input_map"].items()]
            declared += [(name, member.outputs[key]) for key, name in step["output_map"].items()]
        types: dict[str, str] = {}
        for name, tensor in declared:
            if (first := types.setdefault(name, tensor["data_type"])) != tensor["data_type"]:
                raise LoadError(f"The tensor {name} is both {first} and {tensor['data_type']}.")
