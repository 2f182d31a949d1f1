"""Completions and chat, whole or as server-sent events."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from itertools import chain, islice, product
from typing import Any

from .... import timing
from ....codecs import media
from ....errors import BadRequest, summary
from ....interface import Response
from .. import settings
from .generating import Choice, Sampling
from .options import Options, token_lists

_MAX_CHOICES, _MAX_STOPS = 128, 4
_USUAL_TOKENS = 16  # of a completion. A chat may fill the context.
_UNKNOWN_CONTEXT = 2048


def answer(options: Options, pipeline: Any, is_chat: bool) -> Response:
    # An earlier `generate` takes the sampler and the stops without a word, and ignores them.
    settings.require_transformers((4, 17), "This route")
    model, tokenizer = pipeline.model, pipeline.tokenizer
    if is_chat:
        prompts = [_chat_prompt(options.take("messages"), tokenizer)]
        asked = options.number("max_tokens", None, 1, 1e9, whole=True)
        asked = options.number("max_completion_tokens", asked, 1, 1e9, whole=True)
    else:
        prompts = token_lists(options.take("prompt"), "prompt", tokenizer.encode, _MAX_CHOICES)
        asked = options.number("max_tokens", _USUAL_TOKENS, 1, 1e9, whole=True)
    echoes = not is_chat and options.flag("echo")
    count = options.number("n", 1, 1, _MAX_CHOICES // len(prompts), whole=True)
    sampling = Sampling(
        options.number("temperature", 1, 0, 2),
        options.number("top_p", 1, 0, 1),
        options.number("seed", None, -(2**63), 2**63, whole=True),
        _stops(options.take("stop", [])),
    )
    streams, extras = options.flag("stream"), Options(options.take("stream_options", {}))
    with_usage = extras.flag("include_usage")
    extras.refuse_the_rest()
    options.refuse_the_rest()
    choices = [
        Choice(model, tokenizer, prompt, _room(model, prompt, asked), sampling, number, echoes)
        for prompt, number in product(prompts, range(count))
    ]
    timing.stage("model")
    reply = _Reply(options.model, is_chat, choices, sum(map(len, prompts)))
    if not streams:
        return Response(json.dumps(reply.whole()).encode(), media.JSON)
    events = reply.events(with_usage)
    # The first is made here, so that an early failure still gets its status.
    return Response(b"", "text/event-stream", chunks=chain(list(islice(events, 1)), events))


class _Reply:
    def __init__(
        self, model: str, is_chat: bool, choices: list[Choice], prompt_tokens: int
    ) -> None:
        self._is_chat, self._choices, self._prompt_tokens = is_chat, choices, prompt_tokens
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{os.urandom(12).hex()}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> dict[str, Any]:
        found = []
        for index, choice in enumerate(self._choices):
            made = choice.whole()
            message = {"message": {"role": "assistant", "content": made}}
            found.append(
                _choice(index, message if self._is_chat else {"text": made}, choice.ending)
            )
        return {**self._head, "choices": found, "usage": self._usage()}

    def events(self, with_usage: bool) -> Iterator[bytes]:
        head = {**self._head, "object": "chat.completion.chunk"} if self._is_chat else self._head
        for index, choice in enumerate(self._choices):
            delta = {"role": "assistant"}
            for piece in chain(choice.pieces(), [""]):
                delta = {**delta, "content": piece}
                said = {"delta": delta} if self._is_chat else {"text": piece}
                ending = None if piece else choice.ending
                yield _event({**head, "choices": [_choice(index, said, ending)]})
                delta = {}
        if with_usage:
            yield _event({**head, "choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _usage(self) -> dict[str, int]:
        made = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": made,
            "total_tokens": self._prompt_tokens + made,
        }


def _choice(index: int, said: dict[str, Any], ending: str | None) -> dict[str, Any]:
    return {"index": index, **said, "logprobs": None, "finish_reason": ending}


def _event(value: Any) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()


def _stops(given: Any) -> tuple[str, ...]:
    stops = given if isinstance(given, list) else [given]
    if len(stops) > _MAX_STOPS or not all(each and isinstance(each, str) for each in stops):
        raise BadRequest(f"stop must be a text, or a list of up to {_MAX_STOPS}.")
    return tuple(stops)


def _room(model: Any, prompt: list[int], asked: int | None) -> int:
    context = getattr(model.config, "max_position_embeddings", None) or _UNKNOWN_CONTEXT
    room = context - (1 if model.config.is_encoder_decoder else len(prompt))
    if len(prompt) > context or (asked or 1) > room:
        raise BadRequest(
            f"The model's context is {context} tokens. The prompt has {len(prompt)}, and "
            f"{asked or 1} more are asked for. Shorten it, or lower max_tokens."
        )
    return asked or room


def _chat_prompt(messages: Any, tokenizer: Any) -> list[int]:
    if not getattr(tokenizer, "chat_template", None):
        raise BadRequest("This model has no chat template. Use /v1/completions.")
    if not (messages and isinstance(messages, list)):
        raise BadRequest('messages must be a list such as [{"role": "user", "content": "Hi"}].')
    plain = list(map(_message, messages))
    try:
        prompt = tokenizer.apply_chat_template(plain, tokenize=False, add_generation_prompt=True)
    except Exception as error:  # A template raises for what it does not take, such as a role.
        raise BadRequest(f"The chat template refuses these messages: {summary(error)}") from None
    return tokenizer.encode(prompt, add_special_tokens=False)


def _message(given: Any) -> dict[str, str]:
    if not isinstance(given, dict):
        raise BadRequest("Each message must be an object with a role and content.")
    fields = Options({key: value for key, value in given.items() if value != []})
    role, content, name = fields.take("role"), fields.take("content"), fields.take("name")
    fields.refuse_the_rest()
    if isinstance(content, list):
        parts = [each.get("text") if isinstance(each, dict) else None for each in content]
        content = "\n".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if role not in ("system", "developer", "user", "assistant") or not isinstance(content, str):
        raise BadRequest("This model takes only text, from the roles system, user and assistant.")
    role = "system" if role == "developer" else role
    return {"role": role, "content": content, **({"name": name} if name else {})}
