"""Opens a model's ONNX file with ONNX Runtime, on the device that the model was given."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import datasets

from ...configs import LoadError
from ...sources.compat import removeprefix, removesuffix
from ..worker.placement import Placement

_CUDA = "CUDAExecutionProvider"
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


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
    probe = open_session(datasets.get_example("sigmoid.onnx"), placement)
    probe.run([], {"x": np.zeros((3, 4, 5), np.float32)})


def open_session(file: str, placement: Placement, options: Any = None) -> Any:
    options = options or onnxruntime.SessionOptions()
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


def dtype_of(declared: Any) -> str:
    """numpy's name for the type of one of a session's inputs or outputs."""
    name: str = removesuffix(removeprefix(declared.type, "tensor("), ")")
    return _NUMPY_NAMES.get(name, name)
