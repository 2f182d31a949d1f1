"""What ONNX and TorchScript models share: stacking requests' rows, and ragged batches."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np

from ...batching.stacking import Named, Stacking
from ...errors import RequestError
from . import config as configs
from . import tensors
from .models import Arrays, Call, Model, Result


class Graph(Model):
    def settle(self) -> None:
        super().settle()
        self.ragged = {name for name, each in self.inputs.items() if each["allow_ragged_batch"]}
        self.counts = {name: e for e in self.config["batch_input"] for name in e["target_name"]}
        self.scattered = {
            name: each["source_input"][0]
            for each in self.config["batch_output"]
            for name in each["target_name"]
        }
        if self.max_joined_rows > 1 and (obstacle := self._why_not_batchable()):
            self.why_alone, self.max_joined_rows = obstacle, 1
        joins = self.max_joined_rows > 1
        self._predict = Stacking(self._forward, self.max_joined_rows) if joins else self._forward

    @abstractmethod
    def forward(self, inputs: Arrays) -> Arrays:
        """Return every output in the config, without modifying the inputs."""

    @abstractmethod
    def quantizes_dynamically(self) -> bool:
        """Whether the model rounds its activations by the range of their whole batch."""

    def run(self, call: Call) -> Result:
        inputs = Named(call.inputs)
        inputs.update({name: inputs[name].reshape(-1) for name in self.ragged & inputs.keys()})
        inputs.update({name: self._batch_input(each, call) for name, each in self.counts.items()})
        outputs, rows = self._predict(inputs), self.rows(call.inputs)
        for name, source in self.scattered.items():
            dims = configs.full_shape(self.config, self.outputs[name]["dims"])
            given = dict(enumerate(call.inputs[source].shape))
            shape = [given[axis] if size == -1 else size for axis, size in enumerate(dims)]
            outputs[name] = outputs[name].reshape(shape)
        for name in call.outputs:
            if self.has_rows and outputs[name].shape[:1] != (rows,):
                raise RequestError(
                    f"The model {self.name} made the output {name!r} of shape "
                    f"{list(outputs[name].shape)} for a batch of {rows}. If its first axis is not "
                    "the batch, set max_batch_size to 0."
                )
        return Result(outputs)

    def _why_not_batchable(self) -> str:
        if self.ragged or self.counts or self.scattered:
            return "a ragged batch has no rows to cut apart"
        # Stacking's spot checks would miss this as long as the requests have similar value ranges.
        if self.quantizes_dynamically():
            return "dynamic quantization makes each row's answer depend on the others"
        return ""

    def _forward(self, inputs: Arrays) -> Named:
        return Named(sorted(self.forward(inputs).items()))  # Triton sorts outputs by name.

    def _batch_input(self, declared: dict[str, Any], call: Call) -> np.ndarray:
        """Compute a `batch_input` tensor, for a batch of one request."""
        kind, source = declared["kind"], call.inputs[declared["source_input"][0]]
        dtype = tensors.DTYPES[tensors.datatype_of(declared["data_type"])]
        if kind == "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
            return np.zeros(source.size, dtype)
        if kind.startswith("BATCH_ITEM_SHAPE"):
            shapes = np.array([source.shape[1:]] * len(source), dtype)
            return shapes.reshape(-1) if kind.endswith("FLATTEN") else shapes
        return np.array([0, source.size] if kind.endswith("WITH_ZERO") else [source.size], dtype)
