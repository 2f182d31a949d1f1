"""The built-in handler without rolling batch: a transformers pipeline, or `generate`."""

from __future__ import annotations

from itertools import chain, islice
from typing import Any

import torch

from ... import acceleration, timing
from ...errors import BadRequest
from ...interface import Handler, Request, Response
from ...runtimes import pipelines
from ...worker.placement import LoadInputs
from . import formats, options, properties, service
from .exchange import Output
from .properties import SET_IMAGE
from .streaming import StreamingUtils

_TEXT_TO_TEXT = ("text2text-generation", "summarization", "translation")
_MAX_TEXTS = 1024  # that one request may have in progress, beams included
_OLD_LENGTH, _USUAL_CONTEXT = 20, 8192


def load(given: LoadInputs) -> Handler:
    return PipelineService(given)


class PipelineService(service.Service):
    def __init__(self, given: LoadInputs) -> None:
        super().__init__(found := properties.read(given.archive))
        self._task: str = given.parsed["task"]
        self._streams = (found.option("enable_streaming") or "false").lower()
        trusted, dtype = found.is_on("trust_remote_code"), options.dtype(found)
        folder = properties.weights(given, found, runs_code=trusted)
        typed = {"torch_dtype": getattr(torch, dtype)} if dtype else {}
        self._pipeline = pipelines.build(
            self._task, str(folder), given.placement.device, trusted, **typed
        )
        if self._task == "text-generation":
            tokenizer = self._pipeline.tokenizer
            tokenizer.padding_side = "left"
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self._speedup = acceleration.accelerate(self._pipeline, given.archive.options)
        self.batched = bool(self._speedup.batching)
        self.batching = self._speedup.batching or self.batching

    def handle(self, request: Request) -> Response:
        inputs = service.read(request)
        try:
            body = formats.decode(inputs, inputs.get_property("Content-Type"))
            if not (isinstance(body, dict) and isinstance(body.get("parameters", {}), dict)):
                raise BadRequest('Send an object such as {"inputs": "text", "parameters": {}}.')
            if "messages" in body or "adapters" in body:
                raise BadRequest(
                    "Chat needs rolling batch or async mode, and adapters are refused."
                )
            parameters = body.pop("parameters", {})
            parameters.pop("num_workers", None)  # A caller must not make the server fork.
            timing.stage("model")
            return self._answer(body.get("inputs", body), parameters, service.accepted(inputs))
        except Exception as error:
            raise service.failure(error) from error

    def describe(self) -> dict[str, Any]:
        return {"mode": "pipeline", "task": self._task, **self._speedup.describe()}

    def _answer(self, given: Any, parameters: dict[str, Any], accept: str) -> Response:
        rows, output = given if isinstance(given, list) else [given], Output()
        if not rows:
            raise BadRequest("`inputs` is empty.")
        if self._streams != "false":
            return self._stream(rows, parameters)
        if self._task == "text-generation":
            prediction = self._generate(rows, self._for_generate(rows, parameters))
        else:
            if self._task.startswith(_TEXT_TO_TEXT):
                parameters = self._for_generate(rows, parameters)
            is_listed = not self.properties.is_before(23)
            prediction = pipelines.call(self._pipeline, rows if is_listed else given, parameters)
        # LMI gives each request as many results as it had inputs, even where a pipeline gave more.
        if isinstance(prediction, list) and not self.properties.is_before(23):
            prediction = prediction[: len(rows)]
        formats.encode(output, prediction, accept)
        return service.response(output)

    def _generate(self, rows: list[Any], parameters: dict[str, Any]) -> list[dict[str, str]]:
        model, tokenizer = self._pipeline.model, self._pipeline.tokenizer
        prompts = tokenizer(rows, padding=True, return_tensors="pt").to(model.device)
        made = model.generate(
            input_ids=prompts.input_ids, attention_mask=prompts.attention_mask, **parameters
        )
        texts = tokenizer.batch_decode(made, skip_special_tokens=True)
        return [{"generated_text": each} for each in texts]

    def _stream(self, rows: list[Any], parameters: dict[str, Any]) -> Response:
        if self._streams == "huggingface":
            make = StreamingUtils.use_hf_default_streamer
        else:
            make = StreamingUtils.get_stream_generator("Accelerate")
            parameters = {"max_new_tokens": StreamingUtils.DEFAULT_MAX_NEW_TOKENS, **parameters}
        model, tokenizer = self._pipeline.model, self._pipeline.tokenizer
        steps = make(model, tokenizer, rows, None, **self._for_generate(rows, parameters))
        output = Output().add_property("content-type", "application/jsonlines")
        # The first step is taken here, so that a bad request still gets its status.
        return service.response(output.add_stream_content(chain(list(islice(steps, 1)), steps)))

    def _for_generate(self, rows: list[Any], parameters: dict[str, Any]) -> dict[str, Any]:
        """The parameters with the defaults that the image's transformers had, within bounds."""
        model = self._pipeline.model
        by_task = getattr(model.config, "task_specific_params", None) or {}
        is_seq2seq = self._task.startswith(_TEXT_TO_TEXT)
        own = model.generation_config.to_diff_dict()
        own.update(by_task.get(self._task) or {} if is_seq2seq else {})
        settings = {**own, **parameters}
        has_length = settings.get("max_new_tokens") or settings.get("max_length")
        usual: dict[str, int] = {}
        if self.properties.release is None and not has_length:
            raise BadRequest(
                f"LMI's releases differ on the length. Send max_new_tokens. {SET_IMAGE}"
            )
        if self.properties.release is None and is_seq2seq and "num_beams" not in settings:
            raise BadRequest(f"LMI's releases differ on the beams. Send num_beams. {SET_IMAGE}")
        if is_seq2seq and not self.properties.is_before(34):
            usual = {"num_beams": settings.get("num_beams", 4)}
            usual.update({} if has_length else {"max_new_tokens": 256})
        elif not has_length:
            usual = {
                "max_length" if self.properties.is_before(33) else "max_new_tokens": _OLD_LENGTH
            }
        _require_bounds(self._pipeline, rows, {**settings, **usual})
        return {**usual, **parameters}


def _require_bounds(pipeline: Any, rows: list[Any], settings: dict[str, Any]) -> None:
    config = pipeline.model.config
    if not all(isinstance(each, str) and each for each in rows):
        raise BadRequest("`inputs` must be a text or a list of texts, and none may be empty.")
    if (
        len(rows) * max(settings.get(k) or 1 for k in ("num_beams", "num_return_sequences"))
        > _MAX_TEXTS
    ):
        raise BadRequest(f"A request may have up to {_MAX_TEXTS} texts and beams. Send fewer.")
    context = getattr(config, "max_position_embeddings", None) or _USUAL_CONTEXT
    prompt = 0 if config.is_encoder_decoder else max(map(len, pipeline.tokenizer(rows).input_ids))
    new = settings.get("max_new_tokens")
    if (prompt + new if new else max(settings["max_length"], prompt + 1)) > context:
        raise BadRequest(f"The model's context is {context} tokens. Send or ask for fewer.")
