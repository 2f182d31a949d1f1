"""Runs SavedModels in this process, and answers as Cortex's TensorFlow Serving client did."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any, Optional, Tuple

import numpy as np
from google.protobuf import json_format

from ....configs import LoadError
from ....configs.cortex import Api
from ....sources import layout
from ....sources.fetching import archives
from ...batching.scheduler import BatchedCall
from ...errors import BadRequest
from ...planning.archive import Archive
from ...runtimes import saved_model
from ...runtimes.saved_model import Arrays, SavedModel, tf
from ...worker.placement import Placement
from .clients import RuntimeClient, VersionName
from .storage import Storage
from .versions import Version

_Call = Tuple[Optional[str], VersionName, Arrays]
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class TensorFlowClient(RuntimeClient):
    def __init__(
        self, api: Api, storage: Storage, archive: Archive, placement: Placement, folder: Path
    ) -> None:
        self._max_bytes = archive.max_bytes
        self._batched = BatchedCall(self._run, archive.options.batch.max_size or 1)
        super().__init__(api, storage, archive, placement, folder)

    def predict(
        self, model_input: Any, model_name: str | None = None, model_version: VersionName = "latest"
    ) -> dict[str, list[Any]]:
        arrays = _converted(model_input, self._get(model_name, model_version))
        call = (model_name, model_version, arrays)
        if self._api.batches_requests and (batch := saved_model.batch_of(arrays)):
            outputs = self._batched(call, key=(model_name, model_version, batch[0]), rows=batch[1])
        else:
            (outputs,) = self._run([call])
        return {name: _flattened(array) for name, array in outputs.items()}

    def handler_signatures(self) -> tuple[Any, Any]:
        definitions = self._get(None, "latest")["signature_def"]
        return definitions, definitions

    @property
    def metadata(self) -> dict[str, Any]:
        if self.caching:
            return super().metadata
        fields = ("disk_path", "signature_def", "signature_key", "input_signatures")
        return {
            f"{name}-{number}": {field: self._get(name, number)[field] for field in fields}
            for name, known in super().metadata.items()
            for number in known["versions"]
        }

    def _run(self, batch_calls: list[_Call]) -> list[Arrays]:
        name, version, _ = batch_calls[0]
        calls = [arrays for _, _, arrays in batch_calls]
        return saved_model.run_together(self._get(name, version)["signature"], calls)

    def _load(self, folder: Path, version: Version) -> dict[str, Any]:
        if zipped := next(folder.glob("*.zip"), None):
            archives.unpack(zipped, folder, self._max_bytes, version.address)
            zipped.unlink()
        folder = layout.unwrap(folder)
        model = SavedModel(folder)
        key = _signature_key(list(model.signatures), version.signature_key)
        return {
            "name": version.name,
            "signature": model.signatures[key],
            "disk_path": str(folder),
            "signature_def": {
                name: json_format.MessageToDict(each.definition)
                for name, each in model.signatures.items()
            },
            "signature_key": key,
            "input_signatures": {
                name: {"shape": each.shape or [], "type": each.dtype.name}
                for name, each in model.signatures[key].inputs.items()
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
    inputs = model["signature"].inputs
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
    for name, wanted in inputs.items():
        try:
            arrays[name] = tf.make_ndarray(tf.make_tensor_proto(given[name], wanted.dtype))
        except (TypeError, ValueError, OverflowError) as error:
            raise BadRequest(
                f"the input '{name}' must be {wanted.dtype.name}: {str(error)[:200]}"
            ) from None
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
