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
_MAX_TEXTS = 1024  # the most sequences that one request may generate at once, counting beams
_DEFAULT_CONTEXT = 8192  # the context length of a model, such as T5, whose config sets none
_RELEASES_THAT_DIFFER = (29, 30, 33, 34)
# The arguments that a caller may pass to `generate`. Its other arguments can download code or
# allocate unbounded memory.
_FOR_GENERATE = {
    "bad_words_ids", "begin_suppress_tokens", "bos_token_id", "do_sample", "early_stopping",
    "encoder_no_repeat_ngram_size", "encoder_repetition_penalty", "eos_token_id", "epsilon_cutoff",
    "eta_cutoff", "exponential_decay_length_penalty", "forced_bos_token_id", "forced_eos_token_id",
    "length_penalty", "max_length", "max_new_tokens", "max_time", "min_length", "min_new_tokens",
    "min_p", "no_repeat_ngram_size", "num_beams", "num_return_sequences", "pad_token_id",
    "remove_invalid_values", "renormalize_logits", "repetition_penalty", "sequence_bias",
    "suppress_tokens", "temperature", "top_k", "top_p", "typical_p", "use_cache",
}  # fmt: skip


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
        # LMI returns one result per input, even if the pipeline produced more.
        if isinstance(prediction, list) and not self.properties.is_before(23):
            prediction = prediction[: len(rows)]
        formats.encode(output, prediction, accept)
        return service.response(output)

    def _generate(self, rows: list[Any], parameters: dict[str, Any]) -> list[dict[str, str]]:
        _refuse_other_arguments(parameters)
        model, tokenizer = self._pipeline.model, self._pipeline.tokenizer
        prompts = tokenizer(rows, padding=True, return_tensors="pt").to(model.device)
        generated = model.generate(
            input_ids=prompts.input_ids, attention_mask=prompts.attention_mask, **parameters
        )
        texts = tokenizer.batch_decode(generated, skip_special_tokens=True)
        return [{"generated_text": each} for each in texts]

    def _stream(self, rows: list[Any], parameters: dict[str, Any]) -> Response:
        if self._streams == "huggingface":
            _refuse_other_arguments(parameters)
            make = StreamingUtils.use_hf_default_streamer
        else:
            make = StreamingUtils.get_stream_generator("Accelerate")
            parameters = {"max_new_tokens": StreamingUtils.DEFAULT_MAX_NEW_TOKENS, **parameters}
        model, tokenizer = self._pipeline.model, self._pipeline.tokenizer
        steps = make(model, tokenizer, rows, None, **self._for_generate(rows, parameters))
        output = Output().add_property("content-type", "application/jsonlines")
        # Run the first step now, so that a bad request can still get an error status.
        return service.response(output.add_stream_content(chain(list(islice(steps, 1)), steps)))

    def _for_generate(self, rows: list[Any], parameters: dict[str, Any]) -> dict[str, Any]:
        """Add the defaults of the image's transformers to `parameters`, and check the limits."""
        model, release = self._pipeline.model, self.properties.release
        by_task = (getattr(model.config, "task_specific_params", None) or {}).get(self._task) or {}
        own = model.generation_config.to_diff_dict()

        def with_defaults(release: int) -> dict[str, Any]:
            if self._task.startswith(_TEXT_TO_TEXT):
                defaults = _transformers_defaults(release, True, {**own, **by_task, **parameters})
                return {**defaults, **parameters}  # The pipeline applies `by_task` itself.
            # Until transformers 4.45, building a pipeline wrote the task's settings into the model.
            given = {**(by_task if release < 30 and self._streams == "false" else {}), **parameters}
            if "max_new_tokens" in given:  # It takes precedence over max_length.
                given.pop("max_length", None)
            return {**_transformers_defaults(release, False, {**own, **given}), **given}

        first, *others = map(with_defaults, [release] if release else _RELEASES_THAT_DIFFER)
        if keys := {k for each in others for k in {*first, *each} if first.get(k) != each.get(k)}:
            names = ", ".join(sorted({"max_new_tokens" if k == "max_length" else k for k in keys}))
            raise BadRequest(f"LMI's releases differ on the default. Send {names}. {SET_IMAGE}")
        _require_bounds(self._pipeline, rows, {**own, **by_task, **first})
        return first


def _refuse_other_arguments(parameters: dict[str, Any]) -> None:
    if others := parameters.keys() - _FOR_GENERATE:
        raise BadRequest(f"This model cannot honour {min(others)[:200]!r}. Leave it out.")


def _transformers_defaults(
    release: int, is_text_to_text: bool, given: dict[str, Any]
) -> dict[str, int]:
    """transformers' defaults for what neither the model nor the request has set."""
    if is_text_to_text and release >= 34:
        defaults = {"max_new_tokens": 256, "num_beams": 4}
    else:
        defaults = {"max_length" if release < 33 else "max_new_tokens": 20, "num_beams": 1}
    has_length = given.get("max_new_tokens") or given.get("max_length")
    is_set = {"num_beams": "num_beams" in given}
    return {key: value for key, value in defaults.items() if not is_set.get(key, has_length)}


def _require_bounds(pipeline: Any, rows: list[Any], settings: dict[str, Any]) -> None:
    config = pipeline.model.config
    if not all(isinstance(each, str) and each for each in rows):
        raise BadRequest("`inputs` must be a text or a list of texts, and none may be empty.")
    copies = max(settings.get(key) or 1 for key in ("num_beams", "num_return_sequences"))
    if len(rows) * copies > _MAX_TEXTS:
        raise BadRequest(f"A request may have up to {_MAX_TEXTS} texts and beams. Send fewer.")
    context = getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT
    truncates = config.is_encoder_decoder and bool(settings.get("truncation"))
    prompt = max(map(len, pipeline.tokenizer(rows, truncation=truncates).input_ids))
    before, new = 1 if config.is_encoder_decoder else prompt, settings.get("max_new_tokens")
    if max(prompt, before + new if new else settings["max_length"]) > context:
        raise BadRequest(f"The model's context is {context} tokens. Send or ask for fewer.")
