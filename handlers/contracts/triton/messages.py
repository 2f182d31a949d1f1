"""The bodies of `infer` and `generate`, and of their replies."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson

from ...codecs import limits, text
from ...errors import BadRequest
from . import config as configs
from . import tensors
from .models import Call, Model, Result

_INPUT = (("name", str), ("datatype", str), ("shape", list))
_SHARED_MEMORY = "shared_memory_region"
# The parameters of a request that are Triton's own, with their types.
_RESERVED = {
    "binary_data_output": (bool,),
    "priority": (int,),
    "sequence_end": (bool,),
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "timeout": (int,),
}
_TYPE_NAMES = {
    bool: "true or false",
    dict: "an object",
    float: "a number",
    int: "a whole number from 0",
    list: "a list",
    str: "a string",
}


@dataclass
class Layout:
    """How the caller wants each output."""

    is_binary: bool = False  # the default, for outputs that the request does not list
    binary: dict[str, bool] = field(default_factory=dict)
    classes: dict[str, int] = field(default_factory=dict)


def read_infer(model: Model, body: bytes, json_size: int | None) -> tuple[Call, Layout]:
    if json_size == 0:
        return _read_raw(model, body), Layout(is_binary=True)
    asked, rest = _read_object(body[:json_size]), memoryview(body)[json_size or len(body) :]
    parameters = _member(asked, "parameters", dict, default={})
    own = {key: _member(parameters, key, *kinds, default=0) for key, kinds in _RESERVED.items()}
    call = Call(
        {},
        id=_member(asked, "id", str, default=""),
        parameters=_for_the_model({k: v for k, v in parameters.items() if k not in _RESERVED}),
        correlation_id=own["sequence_id"],
        flags=own["sequence_start"] + 2 * own["sequence_end"],
        timeout=own["timeout"],
    )
    for given in _member(asked, "inputs", list):
        name, datatype, shape = (_member(given, *each) for each in _INPUT)
        tensors.require_shape(name, shape)
        model.require_input(name, datatype, shape)
        if name in call.inputs:
            raise BadRequest(f"The input {name!r} is given twice.")
        size = _member(_parameters(given), "binary_data_size", int, default=-1)
        if size < 0:
            data = given.get("data", [] if 0 in shape else None)
            call.inputs[name] = tensors.from_json(name, data, datatype, shape)
        elif "data" in given:
            raise BadRequest(f"The input {name!r} has both `data` and binary_data_size.")
        elif size > len(rest):
            raise BadRequest(f"The body lacks {size - len(rest)} bytes of the input {name!r}.")
        else:
            call.inputs[name] = tensors.from_bytes(name, rest[:size], datatype, shape)
            rest = rest[size:]
    if rest:
        raise BadRequest(f"The body has {len(rest)} bytes that belong to no input.")
    layout = Layout(bool(own["binary_data_output"]))
    for given in _member(asked, "outputs", list, default=[]):
        name, parameters = _member(given, "name", str), _parameters(given)
        layout.binary.setdefault(name, _member(parameters, "binary_data", bool, default=False))
        layout.classes.setdefault(name, _member(parameters, "classification", int, default=0))
    call.outputs = list(layout.binary)
    return call, layout


def write_infer(
    model: Model, name: str, call: Call, result: Result, layout: Layout
) -> tuple[bytes, int | None]:
    """Return the reply, and the size of its JSON if binary data follows the JSON."""
    outputs, parts = [], []
    for output, values in result.outputs.items():
        if count := layout.classes.get(output):
            values = _classes(model, output, values, count)
        datatype = tensors.DATATYPES[values.dtype]
        entry = {"name": output, "datatype": datatype, "shape": values.shape}
        if layout.binary.get(output, layout.is_binary):
            parts.append(tensors.to_bytes(values))
            entry["parameters"] = {"binary_data_size": len(parts[-1])}
        else:
            entry["data"] = tensors.to_json(output, values)
        outputs.append(entry)
    reply = _heading(model, name, call)
    if result.parameters:
        reply["parameters"] = result.parameters
    head = _write_object({**reply, "outputs": outputs}, [each.get("data") for each in outputs])
    return (b"".join([head, *parts]), len(head)) if any(parts) else (head, None)


def read_generate(model: Model, body: bytes) -> Call:
    """Read a `generate` body.

    A key that names an input is that input, and any other a parameter.
    """
    asked = _read_object(body)
    nested = _member(asked, "parameters", dict, default={})
    if twice := sorted(nested.keys() & asked.keys() & model.inputs.keys()):
        raise BadRequest(f"The input {twice[0]!r} is given twice.")
    flat = {**{key: value for key, value in asked.items() if key != "parameters"}, **nested}
    others = {key: value for key, value in flat.items() if key not in model.inputs}
    call = Call({}, id=_member(asked, "id", str, default=""), parameters=_for_the_model(others))
    for name, declared in model.inputs.items():
        if name in flat:
            data = flat[name] if isinstance(flat[name], list) else [flat[name]]
            shape = _shape_for(configs.full_shape(model.config, declared["dims"]), len(data))
            datatype = tensors.datatype_of(declared["data_type"])
            call.inputs[name] = tensors.from_json(name, data, datatype, shape)
    return call


def write_generate(model: Model, name: str, call: Call, result: Result) -> bytes:
    lists = {key: tensors.to_json(key, values) for key, values in result.outputs.items()}
    outputs = {key: data[0] if len(data) == 1 else data for key, data in lists.items()}
    reply = {**outputs, **result.parameters, **_heading(model, name, call)}
    return _write_object(dict(sorted(reply.items())), list(lists.values()))


def _heading(model: Model, name: str, call: Call) -> dict[str, Any]:
    echoed = {"id": call.id} if call.id else {}
    return {**echoed, "model_name": name, "model_version": str(model.source.version)}


def _read_raw(model: Model, body: bytes) -> Call:
    """The whole body is the only input's data, for a batch of one."""
    if len(model.inputs) != 1 or model.config["input"][0]["dims"].count(-1) > 1:
        raise BadRequest("A body with no JSON is for a model with one input and one free axis.")
    ((name, declared),) = model.inputs.items()
    datatype, dims = tensors.datatype_of(declared["data_type"]), [1] * model.has_rows
    dims += declared["dims"]
    if datatype == "BYTES":
        if set(dims) != {1}:
            raise BadRequest("A body with no JSON can be a BYTES input only if its dims are [1].")
        return Call({name: tensors.objects([body]).reshape(dims)})
    shape = _shape_for(dims, len(body) // tensors.DTYPES[datatype].itemsize)
    return Call({name: tensors.from_bytes(name, memoryview(body), datatype, shape)})


def _shape_for(dims: list[int], count: int) -> list[int]:
    """Choose a shape for `count` values: the last variable axis takes them, and any other is 1."""
    shape = [abs(size) for size in dims]
    if free := [index for index, size in enumerate(dims) if size == -1]:
        shape[free[-1]] = count // math.prod(shape)
    return shape


def _classes(model: Model, name: str, values: np.ndarray, count: int) -> np.ndarray:
    """Return each row's top classes as SCORE:INDEX:LABEL. On a tie, the lower index comes first."""
    if values.dtype.kind not in "fiu" or values.dtype == np.float16:
        raise BadRequest(f"The output {name!r} is not of a type that `classification` can rank.")
    has_rows = model.has_rows and values.ndim > 0
    rows = values.reshape(len(values) if has_rows else 1, math.prod(values.shape[has_rows:]))
    limits.require(len(rows) * min(count, rows.shape[1]), limits.MAX_ROWS, "classes")
    # The complement reverses the order of integers, and unlike a minus sign it cannot overflow.
    best = np.argsort(-rows if rows.dtype.kind == "f" else ~rows, kind="stable")[:, :count]
    form, labels = b"%f:%d" if rows.dtype.kind == "f" else b"%d:%d", model.labels(name)
    found = [
        b":".join([form % (score, index), *filter(None, labels[index : index + 1])])
        for score, index in zip(np.take_along_axis(rows, best, 1).flat, best.ravel().tolist())
    ]
    return tensors.objects(found).reshape(best.shape if has_rows else best.shape[1:])


def _read_object(body: bytes) -> dict[str, Any]:
    if len(body) > limits.MAX_VALUES:
        limits.require(sum(map(body.count, b",[{")), limits.MAX_VALUES, "values")
    try:
        found = orjson.loads(body)
    except ValueError:  # Python's own parser also reads NaN and Infinity, as Triton's does.
        found = text.read_json(body)
    if not isinstance(found, dict):
        raise BadRequest("The body must be a JSON object.")
    return found


def _write_object(reply: dict[str, Any], data: list[Any]) -> bytes:
    floats = (each for each in data if isinstance(each, np.ndarray) and each.dtype.kind == "f")
    # Orjson would write NaN and infinity as null.
    if all(np.isfinite(each).all() for each in floats):
        return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)
    return json.dumps(reply, separators=(",", ":"), default=text.plain).encode()


