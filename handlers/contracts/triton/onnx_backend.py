"""Triton's onnxruntime backend."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np
import onnxruntime

from ....configs import LoadError
from ...runtimes import onnx_sessions
from . import config as configs
from . import tensors
from .graphs import Graph
from .models import Arrays, Source

_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}


class OnnxModel(Graph):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        onnx_sessions.use_device(source.placement)
        options = onnxruntime.SessionOptions()
        level = _LEVELS.get(self.config["optimization"].get("graph", {}).get("level"))
        if level:
            options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        self._session = onnx_sessions.open_session(str(source.file), source.placement, options)
        self._nodes = {"input": self._session.get_inputs(), "output": self._session.get_outputs()}
        if not configs.is_complete(self.config):
            self._complete()
        self.settle()
        self._compare()
        # config.pbtxt cannot describe a scalar, so it declares scalars with the dims [1].
        self._scalars = {node.name for node in self._nodes["input"] if not node.shape}

    def forward(self, inputs: Arrays) -> Arrays:
        feed = {}
        for name, values in inputs.items():
            is_scalar = name in self._scalars and values.size == 1 and not self.has_rows
            values = tensors.decoded(name, values) if values.dtype == object else values
            feed[name] = values.reshape(()) if is_scalar else values
        outputs = dict(zip(self.outputs, self._session.run(list(self.outputs), feed)))
        for name, values in outputs.items():
            if values.ndim == 0 and not self.has_rows:
                values = outputs[name] = values.reshape([1] * len(self.outputs[name]["dims"]))
            if values.dtype == object:
                outputs[name] = tensors.encoded(values)
        return outputs

    def quantizes_dynamically(self) -> bool:
        """Search the file for the operator's name, because ONNX Runtime does not list operators."""
        with self.source.file.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with content:
            return content.find(b"DynamicQuantize") >= 0

    def _complete(self) -> None:
        config = self.config
        if all(_shape(node)[:1] == [-1] for nodes in self._nodes.values() for node in nodes):
            usual = self.source.server.settings.default_max_batch_size
            config["max_batch_size"] = config["max_batch_size"] or usual
            if config["max_batch_size"] > 1:
                config.setdefault("dynamic_batching", {})
        elif config["max_batch_size"]:
            raise LoadError("Not all of its tensors have a free first axis. Remove max_batch_size.")
        has_rows = config["max_batch_size"] > 0
        for side, nodes in self._nodes.items():
            for node in [] if config[side] else nodes:
                dims = _shape(node)[has_rows:]
                tensor = {"name": node.name, "data_type": _data_type(node), "dims": dims or [1]}
                reshape = {"reshape": {"shape": []}} if has_rows and not dims else {}
                config[side].append({**tensor, **reshape})

    def _compare(self) -> None:
        for node in self._nodes["input"]:
            if node.name not in {*self.inputs, *self.counts}:
                raise LoadError(f"config.pbtxt lacks the graph's input {node.name}.")
        overridable = self._session.get_overridable_initializers()
        for side, nodes in self._nodes.items():
            known = {node.name: node for node in [*overridable, *nodes]}
            for each in self.config[side]:
                if (node := known.get(name := each["name"])) is None:
                    raise LoadError(f"The graph has no {side} {name}, only {', '.join(known)}.")
                shape = configs.full_shape(self.config, configs.inner_dims(each))
                is_free = not node.shape or name in {*self.ragged, *self.scattered}
                fits = is_free or (
                    configs.fits(shape, _shape(node))
                    and (not self.has_rows or _shape(node)[0] == -1)
                )
                if not fits or each["data_type"] != _data_type(node):
                    raise LoadError(
                        f"The {side} {name} is {_data_type(node)} {_shape(node)} in the graph, "
                        f"and config.pbtxt makes it {each['data_type']} {shape}. A max_batch_size "
                        "above 0 puts a free axis before `dims`."
                    )


def _shape(node: Any) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in node.shape]


def _data_type(node: Any) -> str:
    by_name = {np.dtype(dtype).name: name for dtype, name in tensors.DATATYPES.items()}
    if datatype := by_name.get(onnx_sessions.dtype_of(node)):
        return tensors.declared_as(datatype)
    raise LoadError(
        f"The graph's {node.name} is a {node.type}, which a request or reply cannot carry. Export "
        "the model with plain tensors, as with `zipmap: False`."
    )
