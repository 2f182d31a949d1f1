"""Runs a user's `handle`."""

from __future__ import annotations

import copy
import importlib
import json
import os
from pathlib import Path
from typing import Any

from ....configs import LoadError
from ... import acceleration
from ...batching.scheduler import BatchedCall, Miscounted
from ...codecs import media
from ...errors import RequestError
from ...interface import Handler, Request, Response
from ...worker import usercode
from ...worker.placement import LoadInputs
from ..container.process import enter_container
from . import properties, service
from .exchange import IN_BATCH, MAX_BATCH, Input, Output, PairList, main_part

_MAX_BATCHED_BYTES = 1 << 18


def load(given: LoadInputs) -> Handler:
    return ScriptService(given)


class _BatchFailed(RequestError):
    """`handle` returned an error for a whole batch."""


class ScriptService(service.Service):
    def __init__(self, given: LoadInputs) -> None:
        super().__init__(found := properties.read(given.archive))
        assert given.script
        enter_container(given)
        os.environ.update(found.variables)
        os.chdir(found.folder)
        usercode.lead_import_path(found.folder)
        module, self._function = _imported(given.script, found), found.option("handler") or "handle"
        self._name = f"{given.script.name}:{self._function}"
        if not callable(getattr(module, self._function, None)):
            raise LoadError(f"{given.script.name} has no {self._function}(inputs). Define it.")
        self._module, self._common_properties = (
            module,
            _properties_for_every_call(given, found, self._function),
        )
        first = Input()
        first.properties = found.options
        # Like LMI, pass a Hub name on unchanged: the script may use it for more than loading.
        if given.archive.from_hub or (found.model_id or "").startswith(("s3://", "/")):
            first.properties["model_id"] = str(properties.weights(given, found, runs_code=True))
        if (loaded := self._invoke(first)).code >= 300:
            error_text = bytes(main_part(loaded.content) or b"").decode(errors="replace")
            raise LoadError(
                f"The first call of {self._name} failed: {error_text or loaded.message}"
            )
        options = given.archive.options
        self._speedup = acceleration.accelerate(None, options, module)
        size = min(options.batch.max_size or 1, MAX_BATCH)
        self._batch = BatchedCall(self._run, size, retry=bool(options.batch.retry))
        self.batched = size > 1
        self.batching = (
            f"{self._function}() gets up to {size} requests at once"
            if self.batched
            else f"not batched: set batch_size if {self._function}() reads get_batches()"
        )

    def handle(self, request: Request) -> Response:
        inputs = service.read(request)
        if not self.batched:
            return service.response(self._run([inputs])[0])
        # A malformed body will probably make the script fail, so it runs in a batch of its own. So
        # does a large body, because validating it would cost more than batching saves.
        is_alone = len(request.body) > _MAX_BATCHED_BYTES or _is_malformed(request)
        return service.response(self._batch(inputs, key=is_alone and object()))

    def describe(self) -> dict[str, Any]:
        return {"mode": "script", "hooks": {self._name: "script"}, **self._speedup.describe()}

    def _run(self, requests: list[Input]) -> list[Output]:
        try:
            output = self._invoke(requests[0] if len(requests) == 1 else self._joined(requests))
        except Exception as error:
            raise service.failure(error) from error
        if len(requests) == 1:
            return [output]
        # The error may quote one caller's input, so the other callers must not receive it.
        if output.code >= 300:
            raise _BatchFailed(f"{self._name} gave {output.code}: {main_part(output.content)}")
        return _split_batch(output, len(requests))

    def _invoke(self, inputs: Input) -> Output:
        inputs.properties.update(self._common_properties)
        inputs.function_name = self._function
        output = getattr(self._module, self._function)(inputs)
        if not (output is None or isinstance(output, Output)):
            raise TypeError(f"Invalid output type: {type(output)}")
        return output or Output(204, "No content")

    def _joined(self, requests: list[Input]) -> Input:
        batch, digits = Input(), 1 if self.properties.is_before(25) else 3
        batch.properties["batch_size"] = str(len(requests))
        for index, each in enumerate(requests):
            prefix = f"batch_{index:0{digits}}."
            batch.properties.update({prefix + key: v for key, v in each.properties.items()})
            for key, value in zip(each.content.keys, each.content.values):
                batch.content.add(prefix + key, value.copy())  # A retry needs the original.
        return batch


def _imported(script: Path, found: properties.Properties) -> Any:
    """Import the script. A module in a package is imported by name, so relative imports work."""
    name = found.option("entryPoint") or ""
    if "." in name and not name.endswith(".py"):
        return importlib.import_module(name)
    return usercode.import_file(script)


def _properties_for_every_call(
    given: LoadInputs, found: properties.Properties, name: str
) -> dict[str, str]:
    gpus = given.placement.gpus
    common = {"model_dir": str(found.folder), "device_id": "0" if gpus else "-1", "handler": name}
    degree = found.option("tensor_parallel_degree")
    if degree == "max" or (gpus and not degree and not found.is_before(27)):
        degree = str(gpus)
    return {**common, "tensor_parallel_degree": degree} if degree else common


def _is_malformed(request: Request) -> bool:
    try:
        if media.essence(request.content_type) == media.JSON:
            json.loads(request.body)
    except (ValueError, RecursionError):
        return True
    return False


def _split_batch(output: Output, count: int) -> list[Output]:
    found = [IN_BATCH.fullmatch(key or "") for key in output.content.keys]
    places = [int(each[1]) for each in found if each]
    if sorted(places) != list(range(count)) or len(found) != count:
        raise Miscounted(
            f"For a batch of {count}, the script must add one result for each batch_index. It "
            f"added {len(found)}, and {len(set(places))} had an index of their own."
        )
    outputs = [copy.copy(output) for _ in range(count)]
    for place, value in zip(places, output.content.values):
        outputs[place].content = PairList(["data"], [value])
        if place:
            outputs[place].finalize_function = None
    return outputs
