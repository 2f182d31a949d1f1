"""Stands in for triton_python_backend_utils."""

from __future__ import annotations

import asyncio
import enum
import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...errors import RequestError, as_request_error
from ...metrics import Kind
from . import BACKEND_UTILS, scopes, tensors
from .auto_complete import ModelConfig
from .models import Arrays, Call, Model, Result

log = logging.getLogger("rehost")

_DTYPES = list(tensors.DTYPES.values())
_RELEASE_ALL = 1


class TritonModelException(Exception):
    pass


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE = range(5)
    UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(5, 8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        if not isinstance(message, (str, bytes)):
            raise TypeError("a TritonError's message must be a string")
        self._message = message.decode() if isinstance(message, bytes) else message
        self._code = code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


_STATUSES = {
    TritonError.INVALID_ARG: 400,
    TritonError.NOT_FOUND: 404,
    TritonError.INTERNAL: 500,
    TritonError.UNSUPPORTED: 501,
    TritonError.UNAVAILABLE: 503,
}
_CODES = {status: code for code, status in _STATUSES.items()}


class Tensor:
    def __init__(self, name: str, numpy_array: np.ndarray) -> None:
        if not isinstance(numpy_array, np.ndarray):
            raise TypeError(f"a Tensor takes a numpy array, not a {type(numpy_array).__name__}")
        if not name or not (numpy_array.dtype in _DTYPES or numpy_array.dtype.kind in "SU"):
            raise TritonModelException(f"{name!r} of {numpy_array.dtype} cannot be a tensor")
        self._name, self._array = name, numpy_array

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> np.ndarray:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(object if self._array.dtype.kind in "SU" else self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        if hasattr(self._array, "__dlpack__"):  # numpy has this from 1.22.
            return self._array.__dlpack__()
        return _torch().utils.dlpack.to_dlpack(_torch().from_numpy(self._array))

    def __dlpack__(self, stream: Any = None, **_: Any) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> Tensor:
        if "torch" in sys.modules:  # Unlike numpy, torch also accepts a tensor on a GPU.
            return Tensor(name, _torch().utils.dlpack.from_dlpack(tensor).cpu().numpy())
        if not hasattr(tensor, "__dlpack__"):
            capsule = tensor
            tensor = SimpleNamespace(__dlpack__=lambda **_: capsule)
        return Tensor(name, np.from_dlpack(tensor))


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        if not (error is None or isinstance(error, TritonError)):
            raise TypeError("a response's error must be a TritonError")
        self._outputs, self._error = _as_list(output_tensors), error
        self._parameters = _as_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._outputs)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return _as_json(self._parameters)


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        *,
        inputs: Sequence[Tensor],
        requested_output_names: Sequence[str],
        model_name: str,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: Any = None,
        trace: Any = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        outputs, parameters = sorted({*requested_output_names}), _as_parameters(parameters)
        self._call = Call({}, outputs, request_id, parameters, correlation_id, flags, timeout)
        self._inputs, self._model = _as_list(inputs), (model_name, model_version)
        self._sent: list[InferenceResponse] = []

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def requested_output_names(self) -> set[str]:
        return set(self._call.outputs)

    def request_id(self) -> str:
        return self._call.id

    def correlation_id(self) -> int | str:
        return self._call.correlation_id

    def flags(self) -> int:
        return self._call.flags

    def set_flags(self, flags: int) -> None:
        self._call.flags = flags

    def timeout(self) -> int:
        return self._call.timeout

    def parameters(self) -> str:
        return _as_json(self._call.parameters)

    def trace(self) -> Any:
        return SimpleNamespace(get_context=lambda: None)

    def is_cancelled(self) -> bool:
        return False

    def set_release_flags(self, flags: int) -> None:
        if flags != _RELEASE_ALL:
            _refuse("set_release_flags to reschedule a request")

    def get_response_sender(self) -> Any:
        def send(response: InferenceResponse | None = None, flags: int = 0) -> None:
            if response and self._sent:
                _refuse("a second response to one request, as a decoupled model sends")
            self._sent += filter(None, [response])

        return SimpleNamespace(send=send, is_cancelled=self.is_cancelled)

    def exec(self, decoupled: bool = False) -> Any:
        try:
            model = scopes.current().source.server.model(*self._model)
            result = model.infer(replace(self._call, inputs=_arrays(self._inputs)))
            response = InferenceResponse(_tensors(result.outputs), None, result.parameters)
        except Exception as error:
            failure = as_request_error(error)
            code = _CODES.get(failure.status, TritonError.INTERNAL)
            response = InferenceResponse(error=TritonError(failure.message, code))
        return iter([response]) if decoupled else response

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[Any]:
        """Run the call now and return a finished future, because the models share one thread."""
        future = asyncio.get_running_loop().create_future()
        future.set_result(self.exec(decoupled))
        return future


def request_for(call: Call, model: Model) -> InferenceRequest:
    request = InferenceRequest(
        inputs=_tensors(call.inputs),
        requested_output_names=(),
        model_name=model.name,
        model_version=model.source.version,
    )
    request._call = replace(call)
    return request


def outcome(request: InferenceRequest, returned: Any) -> Result | RequestError:
    """Return the script's response, whether it was returned or sent through the response sender."""
    response = request._sent[0] if request._sent and returned is None else returned
    if not isinstance(response, InferenceResponse):
        return RequestError(f"execute gave a {type(response).__name__}, not an InferenceResponse.")
    if error := response.error():
        return RequestError(error.message(), _STATUSES.get(error.code(), 400))
    wanted = [each for each in response._outputs if each.name() in request._call.outputs]
    return Result(_arrays(wanted), response._parameters)


class Logger:
    class LogLevel(enum.IntEnum):
        INFO, WARNING, ERROR, VERBOSE = logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG

    INFO, WARNING, ERROR, VERBOSE = LogLevel

    @staticmethod
    def log(message: str, level: int = logging.INFO) -> None:
        log.log(level, "%s", message)

    log_info, log_warn, log_error, log_verbose = (
        staticmethod(lambda message, level=level: log.log(level, "%s", message))
        for level in LogLevel
    )


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: Kind) -> None:
        self._kind: Kind = kind
        self._record = partial(scopes.current().source.placement.metrics.record, kind, name)
        self._metrics: dict[frozenset[tuple[str, str]], _Metric] = {}

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Any = None) -> _Metric:
        tags = dict(labels or {})
        metric = _Metric(self._kind, lambda value: self._record(value, tags))
        return self._metrics.setdefault(frozenset(tags.items()), metric)


