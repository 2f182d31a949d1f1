"""LMI's rolling batch: how each release and backend reads `parameters`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ... import timing
from ...errors import BadRequest, RequestError
from ...interface import Handler, Request, Response
from ...runtimes.generation import GenerationRequest
from ...runtimes.openai.options import Options
from ...worker.placement import LoadInputs
from . import openai, service
from .generating import Generating, prompt_and_parameters
from .layouts import Layout
from .openai import Vllm
from .properties import SET_IMAGE
from .rolling_chat import RollingChat

_RENAMED = {"stop_sequences": "stop", "ignore_eos_token": "ignore_eos", "top_n_tokens": "logprobs"}
# The sampling filters, each with the value that turns it off.
_FILTERS = {"temperature": 1, "top_k": 0, "top_p": 1, "typical_p": 1}
_OLD_LMI_DIST_KEYS = (*_FILTERS, "repetition_penalty", "seed", "stop_sequences", "ignore_eos_token")
_OLD_TRUNCATE = 1000  # Before 0.25, lmi-dist kept only this many tokens from the end of a prompt.
_MAX_TEXTS = 128


def load(given: LoadInputs) -> Handler:
    return Rolling(given)


class Rolling(Generating):
    def __init__(self, given: LoadInputs) -> None:
        super().__init__(given)
        found, self._backend = self.properties, given.parsed["backend"]
        self.mode = f"rolling batch, as {self._backend}"
        self._is_old = found.is_before(27)
        self._vllm = Vllm(self.engine, self.name, {}, self.ends)
        self._chat = RollingChat(self.engine, self.usual, self.ends, found, self._backend)

    def invoke(self, body: dict[str, Any]) -> Response:
        if self._backend == "scheduler":
            _refuse_for_scheduler(body)
        if "messages" in body and not self._is_old:
            return self._chat.answer(body, is_chat=True)
        text, parameters = prompt_and_parameters(body)
        layout = Layout(self.properties, self._backend, text, parameters, bool(body.get("stream")))
        request, count = self._request(text, parameters)
        layout.keeps_special_tokens = request.keeps_special_tokens
        request = replace(request, logprobs=layout.shows_tokens or count > 1)
        timing.stage("model")
        if layout.has_details and parameters.get("decoder_input_details"):
            layout.prefill = self.engine.prefill(request.prompt)
        if count == 1:
            return layout.response(self.engine.generate(request))
        seed = request.seed
        seeds = [None if seed is None else seed + number for number in range(count)]
        return layout.best_of(self.engine.generate_all([replace(request, seed=s) for s in seeds]))

    def error_response(self, error: RequestError, request: Request) -> Response:
        if error.status == 400 and not request.path:
            error = RequestError(error.message, service.FAILED)
        return super().error_response(error, request)

    def _request(self, text: str, parameters: dict[str, Any]) -> tuple[GenerationRequest, int]:
        """Return the request for one sequence, and the number of sequences to generate."""
        given, prompt = Options(parameters), self.engine.encode(text)
        if given.number("num_beams", 1, 1, 1e9, whole=True) > 1:
            raise BadRequest("This model cannot honour 'num_beams'. Leave it out.")
        samples, own = self._samples(parameters), {}
        # LMI's scheduler ignored stops and penalties, and kept special tokens.
        if self._backend == "scheduler":
            parameters = {"skip_special_tokens": False}
        elif self._is_old and self._backend == "lmi-dist":
            kept = _OLD_TRUNCATE if self.properties.is_before(25) else 0
            prompt = prompt[-given.number("truncate", kept, 0, 1e9, whole=True) :]
            own = {"stops_at_token_end": True, "typical_p": given.number("typical_p", 1, 1e-9, 1)}
            parameters = {key: parameters[key] for key in _OLD_LMI_DIST_KEYS if key in parameters}
        openai.refuse_unsupported(parameters)
        renamed = {new: parameters[old] for old, new in _RENAMED.items() if old in parameters}
        options = Options({**parameters, **renamed, **({} if samples else {"temperature": 0})})
        prompt = openai.truncated(prompt, options)
        is_old_vllm = self._is_old and self._backend == "vllm"
        default_length = given.number("max_tokens", 16, 1, 1e9, whole=True) if is_old_vllm else 30
        asked = given.number("max_new_tokens", default_length, 1, 1e9, whole=True)
        counts = [options.number(name, 1, 1, _MAX_TEXTS, whole=True) for name in ("n", "best_of")]
        # LMI's backends stop generating when the context is full, and refuse a request only if its
        # prompt alone fills the context.
        length = max(min(asked, self.engine.room(prompt)), 1)
        fields = {**self._vllm.sampling(options, False), **own}
        return GenerationRequest(prompt, length, **fields), max(counts)

    def _samples(self, parameters: dict[str, Any]) -> bool:
        release, asked = self.properties.release, parameters.get("do_sample")
        if self._backend == "scheduler":
            return False
        if asked is not None and not isinstance(asked, bool):
            raise BadRequest("do_sample must be true or false.")
        if self._is_old and self._backend == "vllm":
            return True
        has_filter = any(parameters.get(key, off) != off for key, off in _FILTERS.items())
        if self._is_old and has_filter and not asked:
            raise BadRequest(
                f"Whether this release samples for one of {', '.join(_FILTERS)} alone is not "
                "known. Send do_sample: true, or leave those out."
            )
        if asked is None and parameters.get("temperature"):
            if release is None:
                raise BadRequest(
                    "With a temperature and no do_sample, LMI is greedy up to 0.31 and samples "
                    f"since. Send do_sample. {SET_IMAGE}"
                )
            return release >= 32
        return bool(asked)


def _refuse_for_scheduler(body: dict[str, Any]) -> None:
    """Allow only greedy decoding: rehost cannot reproduce the scheduler's other searches."""
    given = body["parameters"] if isinstance(body.get("parameters"), dict) else {}
    asked = {
        "do_sample": str(given.get("do_sample")).lower() == "true",
        "decoding_strategy": given.get("decoding_strategy") not in (None, "greedy"),
        "cached_prompt": "cached_prompt" in body or "cached_prompt" in given,
        "messages": "messages" in body,
    }
    if name := next(filter(asked.get, asked), None):
        raise BadRequest(
            f"This model ran on LMI's scheduler, whose answer to {name} rehost cannot give. Leave "
            "that out, or set the model's option.rolling_batch to lmi-dist."
        )
