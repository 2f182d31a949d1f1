"""TensorFlow Serving's predict, classify and regress methods, from request JSON to reply JSON."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ...errors import BadRequest
from ...runtimes.saved_model import Arrays, Signature, tf
from . import tensors

Run = Callable[[Arrays], Arrays]


def predict(request: dict[str, Any], signature: Signature, run: Run) -> dict[str, Any]:
    if "instances" in request and "inputs" in request:
        raise BadRequest("Not formatted correctly expecting only 'inputs' or 'instances' key")
    if "instances" in request:
        given = _by_column(request["instances"], signature)
    elif "inputs" in request:
        given = _named(request["inputs"], signature)
    else:
        raise BadRequest("Missing 'inputs' or 'instances' key")
    arrays = {}
    for name, wanted in signature.inputs.items():
        try:
            arrays[name] = tensors.read(given[name], name, wanted.dtype.name)
        except tensors.WrongType as error:
            if "inputs" in request:
                raise BadRequest(f"{error.message}, in the input {name}") from None
            key = name if _is_object(request["instances"][0]) else None
            raise _in_instance(error.row, key, error.message) from None
    outputs = run(arrays)
    written = {name: tensors.write(array, name) for name, array in sorted(outputs.items())}
    only = next(iter(written.values())) if len(written) == 1 else None
    if "inputs" in request:
        return {"outputs": written if only is None else only}
    rows = {array.shape[:1] for array in outputs.values()}
    if len(rows) != 1 or () in rows:
        raise BadRequest(
            "The outputs have no first axis in common, so they cannot be given by instance. "
            "Send 'inputs' in place of 'instances'."
        )
    if only is None:
        return {"predictions": [dict(zip(written, row)) for row in zip(*written.values())]}
    return {"predictions": only}


def classify(request: dict[str, Any], signature: Signature, run: Run) -> dict[str, Any]:
    outputs = _on_examples(request, signature, run, "classify")
    classes, scores = outputs.get("classes"), outputs.get("scores")
    given = classes if scores is None else scores
    if given is None or given.ndim != 2 or len(given) != len(request["examples"]):
        raise BadRequest(
            "The signature has neither classes nor scores with a row for each example."
        )
    labels = np.full(given.shape, "").tolist() if classes is None else tensors.write(classes)
    values = tensors.write(np.zeros(given.shape) if scores is None else scores)
    return {"results": [list(zip(*row)) for row in zip(labels, values)]}


def regress(request: dict[str, Any], signature: Signature, run: Run) -> dict[str, Any]:
    values = _on_examples(request, signature, run, "regress").get("outputs")
    if values is None or values.size != len(request["examples"]):
        raise BadRequest("The signature does not give one value for each example.")
    return {"results": tensors.write(values.ravel())}


BY_NAME = {"predict": predict, "classify": classify, "regress": regress}


def _is_object(value: Any) -> bool:
    return type(value) is dict and not tensors.is_bytes(value)


def _named(given: Any, signature: Signature) -> dict[str, Any]:
    names = sorted(signature.inputs)
    if not _is_object(given) and len(names) == 1:
        return {names[0]: given}
    if not _is_object(given) or not given.keys() >= set(names):
        raise BadRequest(f"Missing named input: the signature takes {', '.join(names)}.")
    return given


def _by_column(instances: Any, signature: Signature) -> dict[str, Any]:
    if type(instances) is not list or not instances:
        raise BadRequest("'instances' must be a list with at least one value.")
    if not _is_object(instances[0]):
        return _named(instances, signature)
    for number, instance in enumerate(instances):
        if not _is_object(instance) or instance.keys() != signature.inputs.keys():
            unknown = instance.keys() - signature.inputs.keys() if _is_object(instance) else ()
            names = ", ".join(sorted(signature.inputs))
            problem = f"it must have exactly the signature's inputs: {names}."
            raise _in_instance(number, min(unknown, default="")[:100], problem)
    return {name: [instance[name] for instance in instances] for name in signature.inputs}


def _in_instance(number: int, key: str | None, problem: str) -> BadRequest:
    """Word an instance's error as TensorFlow Serving does, because callers match on the text."""
    place = f"{number} key: {key}" if key else number
    return BadRequest(
        f"Failed to process element: {place} of 'instances' list. Error: Invalid argument: "
        + problem
    )


def _on_examples(request: dict[str, Any], signature: Signature, run: Run, method: str) -> Arrays:
    # TensorFlow Serving does not check the signature's method_name.
    if list(signature.inputs) != ["inputs"]:
        raise BadRequest(f"To {method}, a signature must have one input, named inputs.")
    examples, context = request.get("examples"), request.get("context", {})
    if type(examples) is not list or not examples or not all(map(_is_object, [*examples, context])):
        raise BadRequest("'examples' must be a list of objects, and 'context' an object.")
    serialized = [_example({**context, **example}) for example in examples]
    return run({"inputs": np.array(serialized, object)})


def _example(features: dict[str, Any]) -> bytes:
    example = tf.train.Example()
    for name, given in features.items():
        values = given if type(given) is list else [given]
        feature, types = example.features.feature[name], set(map(type, values))
        if types <= {int, bool} and values:
            feature.int64_list.value.extend(
                tensors.read(list(map(int, values)), name, "int64").tolist()
            )
        elif float in types:
            feature.float_list.value.extend(tensors.read(values, name, "float32").tolist())
        elif values:
            feature.bytes_list.value.extend(tensors.read(values, name, "string").ravel().tolist())
    return example.SerializeToString()
