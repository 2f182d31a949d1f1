"""The toolkit's default hooks: a pipeline, called with `inputs` and `parameters`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ....sources import HUB_COMMIT_VARIABLE
from ...codecs import media, text
from ...errors import BadRequest, RequestError
from ...interface import OPENAI_PATHS, Handler, Request, Response
from ...planning.archive import Archive
from ...runtimes import pipelines
from ...worker import usercode
from ...worker.placement import LoadInputs, Placement
from ..container import guess
from ..container.defaults import Defaults
from ..container.handler import ScriptHandler
from ..container.process import enter_container
from . import download, payloads, settings

_SCRIPT = "code/inference.py"
_NO_CSV = ("zero-shot-classification", "table-question-answering")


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
    """Also answers OpenAI's routes, unless the script defines hooks that those would bypass."""

    def serves(self, method: str, path: str) -> bool:
        is_openai = method == "POST" and path in OPENAI_PATHS and not self._own
        return is_openai or super().serves(method, path)

    def handle(self, request: Request) -> Response:
        if not request.path:
            return super().handle(request)
        from . import openai

        return openai.answer(request, self._model, self._defaults.model_dir, self._speedup)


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
        call = partial(pipelines.call, model, inputs)
        if not self.own and hasattr(getattr(model, "model", None), "generate"):
            from ...acceleration.generation.stepping import call_unseeded

            call = partial(call_unseeded, call)
        if parameters.pop("stream", False) or data.get("stream") is True:
            from .streaming import events

            return events(model, inputs, parameters, call)
        return call(parameters)

    def output_fn(self, prediction: Any, accept: str) -> Any:
        if isinstance(prediction, Iterator):
            return prediction, "text/event-stream"
        chosen = payloads.choose(prediction, accept)
        return payloads.encode(prediction, chosen), chosen

    def error_response(self, error: RequestError, request: Request) -> Response:
        # The toolkit answered 400 to every client error, so 406 and 415 become 400.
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
    return pipelines.build(task, model_dir, device, trusted, **options)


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
