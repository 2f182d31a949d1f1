"""The toolkit's default hooks: a pipeline, called with `inputs` and `parameters`."""

from __future__ import annotations

import inspect
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ....configs import LoadError
from ....configs.errors import suggest
from ....sources import HUB_COMMIT_VARIABLE
from ....sources.compat import removeprefix
from ...codecs import media, text
from ...errors import BadRequest, RequestError, summary
from ...interface import OPENAI_PATHS, Handler, Request, Response
from ...planning.archive import Archive
from ...worker import usercode
from ...worker.placement import LoadInputs, Placement
from ...worker.repairs.for_transformers import WAY_OUT
from ..container import guess
from ..container.defaults import Defaults
from ..container.handler import ScriptHandler
from ..container.process import enter_container
from . import bounds, download, payloads, settings

_SCRIPT = "code/inference.py"
_NO_CSV = ("zero-shot-classification", "table-question-answering")
_WRONG_INPUT = (ValueError, TypeError, LookupError, AttributeError, AssertionError)


def load(given: LoadInputs) -> Handler:
    archive = given.archive
    enter_container(given)
    defaults = HuggingFaceDefaults(archive, given.placement)
    defaults.model_dir = download.model_dir(given)
    remote = defaults.model_dir / _SCRIPT
    if given.script is None and defaults.model_dir != archive.root and remote.is_file():
        if not settings.trusts_remote_code(archive.env):
            raise settings.untrusted(remote.name)
        usercode.lead_import_path(remote.parent)
        given = replace(given, script=remote)
    return _Handler(given, defaults)


class _Handler(ScriptHandler):
    """With no hook of a script's to bypass, the pipeline also answers OpenAI's calls."""

    def serves(self, method: str, path: str) -> bool:
        is_openai = method == "POST" and path in OPENAI_PATHS and not self._own
        return is_openai or super().serves(method, path)

    def handle(self, request: Request) -> Response:
        if not request.path:
            return super().handle(request)
        from . import openai

        return openai.answer(request, self._model, self._defaults.model_dir)


class HuggingFaceDefaults(Defaults):
    counts_parameters, unpacks_tuples = True, False

    def __init__(self, archive: Archive, placement: Placement) -> None:
        super().__init__(archive, placement)
        self.accept = media.JSON
        self._task = archive.env.get("HF_TASK")
        self.is_guess &= not (archive.from_hub or self._task or archive.env.get("HF_MODEL_ID"))

    def model_fn(self, model_dir: str) -> Any:
        self._task = os.environ["HF_TASK"] = settings.task(Path(model_dir), self.archive.env)
        trusted = settings.trusts_remote_code(self.archive.env)
        return build_pipeline(self._task, model_dir, self.placement.device, trusted)

    def input_fn(self, body: text.Body, content_type: str | None) -> Any:
        if media.essence(content_type) == media.CSV and self._task in _NO_CSV:
            raise BadRequest(f"CSV cannot express a {self._task} request. Send application/json.")
        data = payloads.decode(body, content_type)
        if self.is_guess and "model_fn" in self.own:
            guess.refuse_numbers(data)
        return data

    def predict_fn(self, data: Any, model: Any) -> Any:
        inputs, parameters = _arguments(data)
        if isinstance(inputs, bytes) and not shutil.which("ffmpeg"):
            raise RequestError("Decoding audio needs the ffmpeg program. Install it on every node.")
        if parameters.pop("stream", False) or data.get("stream") is True:
            from .streaming import events

            return events(model, inputs, parameters, partial(_call, model, inputs))
        return _call(model, inputs, parameters)

    def output_fn(self, prediction: Any, accept: str) -> Any:
        if isinstance(prediction, Iterator):
            return prediction, "text/event-stream"
        chosen = payloads.choose(prediction, accept)
        return payloads.encode(prediction, chosen), chosen

    def error_response(self, error: RequestError, request: Request) -> Response:
        # The toolkit's callers know one status for their own mistakes.
        is_format = error.status in (406, 415) and isinstance(error, BadRequest)
        return Response.of_error(BadRequest(error.message) if is_format else error, request.id)

    def describe(self) -> dict[str, Any]:
        found = {"task": self._task, "hubCommit": self.archive.env.get(HUB_COMMIT_VARIABLE)}
        return {key: value for key, value in found.items() if value}


def build_pipeline(task: str, model_dir: str, device: str, trusted: bool, **options: Any) -> Any:
    if task == "text-to-image":
        usercode.require("diffusers", "text-to-image", usercode.extra("diffusers"))
        from .diffusion import TextToImage

        return TextToImage(model_dir, device)
    import transformers

    # An image's own transformers may lack this and `trust_remote_code`, and take only a number.
    if hasattr(transformers.utils.logging, "disable_progress_bar"):
        transformers.utils.logging.disable_progress_bar()
    build: Any = transformers.pipeline  # Its signature lists only the tasks that it still has.
    options["device"] = int(device.partition(":")[2] or -1)
    if "trust_remote_code" in inspect.signature(build).parameters:
        options["trust_remote_code"] = trusted
    try:
        return build(task, model=model_dir, **options)
    except KeyError as error:
        if task not in str(error):
            raise
        known = {removeprefix(name, "rehost/") for name in transformers.pipelines.SUPPORTED_TASKS}
        raise LoadError(
            f"transformers {transformers.__version__} has no task {task!r}. {suggest(task, known)} "
            f"For a task that version 5 removed: {WAY_OUT}"
        ) from None


def _call(model: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    try:
        with bounds.applied(model, inputs):
            return model(inputs, **parameters)
    except Exception as error:
        if refusal := _as_refusal(error, inputs, model):
            raise refusal from None
        raise


def _arguments(data: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(data, Mapping):
        raise BadRequest('The body must be a JSON object such as {"inputs": "some text"}.')
    parameters = data.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise BadRequest('"parameters" must be a JSON object.')
    rest = {key: value for key, value in data.items() if key not in ("parameters", "stream")}
    inputs = data.get("inputs", rest)
    if inputs is None or (isinstance(inputs, (list, dict)) and not inputs):
        raise BadRequest('The request has no inputs. Send {"inputs": "some text"} or a list.')
    # A caller must not make the server fork; the answer does not depend on it.
    return inputs, {key: value for key, value in parameters.items() if key != "num_workers"}


def _as_refusal(error: Exception, inputs: Any, model: Any) -> BadRequest | None:
    """Pipelines check little, so a wrong input surfaces as whatever it breaks first."""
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