def _member(holder: Any, key: str, *kinds: type, default: Any = None) -> Any:
    if not isinstance(holder, dict):
        raise BadRequest("Each entry of `inputs` and `outputs` must be an object.")
    if key not in holder and default is not None:
        return default
    value = holder.get(key)
    if type(value) is str:
        _require_unicode(value)
    if type(value) not in kinds or (type(value) is int and value < 0):
        raise BadRequest(f"`{key}` must be {' or '.join(_TYPE_NAMES[each] for each in kinds)}.")
    return value


def _require_unicode(value: str) -> None:
    if not value.isascii() and value.encode(errors="ignore").decode() != value:
        raise BadRequest("A string in the body has half of a surrogate pair.")


def _parameters(tensor: Any) -> dict[str, Any]:
    if _SHARED_MEMORY in (found := _member(tensor, "parameters", dict, default={})):
        raise BadRequest(f"{_SHARED_MEMORY} is not supported. Send the tensors in the body.")
    return found


def _for_the_model(parameters: dict[str, Any]) -> dict[str, Any]:
    for key, value in parameters.items():
        if not isinstance(value, (str, int, float)):
            raise BadRequest(
                f"{key[:200]!r} is taken as a parameter, which must be a string, a number, true "
                "or false."
            )
        if key.startswith("triton_"):
            raise BadRequest("Parameters that start with triton_ are reserved.")
    return parameters
