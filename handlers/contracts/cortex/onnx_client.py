from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import datasets

from ....configs import LoadError
from ....sources import layout
from ....sources.compat import removeprefix, removesuffix
from ...errors import BadRequest
from ...worker.placement import Placement
from .clients import RuntimeClient, VersionName
from .versions import Version

_CUDA = "CUDAExecutionProvider"
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


class OnnxClient(RuntimeClient):
    def predict(
        self, model_input: Any, model_name: str | None = None, model_version: VersionName = "latest"
    ) -> list[Any]:
        model = self._get(model_name, model_version)
        inputs = model["signatures"]
        if not isinstance(model_input, dict):
            if len(inputs) > 1:
                raise BadRequest(
                    f"expected a dictionary with the keys {[each.name for each in inputs]}"
                )
            model_input = {inputs[0].name: model_input}
        for each in inputs:
            if each.name not in model_input:
                raise BadRequest(f"missing key '{each.name}' for model '{model['name']}'")
        feed = {each.name: _converted(model_input[each.name], each) for each in inputs}
        try:
            return model["session"].run([], feed)
        except Exception as error:
            if type(error).__name__ == "InvalidArgument":
                raise BadRequest(" ".join(str(error).split())) from None
            raise

    def get_model(
        self, model_name: str | None = None, model_version: VersionName = "latest"
    ) -> dict[str, Any]:
        return self._get(model_name, model_version)

    @property
    def session(self) -> Any:
        return self.get_model()["session"]

    @property
    def sessions(self) -> dict[str, Any]:
        return {name: self.get_model(name)["session"] for name in self.metadata}

    def handler_signatures(self) -> tuple[Any, Any]:
        return self.session.get_inputs(), self.session.get_outputs()

    def _load(self, folder: Path, version: Version) -> dict[str, Any]:
        (file,) = (path for path in layout.files(folder) if path.suffix == ".onnx")
        session = _session(str(file), self._placement)
        inputs = session.get_inputs()
        described = {each.name: {"shape": each.shape, "type": _dtype(each)} for each in inputs}
        return {
            "name": version.name,
            "session": session,
            "signatures": inputs,
            "input_signatures": described,
        }


def use_device(placement: Placement) -> None:
    """Fails unless an assigned GPU runs a kernel."""
    if not placement.gpu:
        return
    if _CUDA not in onnxruntime.get_available_providers():
        raise LoadError(
            "A GPU is assigned, but this ONNX Runtime is for CPUs. List onnxruntime-gpu under "
            "`requirements`, or set `gpus: 0`."
        )
    if hasattr(onnxruntime, "preload_dlls"):  # It came with 1.21.
        onnxruntime.preload_dlls()  # Finds the CUDA libraries that pip installed.
    probe = _session(datasets.get_example("sigmoid.onnx"), placement)
    probe.run([], {"x": np.zeros((3, 4, 5), np.float32)})


def _session(file: str, placement: Placement) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = placement.threads
    # Each session has its own threads, and idle ones must not hold the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    provider = _CUDA if placement.gpu else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(file, options, providers=[provider])
    if provider not in session.get_providers():  # It falls back to the CPU without an error.
        raise LoadError(
            "A GPU is assigned, but ONNX Runtime cannot load its CUDA libraries, which the log "
            "names. List onnxruntime-gpu[cuda,cudnn] under `requirements`, or set `gpus: 0`."
        )
    session.disable_fallback()  # Otherwise one failed call would move it to the CPU for good.
    return session


def _dtype(declared: Any) -> str:
    name: str = removesuffix(removeprefix(declared.type, "tensor("), ")")
    return _NUMPY_NAMES.get(name, name)


def _converted(value: Any, declared: Any) -> Any:
    if not declared.type.startswith("tensor("):
        return value
    dtype = np.dtype(_dtype(declared))
    try:
        if isinstance(value, np.ndarray) and (value.dtype.kind in "biuf") != (dtype.kind in "biuf"):
            raise TypeError(f"it is {value.dtype}")
        array = np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRequest(
            f"the input '{declared.name}' must be {dtype}: {str(error)[:200]}"
        ) from None
    # Cortex counts an unnamed dimension as 1, which fails on several rows; then it counts as any.
    for unnamed in (1, -1):
        shape = [d if isinstance(d, int) else unnamed if d is None else -1 for d in declared.shape]
        if shape.count(-1) > 1 or (not shape and array.size != 1):
            return array
        try:
            return array.reshape(shape)
        except ValueError:
            continue
    raise BadRequest(
        f"the input '{declared.name}' has the shape {list(array.shape)}, and the model takes "
        f"{declared.shape}"
    )
