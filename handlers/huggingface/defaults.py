"""The toolkit's default hooks: a pipeline, called with `inputs` and `parameters`."""

import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ...configs import LoadError
from ...configs.errors import suggest
from .. import media, usercode
from ..codecs import text
from ..contract import Archive, Placement
from ..errors import BadRequest, RequestError, summary
from ..interface import Request, Response
from ..sagemaker.defaults import Defaults
from . import payloads, settings

_NO_CSV = ("zero-shot-classification", "table-question-answering")
_WRONG_INPUT = (ValueError, TypeError, LookupError, AttributeError, AssertionError)


class HuggingFaceDefaults(Defaults):
    def __init__(self, archive: Archive, placement: Placement) -> None:
        super().__init__(archive, placement)
        self.accept = media.JSON
        self._task = archive.env.get("HF_TASK")

    def model_fn(self, model_dir: str) -> Any:
        self._task = settings.task(Path(model_dir), self.archive.env)
        trusted = settings.trusts_remote_code(self.archive.env)
        return build_pipeline(self._task, model_dir, self.placement.device, trusted)

    def input_fn(self, body: text.Body, content_type: str | None) -> Any:
        if media.essence(content_type) == media.CSV and self._task in _NO_CSV:
            raise BadRequest(f"CSV cannot express a {self._task} request. Send application/json.")
        return payloads.decode(body, content_type)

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
        # The toolkit's callers know one status for their own mistakes, and one type.
        status = (
            400 if error.status in (406, 415) and isinstance(error, BadRequest) else error.status
        )
        known = RequestError(error.message, status)
        known.kind = RequestError.kind
        return Response.of_error(known, request.id)

    def describe(self) -> dict[str, Any]:
        return {"task": self._task} if self._task else {}


def build_pipeline(task: str, model_dir: str, device: str, trusted: bool = False) -> Any:
    if task == "text-to-image":
        usercode.require("diffusers", "text-to-image", usercode.extra("diffusers"))
        from .diffusion import TextToImage

        return TextToImage(model_dir, device)
    import transformers

    transformers.utils.logging.disable_progress_bar()
    build: Any = transformers.pipeline  # Its signature lists only the tasks that it still has.
    try:
        return build(task, model=model_dir, device=device, trust_remote_code=trusted)
    except KeyError as error:
        if task not in str(error):
            raise
        known = [
            name.removeprefix("rehost/") for name in transformers.pipelines.get_supported_tasks()
        ]
        raise LoadError(
            f"The task {task!r} is not supported. {suggest(task, set(known))} For a task that "
            "transformers 5 removed, list transformers<5 under `requirements`."
        ) from None


def _call(model: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    try:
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
    if inputs is None or (isinstance(inputs, list | dict) and not inputs):
        raise BadRequest('The request has no inputs. Send {"inputs": "some text"} or a list.')
    # A caller must not make the server fork; the answer does not depend on it.
    return inputs, {key: value for key, value in parameters.items() if key != "num_workers"}


def _as_refusal(error: Exception, inputs: Any, model: Any) -> BadRequest | None:
    """Pipelines check little, so a wrong input surfaces as whatever it breaks first."""
    if isinstance(error, RequestError) or "CUDA" in str(error):
        return None
    tokenizer = getattr(model, "tokenizer", None)
    if tokenizer and isinstance(error, RuntimeError | IndexError):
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
