"""Stand-ins for `sagemaker_inference`, over rehost's own codecs and errors."""

import http
import importlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .. import media
from ..codecs import arrays, text
from ..errors import RequestError, UnsupportedContentType
from . import entry, hooks
from .context import Context

CONTENT_TYPES = {
    "JSON": media.JSON,
    "CSV": media.CSV,
    "NPY": media.NPY,
    "NPZ": media.NPZ,
    "OCTET_STREAM": media.OCTET_STREAM,
    "ANY": "*/*",
    "UTF8_TYPES": [media.JSON, media.CSV],
}


class UnsupportedFormatError(UnsupportedContentType):
    def __init__(self, content_type: str, **_: Any) -> None:
        super().__init__(f"Content type {content_type} is not supported by this framework.")


class BaseInferenceToolkitError(RequestError):
    def __init__(self, status_code: int, message: str, phrase: str) -> None:
        super().__init__(str(message), int(status_code))
        self.status_code, self.phrase = status_code, phrase


class GenericInferenceToolkitError(BaseInferenceToolkitError):
    def __init__(
        self, status_code: int, message: str | None = None, phrase: str | None = None
    ) -> None:
        known = {status.value: status.phrase for status in http.HTTPStatus}
        message = message or known.get(status_code, "Invalid Request")
        super().__init__(status_code, message, phrase or message)


class DefaultInferenceHandler:
    def default_model_fn(self, model_dir: str, context: Any = None) -> Any:
        raise NotImplementedError("Define model_fn: the generic toolkit has no default.")

    def default_input_fn(self, input_data: Any, content_type: str, context: Any = None) -> Any:
        return arrays.decode(input_data, content_type)

    def default_predict_fn(self, data: Any, model: Any, context: Any = None) -> Any:
        raise NotImplementedError("Define predict_fn: the generic toolkit has no default.")

    def default_output_fn(self, prediction: Any, accept: str, context: Any = None) -> Any:
        chosen = media.choose(accept, arrays.ENCODABLE)
        return arrays.encode(prediction, chosen), chosen


class Transformer:
    """Runs hooks for a `handle(data, context)` service that a container's author wrote."""

    def __init__(self, default_inference_handler: Any = None) -> None:
        self._defaults = default_inference_handler or DefaultInferenceHandler()
        self._hooks: dict[str, hooks.Hook] = {}
        self._model: Any = None

    def validate_and_initialize(self, model_dir: str | None = None, context: Any = None) -> None:
        if self._hooks:
            return
        name = Path(os.environ.get("SAGEMAKER_PROGRAM", "inference.py")).stem
        found = any(Path(folder, f"{name}.py").is_file() for folder in sys.path)
        script = importlib.import_module(name) if found else None
        for hook in entry.HOOKS:
            if function := getattr(script, hook, None) or getattr(
                self._defaults, f"default_{hook}", None
            ):
                self._hooks[hook] = hooks.bind(hook, function, context)
        self._model = self._hooks["model_fn"](model_dir or os.getcwd())

    def transform(self, data: Sequence[dict[str, Any]], context: Context) -> list[Any]:
        self.validate_and_initialize(context.system_properties["model_dir"], context)
        return [self._transform_one(index, context) for index in range(len(data))]

    def _transform_one(self, index: int, context: Context) -> Any:
        request = context.request_processor[index].request
        accept = request.headers.get("accept", "*/*").replace("*/*", media.JSON)
        kind = request.content_type
        body = (
            text.decode(request.body)
            if kind in (media.JSON, media.CSV)
            else bytearray(request.body)
        )
        if transform := self._hooks.get("transform_fn"):
            result = transform(self._model, body, kind, accept)
        else:
            data = hooks.as_decoder("input_fn", self._hooks["input_fn"])(body, kind)
            result = self._hooks["output_fn"](self._hooks["predict_fn"](data, self._model), accept)
        result, accept = result if isinstance(result, tuple) else (result, accept)
        context.set_response_content_type(index, media.label(accept, media.JSON))
        return result


class DefaultHandlerService:
    def __init__(self, transformer: Transformer | None = None) -> None:
        self._service = transformer or Transformer()

    def initialize(self, context: Context) -> None:
        self._service.validate_and_initialize(context.system_properties["model_dir"], context)

    def handle(self, data: Sequence[dict[str, Any]], context: Context) -> list[Any]:
        return self._service.transform(data, context)


def _parse_accept(accept: str) -> list[str]:
    return accept.replace(" ", "").split(",")


def _by_name(*classes: type) -> dict[str, type]:
    return {cls.__name__: cls for cls in classes}


_MODEL_DIR = os.environ.get("SM_MODEL_DIR", os.getcwd())
_CONTENT = {
    "content_types": CONTENT_TYPES,
    "decoder": {
        "decode": arrays.decode,
        "_json_to_numpy": arrays.from_json,
        "_csv_to_numpy": partial(arrays.decode, content_type=media.CSV),
        "_npy_to_numpy": arrays.from_npy,
    },
    "encoder": {"encode": arrays.encode, "SUPPORTED_CONTENT_TYPES": set(arrays.ENCODABLE)},
    "errors": _by_name(
        UnsupportedFormatError, BaseInferenceToolkitError, GenericInferenceToolkitError
    ),
    "utils": {"parse_accept": _parse_accept},
    "environment": {"model_dir": _MODEL_DIR, "code_dir": os.path.join(_MODEL_DIR, "code")},
    "default_inference_handler": _by_name(DefaultInferenceHandler),
    "transformer": _by_name(Transformer),
    "default_handler_service": _by_name(DefaultHandlerService),
}
MODULES = {f"sagemaker_inference.{name}": members for name, members in _CONTENT.items()}
