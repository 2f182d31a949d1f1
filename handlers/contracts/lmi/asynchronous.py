"""LMI's async mode, which turns every request into a vLLM completion or chat request."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ... import timing
from ...codecs import media
from ...errors import BadRequest
from ...interface import Handler, Response
from ...runtimes.generation import GenerationRequest, Token, streamed, text_of
from ...runtimes.openai.options import Options
from ...worker.placement import LoadInputs
from . import openai
from .generating import Generating, prompt_and_parameters, unreadable
from .openai import LINES, VllmLines, line

_RENAMED = {
    "max_new_tokens": "max_tokens",
    "return_full_text": "echo",
    "truncate": "truncate_prompt_tokens",
    "top_n_tokens": "n",
    "ignore_eos_token": "ignore_eos",
}
_DEFAULT_MAX_TOKENS = 30


def load(given: LoadInputs) -> Handler:
    return Asynchronous(given)


class Asynchronous(Generating):
    mode = "async"

    def __init__(self, given: LoadInputs) -> None:
        super().__init__(given)
        self._vllm = VllmLines(self.engine, self.name, self.usual, self.ends)

    def invoke(self, body: dict[str, Any]) -> Response:
        if "prompt" not in body and "inputs" in body:
            return self._complete(body)
        if "prompt" not in body and "messages" not in body:
            raise unreadable("The body must have `inputs`, `prompt` or `messages`.")
        return self._vllm.answer(body, is_chat="prompt" not in body)

    def _complete(self, body: dict[str, Any]) -> Response:
        text, parameters = prompt_and_parameters(body)
        openai.refuse_unsupported(parameters)
        renamed = {new: parameters[old] for old, new in _RENAMED.items() if old in parameters}
        greedy = {} if parameters.get("do_sample", True) else {"temperature": 0}
        options = Options({"stream": body.get("stream"), **renamed, **parameters, **greedy})
        streams, has_details = options.flag("stream"), bool(options.take("details"))
        # With n > 1, LMI returns only the first sequence, but a stream interleaves them all.
        if options.number("n", 1, 1, 128, whole=True) > 1 and streams:
            raise BadRequest("A stream has one text. Leave out `n` and `top_n_tokens`.")
        prompt = self.engine.encode(text, options.take("add_special_tokens") is not False)
        prompt = openai.truncated(prompt, options)
        length = options.number("max_tokens", _DEFAULT_MAX_TOKENS, 1, 1e9, whole=True)
        fields = {**self._vllm.sampling(options, False), "logprobs": streams or has_details}
        request, start = GenerationRequest(prompt, length, **fields), text * options.flag("echo")
        timing.stage("model")
        tokens = self.engine.generate(request)
        if streams:
            return streamed(_lines(tokens, request, start, has_details), LINES)
        generated = list(tokens)
        reply: dict[str, Any] = {"generated_text": start + text_of(generated)}
        if has_details:
            has_prefill = bool(options.take("decoder_input_details"))
            read = self.engine.prefill(prompt) if start or has_prefill else []
            reply["details"] = {
                # LMI reports vLLM's stop_reason here, which is null unless a stop matched.
                "finish_reason": openai.stop_reason(generated[-1]),
                "generated_tokens": len(generated),
                "seed": request.seed,
                "prefill": self._token_details(read[1:] if has_prefill else []),
                "tokens": self._token_details([*read, *generated] if start else generated),
            }
        return Response(line(reply), media.JSON)

    def _token_details(self, tokens: Sequence[Token]) -> list[dict[str, Any]]:
        decode = self.engine.decode
        return [{"id": t.id, "text": decode([t.id], False), "logprob": t.logprob} for t in tokens]


def _lines(
    tokens: Iterator[Token], request: GenerationRequest, text: str, has_details: bool
) -> Iterator[bytes]:
    for count, token in enumerate(tokens, 1):
        text, details = text + token.added, None
        if token.finish and has_details:
            details = {
                "finish_reason": "length" if token.finish == "length" else "stop",
                "seed": request.seed,
                "generated_tokens": count + 1,  # LMI's count is one too high.
                "input_length": len(request.prompt),
            }
        token_details = {"id": token.id, "text": token.added, "logprob": token.logprob}
        whole = text if token.finish else None
        yield line(
            {"index": 0, "token": token_details, "generated_text": whole, "details": details}
        )
