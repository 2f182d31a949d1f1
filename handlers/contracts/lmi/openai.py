"""Reads OpenAI requests as vLLM does. LMI's `parameters` uses the same sampling keys."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from ...errors import BadRequest
from ...runtimes.generation import Engine, Token
from ...runtimes.openai.completions import Completions
from ...runtimes.openai.options import Options
from ...runtimes.openai.replies import Reply

LINES = "application/jsonlines"
# vLLM keys that would change the output, and that rehost refuses. Keys unknown to vLLM are ignored,
# as LMI ignores them in `parameters`.
UNSUPPORTED = (
    "allowed_token_ids", "bad_words", "extra_args", "guided_choice", "guided_decoding",
    "guided_grammar", "guided_json", "guided_regex", "logits_processors", "prompt_embeds",
    "repetition_detection", "response_format", "structured_outputs", "suffix", "use_beam_search",
    "vllm_xargs",
)  # fmt: skip
_GREEDY_BELOW, _MIN_TEMPERATURE = 1e-5, 1e-2


class VllmReply(Reply):
    def choice(self, *values: Any, **named: Any) -> dict[str, Any]:
        return {**super().choice(*values, **named), "stop_reason": stop_reason(values[2][-1])}


class Vllm(Completions):
    """OpenAI's completions and chat, with vLLM's sampling keys and defaults.

    `usual` holds the model's sampling defaults, named as in generation_config.json. `ends` holds
    the ids of the end-of-sequence tokens.
    """

    max_stops, reply_class = 64, VllmReply

    def __init__(self, engine: Engine, name: str, usual: Mapping[str, Any], ends: set[int]) -> None:
        super().__init__(engine)
        self.name, self.usual, self._ends = name, usual, ends
        self.usual_chat_tokens = usual.get("max_new_tokens")

    def chat_prompt(self, options: Options) -> list[int]:
        variables = options.take("chat_template_kwargs", {})
        taken = inspect.signature(self.engine.tokenizer.apply_chat_template).parameters.keys()
        if not isinstance(variables, dict) or variables.keys() & {*taken, "messages", "self"}:
            raise BadRequest("chat_template_kwargs must be an object of the template's variables.")
        for name in ("add_generation_prompt", "continue_final_message"):
            if (value := options.take(name)) is not None:
                variables[name] = bool(value)
        text = self.engine.chat_text(self.messages(options), **variables)
        return truncated(self.engine.encode(text, options.flag("add_special_tokens")), options)

    def sampling(self, options: Options, is_chat: bool) -> dict[str, Any]:
        def number(name: str, usual: float, least: float, most: float, whole: bool = False) -> Any:
            return options.number(name, self.usual.get(name, usual), least, most, whole)

        temperature, top_p = number("temperature", 1, 0, 1e9), number("top_p", 1, 1e-30, 1)
        ignores_end, stop_ids = options.flag("ignore_eos"), options.take("stop_token_ids", [])
        if not (isinstance(stop_ids, list) and all(type(each) is int for each in stop_ids)):
            raise BadRequest("stop_token_ids must be a list of whole numbers.")
        options.take("spaces_between_special_tokens")  # A fast tokenizer ignores this key.
        return {
            **super().sampling(options, is_chat),
            "temperature": 0 if temperature < _GREEDY_BELOW else max(temperature, _MIN_TEMPERATURE),
            "top_p": top_p,
            "top_k": max(number("top_k", 0, -1, 1e9, whole=True), 0) or None,
            "min_p": number("min_p", 0, 0, 1),
            "repetition_penalty": number("repetition_penalty", 1, 1e-6, 1e6),
            "min_new_tokens": number("min_tokens", 0, 0, 1e9, whole=True),
            "logit_bias": _bias(options.take("logit_bias", {})),
            "ignore_eos": ignores_end or not self._ends.issuperset(self.engine.eos_ids),
            "stop_ids": [*stop_ids, *(() if ignores_end else self._ends)],
            "keeps_stop": options.flag("include_stop_str_in_output"),
            "keeps_special_tokens": options.take("skip_special_tokens") is False,
        }

    def head(self, options: Options, is_chat: bool) -> dict[str, Any]:
        return {**super().head(options, is_chat), "model": options.model or self.name}


class VllmLines(Vllm):
    """On /invocations, LMI streams the events without their `data:`, and without `[DONE]`."""

    stream_type, stream_end = LINES, b""

    def frame(self, event: dict[str, Any]) -> bytes:
        return line(event)


def truncated(prompt: list[int], options: Options) -> list[int]:
    kept = options.number("truncate_prompt_tokens", None, 1, 1e9, whole=True)
    return prompt[-kept:] if kept else prompt


def stop_reason(last: Token) -> str | int | None:
    """Return the stop string or token id that ended generation. Like vLLM, give None for EOS."""
    return last.stop or (last.id if last.finish == "eos" and not last.special else None)


def refuse_unsupported(parameters: Mapping[str, Any]) -> None:
    if name := next(filter(parameters.get, UNSUPPORTED), None):
        raise BadRequest(f"This model cannot honour {name!r}. Leave it out.")


def line(value: Any, end: str = "\n") -> bytes:
    return (json.dumps(value, ensure_ascii=False) + end).encode()


def _bias(given: Any) -> dict[int, float]:
    if not isinstance(given, dict) or not all(re.fullmatch("[0-9]{1,9}", key) for key in given):
        raise BadRequest("logit_bias must be an object whose keys are token ids.")
    values = Options(given)
    return {int(key): max(-100, min(100, values.number(key, 0, -1e30, 1e30))) for key in given}
