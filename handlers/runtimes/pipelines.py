"""Builds a transformers pipeline, and calls it with what a caller has sent."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from ...configs import LoadError
from ...configs.errors import suggest
from ...sources.compat import removeprefix
from ..errors import BadRequest, RequestError, summary
from ..worker.repairs.for_transformers import WAY_OUT
from . import bounds

_WRONG_INPUT = (ValueError, TypeError, LookupError, AttributeError, AssertionError)


def build(task: str, model_dir: str, device: str, trusted: bool, **options: Any) -> Any:
    import transformers

    # Old releases of transformers lack this function and `trust_remote_code`, and take the device
    # only as a number.
    if hasattr(transformers.utils.logging, "disable_progress_bar"):
        transformers.utils.logging.disable_progress_bar()
    make: Any = transformers.pipeline  # Its signature lists only the tasks that it still has.
    options["device"] = int(device.partition(":")[2] or -1)
    if "trust_remote_code" in inspect.signature(make).parameters:
        options["trust_remote_code"] = trusted
    try:
        return make(task, model=model_dir, **options)
    except KeyError as error:
        if task not in str(error):
            raise
        known = {removeprefix(name, "rehost/") for name in transformers.pipelines.SUPPORTED_TASKS}
        raise LoadError(
            f"transformers {transformers.__version__} has no task {task!r}. {suggest(task, known)} "
            f"For a task that version 5 removed: {WAY_OUT}"
        ) from None


def call(model: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    try:
        with bounds.applied(model, inputs):
            return model(inputs, **parameters)
    except Exception as error:
        if refusal := _as_refusal(error, inputs, model):
            raise refusal from None
        raise


def _as_refusal(error: Exception, inputs: Any, model: Any) -> BadRequest | None:
    """Return a `BadRequest` if bad input probably caused the error.

    Pipelines validate little, so a wrong input raises whatever exception it first runs into.
    """
    if isinstance(error, RequestError) or "CUDA" in str(error):
        return None
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer and isinstance(error, (RuntimeError, IndexError)):
        positions = getattr(model.model.config, "max_position_embeddings", None) or float("inf")
        limit = min(tokenizer.model_max_length, positions)
        longest = max((len(tokenizer(each)["input_ids"]) for each in _texts(inputs)), default=0)
        if longest > limit:
            return BadRequest(
                f"An input has {longest} tokens, and the model takes {limit}. Shorten it, or send "
                '"parameters": {"truncation": true}.'
            )
    if isinstance(error, _WRONG_INPUT) or type(error).__name__ == "PipelineException":
        return BadRequest(
            f'The pipeline cannot take these "inputs" and "parameters": {summary(error)}'
        )
    return None


def _texts(inputs: Any) -> Iterator[str]:
    if isinstance(inputs, str):
        yield inputs
    elif isinstance(inputs, dict):
        yield " ".join(value for value in inputs.values() if isinstance(value, str))
    elif isinstance(inputs, list):
        for each in inputs:
            yield from _texts(each)
