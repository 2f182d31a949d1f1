"""Stand-ins for the container's own packages, which no longer import on current libraries."""

from __future__ import annotations

import logging
import os
from typing import Any

import numpy as np

from ...codecs import arrays, media, text
from ..container.partial import modules, refuse
from ..sagemaker.toolkit import CONTENT_TYPES, UnsupportedFormatError, json_to_numpy, model_folder
from .defaults import FlaskResponse, encode


class _ToolkitError(Exception):
    """The base of the stand-ins for the toolkit's exceptions, which all gave status 500."""

    def __init__(self, message: Any = None, caused_by: Exception | None = None) -> None:
        self.message, self.caused_by = message or str(caused_by), caused_by
        super().__init__(self.message)


def _errors(*names: str) -> dict[str, type]:
    return {name: type(name, (_ToolkitError,), {}) for name in names}


def _csv_to_numpy(string_like: text.Body, dtype: Any = None) -> np.ndarray:
    array = arrays.decode(string_like, media.CSV)
    return array.astype(dtype or (float if array.dtype.kind in "if" else str))


def _decode(obj: text.Body, content_type: str) -> Any:
    is_csv = media.essence(content_type) == media.CSV
    return _csv_to_numpy(obj) if is_csv else arrays.decode(obj, content_type)


def _input_fn(input_data: text.Body, content_type: str) -> Any:
    array = _decode(input_data, content_type)
    return (
        array.astype("float32") if media.essence(content_type) in (media.JSON, media.CSV) else array
    )


def _output_fn(prediction: Any, accept: str) -> FlaskResponse:
    chosen = media.choose(accept, arrays.ENCODABLE)
    return FlaskResponse(encode(prediction, chosen), mimetype=chosen)


_FRAMEWORK = {
    "content_types": CONTENT_TYPES,
    "encoders": {
        "decode": _decode,
        "encode": lambda array_like, content_type: encode(array_like, content_type),
        "json_to_numpy": json_to_numpy,
        "csv_to_numpy": _csv_to_numpy,
        "npy_to_numpy": arrays.from_npy,
        "array_to_json": text.write_json,
        "array_to_csv": lambda array_like: encode(array_like, media.CSV),
        "array_to_npy": arrays.to_npy,
    },
    "worker": {"Response": FlaskResponse},
    "errors": {"UnsupportedFormatError": UnsupportedFormatError, **_errors("ClientError")},
    "env": {
        "model_dir": property(lambda _: model_folder()),
        "code_dir": property(lambda _: os.getenv("SAGEMAKER_SUBMIT_DIRECTORY")),
    },
    "transformer": {"default_input_fn": _decode, "default_output_fn": _output_fn},
    "logging": {"get_logger": lambda: logging.getLogger("sagemaker-containers")},
}
# These modules train or start the server. Scripts import them, but do not use them for requests.
_UNUSED = "entry_point files functions mapping modules mpi params process runner server trainer"
_FRAMEWORK.update({name: {} for name in _UNUSED.split()})
_CONTAINER = {
    "exceptions": {
        "BaseToolkitError": _ToolkitError,
        **_errors("AlgorithmError", "PlatformError", "UserError"),
    },
    "serving": {
        "default_input_fn": _input_fn,
        "default_predict_fn": lambda input_data, model: model.predict(input_data),
        "default_output_fn": _output_fn,
    },
    **{name: {} for name in ("handler_service", "serving_mms", "training")},
}
# A script that is also used for training imports `training_env` by name.
_TRAINING = {"training_env": lambda *_: refuse("sagemaker_containers", "training_env")}
MODULES = {
    "sagemaker_containers": _TRAINING,
    "sagemaker_containers.beta.framework": _TRAINING,
    **modules("sagemaker_containers.beta.framework", _FRAMEWORK),
    **modules("sagemaker_containers", {f"_{name}": each for name, each in _FRAMEWORK.items()}),
    **modules("sagemaker_containers", {"entry_point": {}}),
    **modules("sagemaker_sklearn_container", _CONTAINER),
}