class _Metric:
    def __init__(self, kind: Kind, record: Callable[[float], None]) -> None:
        self._kind, self._record, self._value = kind, record, 0.0

    def increment(self, value: float) -> None:
        self._value += value
        self._record(value if self._kind == "counter" else self._value)

    def set(self, value: float) -> None:
        self._value = float(value)
        self._record(value)

    observe = set

    def value(self) -> float:
        return self._value


class PreferredMemory(NamedTuple):
    preferred_memory_type: int
    preferred_device_id: int = 0


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((each for each in inference_request.inputs() if each.name() == name), None)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in inference_response.output_tensors() if each.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("input", ()) if each["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("output", ()) if each["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return model_config.get("model_transaction_policy", {}).get("decoupled", False)


TRITON_STRING_TO_NUMPY = {
    tensors.declared_as(name): bool if name == "BOOL" else dtype.type
    for name, dtype in tensors.DTYPES.items()
}


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return _DTYPES[data_type - 1].type if 1 <= data_type <= len(_DTYPES) else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(object if np.dtype(data_type).kind == "S" else data_type)
    return _DTYPES.index(dtype) + 1 if dtype in _DTYPES else None


def serialize_byte_tensor(input_tensor: np.ndarray) -> Any:
    if not input_tensor.size:
        return ()
    is_text = input_tensor.dtype.kind in "OS"
    return tensors.to_bytes(tensors.encoded(input_tensor)) if is_text else None


def deserialize_bytes_tensor(encoded_tensor: Any) -> np.ndarray:
    return tensors.strings_from(memoryview(encoded_tensor))


def get_model_dir() -> str:
    return str(scopes.current().source.file.parent)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    try:
        return scopes.current().source.server.model(model_name, int(model_version or -1)).is_ready()
    except RequestError:
        return False


def load_model(model_name: str, config: str = "", files: Any = None) -> None:
    if config or files:
        _refuse("load_model with a config or files")
    try:
        scopes.current().source.server.model(model_name)
    except RequestError as error:
        raise TritonModelException(error.message) from None


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _refuse("unload_model")


def _refuse(feature: str) -> NoReturn:
    raise TritonModelException(f"rehost does not support {feature}")


def _torch() -> Any:
    import torch.utils.dlpack

    return torch


def _tensors(arrays: Arrays) -> list[Tensor]:
    """Copy arrays into Tensors, because a script may modify them and its batch may be retried."""
    return [Tensor(name, values.copy()) for name, values in arrays.items()]


def _arrays(given: Sequence[Tensor]) -> Arrays:
    """Copy Tensors into arrays, because a script may reuse its buffers for the next request."""
    arrays = {each.name(): np.asarray(each.as_numpy()) for each in given}
    return {k: tensors.encoded(v) if v.dtype.kind in "OSU" else v.copy() for k, v in arrays.items()}


def _as_list(given: Sequence[Tensor]) -> list[Tensor]:
    if not all(isinstance(each, Tensor) for each in given):
        raise TypeError("a request or response takes a list of Tensor objects")
    return list(given)


def _as_parameters(given: Mapping[str, Any] | None) -> dict[str, Any]:
    found = dict(given or {})
    if not all(type(k) is str and isinstance(v, (str, int, float)) for k, v in found.items()):
        raise TritonModelException("parameters must be strings, numbers or booleans, by name")
    return found


def _as_json(parameters: Mapping[str, Any]) -> str:
    return json.dumps(parameters, separators=(",", ":"), ensure_ascii=False)


_MEMBERS = (
    InferenceRequest, InferenceResponse, Logger, MetricFamily, ModelConfig, PreferredMemory, Tensor,
    TritonError, TritonModelException, deserialize_bytes_tensor, get_input_config_by_name,
    get_input_tensor_by_name, get_model_dir, get_output_config_by_name, get_output_tensor_by_name,
    is_model_ready, load_model, numpy_to_triton_type, serialize_byte_tensor, triton_string_to_numpy,
    triton_to_numpy_type, unload_model, using_decoupled_model_transaction_policy,
)  # fmt: skip
MODULES = {
    BACKEND_UTILS: {
        **{each.__name__: each for each in _MEMBERS},
        "TRITON_STRING_TO_NUMPY": TRITON_STRING_TO_NUMPY,
        "TRITONSERVER_MEMORY_CPU": 1,
        "TRITONSERVER_MEMORY_GPU": 0,
        "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START": 1,
        "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END": 2,
        "TRITONSERVER_REQUEST_RELEASE_ALL": _RELEASE_ALL,
        "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE": 2,
        "TRITONSERVER_RESPONSE_COMPLETE_FINAL": 1,
    }
}
