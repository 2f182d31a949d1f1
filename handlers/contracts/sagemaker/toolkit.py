"""Stand-ins for `sagemaker_inference`, over rehost's own codecs and errors."""

from __future__ import annotations

import http
import importlib
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....configs import LoadError
from ...codecs import arrays, media, text
from ...errors import RequestError, UnsupportedContentType
from ..container import entry, hooks
from ..container.context import Context
from ..container.partial import Partial, modules

CONTENT_TYPES = {
    "JSON": media.JSON,
    "CSV": media.CSV,
    "NPY": media.NPY,
    "NPZ": media.NPZ,
    "OCTET_STREAM": media.OCTET_STREAM,
    "ANY": "*/*",
    "UTF8_TYPES": [media.JSON, media.CSV],
}
_CONTENT_TYPE = re.compile("content-?type", re.IGNORECASE)
_PRIVATE_STEPS = {
    "_default_transform_fn", "_run_handler_function", "_validate_user_module_and_set_functions"
}  # fmt: skip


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


class Transformer(Partial):
    """Runs hooks for a `handle(data, context)` service that a container's author wrote."""

    def __init_subclass__(cls) -> None:
        for name in _PRIVATE_STEPS & vars(cls).keys():
            raise LoadError(
                f"{cls.__name__} overrides Transformer.{name}, which rehost would never call. "
                "Put that code in the script's hooks."
            )

    def __init__(self, default_inference_handler: Any = None) -> None:
        self._defaults = default_inference_handler or DefaultInferenceHandler()
        self._hooks: dict[str, hooks.Hook] = {}
        self._model: Any = None

    def validate_and_initialize(self, model_dir: str | None = None, context: Any = None) -> None:
        if self._hooks:
            return
        name = Environment().module_name
        found = any(Path(folder, f"{name}.py").is_file() for folder in sys.path)
        script = importlib.import_module(name) if found else None
        for hook in entry.HOOKS:
            if function := getattr(script, hook, None) or getattr(
                self._defaults, f"default_{hook}", None
            ):
                self._hooks[hook] = hooks.bind(hook, function, context)
        entry.check_combination(vars(script) if script else (), f"{name}.py")
        model_dir = model_dir or os.getcwd()
        if before := self._hooks.get("pre_model_fn"):
            before(model_dir)
        self._model = self._hooks["model_fn"](model_dir)
        if warm_up := self._hooks.get("model_warmup_fn"):
            warm_up(model_dir, self._model)

    def transform(self, data: Sequence[dict[str, Any]], context: Context) -> list[Any]:
        self.validate_and_initialize(context.system_properties["model_dir"], context)
        return [self._transform_one(each, index, context) for index, each in enumerate(data or [])]

    def _transform_one(self, item: dict[str, Any], index: int, context: Context) -> Any:
        request = context.request_processor[index].request
        accept = request.headers.get("accept", "")
        accept = Environment().default_accept if accept in ("", "*/*") else accept
        # The service may have replaced the body. A form has no "body" field, so its raw bytes are
        # used.
        body, kind = item.get("body", bytearray(request.body)), request.content_type
        if kind in (media.JSON, media.CSV):
            body = text.decode(body if isinstance(body, (bytes, bytearray, str)) else request.body)
        if transform := self._hooks.get("transform_fn"):
            result = transform(self._model, body, kind, accept)
        else:
            data = hooks.as_decoder("input_fn", self._hooks["input_fn"])(body, kind)
            result = self._hooks["output_fn"](self._hooks["predict_fn"](data, self._model), accept)
        result, accept = result[:2] if isinstance(result, tuple) else (result, accept)
        context.set_response_content_type(index, media.label(accept, media.JSON))
        return result


class DefaultHandlerService:
    def __init__(self, transformer: Transformer | None = None) -> None:
        self._service = transformer or Transformer()

    def initialize(self, context: Context) -> None:
        self._service.validate_and_initialize(context.system_properties["model_dir"], context)

    def handle(self, data: Sequence[dict[str, Any]], context: Context) -> list[Any]:
        return self._service.transform(data, context)


def json_to_numpy(string_like: text.Body, dtype: Any = None) -> np.ndarray:
    return np.asarray(arrays.from_json(string_like), dtype)


def _content_type_header(request_property: Mapping[str, str]) -> str | None:
    names = (name for name in request_property if _CONTENT_TYPE.match(name))
    return next((request_property[name] for name in names), None)


def _read_file(path: str, mode: str = "r") -> Any:
    with open(path, mode) as file:
        return file.read()


def _write_file(path: str, data: Any, mode: str = "w") -> None:
    with open(path, mode) as file:
        file.write(data)


class Environment(Partial):
    def __init__(self) -> None:
        self.module_name = Path(os.environ.get("SAGEMAKER_PROGRAM", "inference.py")).stem
        self.default_accept = os.environ.get("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", media.JSON)
        self.model_server_timeout = int(os.environ.get("SAGEMAKER_MODEL_SERVER_TIMEOUT", 60))
        self.model_server_workers = os.environ.get("SAGEMAKER_MODEL_SERVER_WORKERS")


def by_name(*classes: type) -> dict[str, type]:
    return {cls.__name__: cls for cls in classes}


def model_folder() -> str:
    return os.environ.get("SM_MODEL_DIR", os.getcwd())


_CONTENT = {
    "content_types": CONTENT_TYPES,
    "decoder": {
        "decode": lambda obj, content_type: arrays.decode(obj, content_type),
        "_json_to_numpy": json_to_numpy,
        "_csv_to_numpy": lambda body, dtype=None: np.asarray(arrays.decode(body, media.CSV), dtype),
        "_npy_to_numpy": arrays.from_npy,
        "_npz_to_sparse": arrays.from_npz,
    },
    "encoder": {
        "encode": lambda array_like, content_type: arrays.encode(array_like, content_type),
        "SUPPORTED_CONTENT_TYPES": set(arrays.ENCODABLE),
        "_array_to_json": text.write_json,
        "_array_to_csv": lambda array_like: arrays.encode(array_like, media.CSV),
        "_array_to_npy": arrays.to_npy,
    },
    "errors": by_name(
        UnsupportedFormatError, BaseInferenceToolkitError, GenericInferenceToolkitError
    ),
    "utils": {
        "parse_accept": lambda accept: accept.replace(" ", "").split(","),
        "remove_crlf": lambda illegal_string: re.sub("[\r\n]", " ", illegal_string),
        "retrieve_content_type_header": _content_type_header,
        "read_file": _read_file,
        "write_file": _write_file,
    },
    "environment": {
        "Environment": Environment,
        "base_dir": property(lambda _: os.path.dirname(model_folder())),
        "model_dir": property(lambda _: model_folder()),
        "code_dir": property(lambda _: os.path.join(model_folder(), "code")),
    },
    "logging": {
        "get_logger": lambda: logging.getLogger("sagemaker-inference"),
        "configure_logger": lambda: None,  # The worker has already configured logging.
    },
    "default_inference_handler": by_name(DefaultInferenceHandler),
    "transformer": by_name(Transformer),
    "default_handler_service": by_name(DefaultHandlerService),
    # These modules only start the server. They are empty, so that a handler can still import them.
    "model_server": {},
    "parameters": {},
}
MODULES = modules("sagemaker_inference", _CONTENT)
