"""SavedModels in this process, answering as Cortex's client of TensorFlow Serving did."""

import base64
import os
from pathlib import Path
from typing import Any

import numpy as np

# Otherwise TensorFlow takes the whole GPU, which other models may share.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

import tensorflow
from google.protobuf import json_format
from tensorflow.core.protobuf import saved_model_pb2

from ...configs import LoadError
from ...configs.cortex import Api
from ...sources import archives, layout
from ..contract import Archive, Placement
from ..errors import BadRequest
from ..joining import SharedCall
from .clients import RuntimeClient, VersionName
from .storage import Storage
from .versions import Version

tf: Any = tensorflow

Arrays = dict[str, np.ndarray]
_Order = tuple[str | None, VersionName, Arrays]
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class TensorFlowClient(RuntimeClient):
    def __init__(
        self, api: Api, storage: Storage, archive: Archive, placement: Placement, folder: Path
    ) -> None:
        if placement.gpu and not tf.config.list_physical_devices("GPU"):
            raise LoadError(
                "A GPU is assigned, but TensorFlow sees none. Install tensorflow[and-cuda]."
            )
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(placement.threads))
        self._max_bytes = archive.max_bytes
        self._shared = SharedCall(self._run, archive.args.batch.max_size or 1)
        super().__init__(api, storage, archive, placement, folder)

    def predict(
        self, model_input: Any, model_name: str | None = None, model_version: VersionName = "latest"
    ) -> dict[str, list[Any]]:
        arrays = _converted(model_input, self._get(model_name, model_version))
        rows = {len(array) if array.ndim else 0 for array in arrays.values()}
        order = (model_name, model_version, arrays)
        if self._api.batches_requests and len(rows) == 1 and 0 not in rows:
            key = (model_name, model_version, *((name, a.shape[1:]) for name, a in arrays.items()))
            outputs = self._shared(order, key=key, rows=rows.pop())
        else:
            (outputs,) = self._run([order])
        return {name: _flattened(array) for name, array in outputs.items()}

    def handler_signatures(self) -> tuple[Any, Any]:
        definitions = self._get(None, "latest")["signature_def"]
        return definitions, definitions

    def info(self, key: str) -> Any:
        if key != "model_metadata" or self.caching:
            return super().info(key)
        shown = ("disk_path", "signature_def", "signature_key", "input_signatures")
        return {
            f"{name}-{number}": {field: self._get(name, number)[field] for field in shown}
            for name, known in self.metadata.items()
            for number in known["versions"]
        }

    def _run(self, orders: list[_Order]) -> list[Arrays]:
        name, version, joined = orders[0]
        if len(orders) > 1:
            joined = {
                key: np.concatenate([arrays[key] for _, _, arrays in orders]) for key in joined
            }
        try:
            tensors = self._get(name, version)["function"](
                **{k: tf.constant(v) for k, v in joined.items()}
            )
        except (tf.errors.InvalidArgumentError, TypeError) as error:
            raise BadRequest(
                f"the model cannot take this input: {' '.join(str(error).split())[-400:]}"
            ) from None
        outputs = {key: np.asarray(t.numpy(), t.dtype.as_numpy_dtype) for key, t in tensors.items()}
        if len(orders) == 1:
            return [outputs]
        ends = np.cumsum([len(next(iter(arrays.values()))) for _, _, arrays in orders])
        if any(array.shape[:1] != (ends[-1],) for array in outputs.values()):
            raise ValueError("an output has no row for each input row, so each call runs alone")
        pieces = {key: np.split(array, ends[:-1]) for key, array in outputs.items()}
        return [{key: each[index] for key, each in pieces.items()} for index in range(len(orders))]

    def _load(self, folder: Path, version: Version) -> dict[str, Any]:
        if zipped := next(folder.glob("*.zip"), None):
            archives.unpack(zipped, folder, self._max_bytes, version.address)
            zipped.unlink()
        folder = layout.unwrap(folder)
        saved: Any = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())  # pyright: ignore
        graph = next(each for each in saved.meta_graphs if "serve" in each.meta_info_def.tags)
        loaded = tf.saved_model.load(str(folder), tags=list(graph.meta_info_def.tags))
        key = _signature_key(list(loaded.signatures), version.signature_key)
        inputs = {
            name: (
                tf.as_dtype(info.dtype),
                None if info.tensor_shape.unknown_rank else [d.size for d in info.tensor_shape.dim],
            )
            for name, info in graph.signature_def[key].inputs.items()
        }
        return {
            "name": version.name,
            "owner": loaded,  # Its variables live only as long as it does.
            "function": loaded.signatures[key],
            "inputs": inputs,
            "disk_path": str(folder),
            "signature_def": {
                k: json_format.MessageToDict(graph.signature_def[k]) for k in loaded.signatures
            },
            "signature_key": key,
            "input_signatures": {
                n: {"shape": shape or [], "type": dtype.name}
                for n, (dtype, shape) in inputs.items()
            },
        }


def _signature_key(available: list[str], configured: str | None) -> str:
    choices = (
        [configured]
        if configured
        else available
        if len(available) == 1
        else ["predict", "serving_default"]
    )
    for key in choices:
        if key in available:
            return key
    raise LoadError(f"Set signature_key to one of the model's signatures: {', '.join(available)}.")


def _converted(given: Any, model: dict[str, Any]) -> Arrays:
    inputs = model["inputs"]
    if not isinstance(given, dict):
        raise BadRequest(f"expected a dictionary with the keys {sorted(inputs)}")
    for problem, names in (
        ("missing", inputs.keys() - given.keys()),
        ("unexpected", given.keys() - inputs.keys()),
    ):
        if names:
            raise BadRequest(
                f"{problem} key '{min(map(str, names))[:200]}' for model '{model['name']}'"
            )
    arrays = {}
    for name, (dtype, shape) in inputs.items():
        try:
            array = tf.make_ndarray(tf.make_tensor_proto(given[name], dtype))
        except (TypeError, ValueError, OverflowError) as error:
            raise BadRequest(
                f"the input '{name}' must be {dtype.name}: {str(error)[:200]}"
            ) from None
        # TensorFlow Serving takes a scalar for a vector, and callers rely on it.
        arrays[name] = array.reshape((1,) * (len(shape or ()) - array.ndim) + array.shape)
    return arrays


def _flattened(array: np.ndarray) -> list[Any]:
    """A tensor's values as protobuf writes them in JSON."""
    flat = array.ravel()
    if flat.dtype.kind == "O":
        return [base64.b64encode(value).decode() for value in flat]
    if flat.dtype == np.int64:
        return flat.astype(str).tolist()
    if flat.dtype.kind == "f":
        return [_NOT_FINITE.get(text) or float(text) for text in flat.astype(str).tolist()]
    return flat.tolist()
