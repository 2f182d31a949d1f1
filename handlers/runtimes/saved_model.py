"""A SavedModel in this process, run as TensorFlow Serving runs it: a session on its graph.

Python's own loader rebuilds the saved objects and checks every signature, and so refuses models
that the server takes.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Dict

import numpy as np

# Otherwise TensorFlow takes the whole GPU, which other models may share.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

import tensorflow
from tensorflow.core.protobuf import config_pb2, meta_graph_pb2, saved_model_pb2

from ...configs import LoadError
from ..errors import BadRequest, summary
from ..worker.placement import Placement
from . import custom_ops

tf: Any = tensorflow

_INIT_SIGNATURE = "__saved_model_init_op"
_VARIABLE_OPS = ("VarHandleOp", "Variable", "VariableV2")

Arrays = Dict[str, np.ndarray]


@dataclass(frozen=True)
class Input:
    dtype: Any  # TensorFlow's
    shape: list[int] | None  # None if even the rank is unknown


class Signature:
    def __init__(self, definition: Any, session: Any) -> None:
        self.definition, self._session = definition, session
        self._outputs = list(definition.outputs)

    @cached_property
    def inputs(self) -> dict[str, Input]:
        """Read on first use, so that a broken signature fails only its own callers."""
        infos = [*self.definition.inputs.values(), *self.definition.outputs.values()]
        if not all(info.name for info in infos):
            raise BadRequest("The signature has a sparse or ragged tensor. Export a dense one.")
        return {
            name: Input(
                # Some exports state another type than the graph's, or none.
                self._session.graph.as_graph_element(_tensor_name(info)).dtype.base_dtype,
                None if info.tensor_shape.unknown_rank else [d.size for d in info.tensor_shape.dim],
            )
            for name, info in self.definition.inputs.items()
        }

    @cached_property
    def _function(self) -> Any:
        """`Session.run` would check each input's shape against the graph. The server does not."""
        options = config_pb2.CallableOptions(
            feed=[_tensor_name(self.definition.inputs[name]) for name in self.inputs],
            fetch=[_tensor_name(self.definition.outputs[name]) for name in self._outputs],
        )
        return self._session._make_callable_from_options(options)

    def __call__(self, arrays: Arrays) -> Arrays:
        try:
            values = self._function(*(arrays[name] for name in self.inputs))
        except (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError) as error:
            raise BadRequest(
                f"the model cannot take this input: {' '.join(error.message.split())[:400]}"
            ) from None
        # A scalar string arrives as bytes, whose trailing zeros numpy's own strings would drop.
        return {
            name: np.asarray(value, object if isinstance(value, bytes) else None)
            for name, value in zip(self._outputs, values)
        }


class SavedModel:
    def __init__(self, folder: Path) -> None:
        for package in custom_ops.packages(folder):
            _register_ops(package)
        saved: Any = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())  # pyright: ignore
        served = [each for each in saved.meta_graphs if "serve" in each.meta_info_def.tags]
        if not served:
            raise LoadError(f"{folder.name}/saved_model.pb has no graph with the tag serve.")
        meta = min(served, key=lambda each: len(each.meta_info_def.tags))  # Not one for a TPU.
        session = _started(meta, folder)
        self.signatures = {
            key: Signature(definition, session)
            for key, definition in sorted(meta.signature_def.items())
            if key != _INIT_SIGNATURE
        }


def _tensor_name(info: Any) -> str:
    return info.name if ":" in info.name else f"{info.name}:0"


def _register_ops(package: str) -> None:
    """Loads only the kernels, since the packages' Python needs Keras 2 and clashes with much."""
    spec = importlib.util.find_spec(package.replace("-", "_"))
    try:
        if not (spec and spec.origin):
            raise ImportError("it is not installed")
        for library in Path(spec.origin).parent.glob(custom_ops.LIBRARIES[package]):
            tf.load_op_library(str(library))
    except (ImportError, tf.errors.OpError) as error:
        raise LoadError(
            f"The graph has operations of {package}, which TensorFlow {tf.__version__} cannot "
            f"load. List it under `requirements`, with its tensorflow. {summary(error)}"
        ) from None


def _started(meta: Any, folder: Path) -> Any:
    """A session with the variables restored and the tables filled."""
    for node in meta.graph_def.node:
        node.attr.pop("_output_shapes", None)  # Only Python's importer enforces these shapes.
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(meta.graph_def, name="")
    session = tf.compat.v1.Session(
        graph=graph, config=config_pb2.ConfigProto(allow_soft_placement=True)
    )
    assets = meta.asset_file_def or [
        meta_graph_pb2.AssetFileDef.FromString(each.value)
        for each in meta.collection_def["saved_model_assets"].any_list.value
    ]
    paths = {_tensor_name(a.tensor_info): str(folder / "assets" / a.filename) for a in assets}
    saver, checkpoint = meta.saver_def, folder / "variables" / "variables"
    has_variables = any(node.op in _VARIABLE_OPS for node in meta.graph_def.node)
    if saver.restore_op_name and (has_variables or checkpoint.with_suffix(".index").exists()):
        session.run(saver.restore_op_name, {**paths, saver.filename_tensor_name: str(checkpoint)})
    # Each of the three generations of the export format keeps its init op in a different place.
    initializers = [
        *(info.name for info in meta.signature_def[_INIT_SIGNATURE].outputs.values()),
        *meta.collection_def["saved_model_main_op"].node_list.value,
        *meta.collection_def["legacy_init_op"].node_list.value,
    ]
    session.run(initializers[:1], paths)
    return session


def use_device(placement: Placement) -> None:
    """Sets TensorFlow's threads, and fails unless an assigned GPU runs a kernel."""
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(placement.threads))
    if not placement.gpu:
        return
    try:
        with tf.Graph().as_default(), tf.device("/GPU:0"), tf.compat.v1.Session() as session:
            given = tf.compat.v1.placeholder(tf.float32, [1, 1])
            session.run(tf.sigmoid(tf.matmul(given, given)), {given: [[1]]})
    except tf.errors.OpError as error:
        raise LoadError(
            f"A GPU is assigned, but TensorFlow {tf.__version__} cannot use it. List "
            f"tensorflow[and-cuda] under `requirements`, or set `gpus: 0`. {summary(error)}"
        ) from None


def batch_of(arrays: Arrays) -> tuple[Hashable, int] | None:
    """Return a call's batching key and its number of rows, or None if it cannot be batched."""
    rows = {len(array) if array.ndim else 0 for array in arrays.values()}
    if len(rows) != 1 or 0 in rows:
        return None
    return tuple((name, array.shape[1:]) for name, array in arrays.items()), rows.pop()


def run_together(run: Callable[[Arrays], Arrays], calls: Sequence[Arrays]) -> list[Arrays]:
    if len(calls) == 1:
        return [run(calls[0])]
    outputs = run({name: np.concatenate([call[name] for call in calls]) for name in calls[0]})
    ends = np.cumsum([len(next(iter(call.values()))) for call in calls])
    if any(array.shape[:1] != (ends[-1],) for array in outputs.values()):
        raise ValueError("an output has no row for each input row, so each call runs alone")
    pieces = {name: np.split(array, ends[:-1]) for name, array in outputs.items()}
    return [{name: each[index] for name, each in pieces.items()} for index in range(len(calls))]
