"""Completions and chat over an engine, whole or streamed."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from ... import timing
from ...codecs import media
from ...errors import BadRequest
from ...interface import Response
from ..generation import Engine, GenerationRequest, streamed
from .options import Options, token_lists
from .replies import Reply

_MAX_CHOICES, _MAX_STOP_LENGTH = 128, 1024


class Completions:
    """OpenAI's behaviour. A contract overrides the members in which its original server differs."""

    usual_tokens: int | None = 16  # a completion's default length. None fills the context.
    usual_chat_tokens: int | None = None
    max_stops, max_top_logprobs = 4, 20
    stream_type, stream_end = "text/event-stream", b"data: [DONE]\n\n"
    reply_class = Reply

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def answer(self, body: Any, is_chat: bool) -> Response:
        """`body` is the request's JSON. A key that no method takes from it is refused."""
        options = Options(body)
        prompts = [self.chat_prompt(options)] if is_chat else self.prompts(options)
        asked = self.usual_chat_tokens if is_chat else self.usual_tokens
        for name in ("max_tokens", "max_completion_tokens")[: 1 + is_chat]:
            asked = options.number(name, asked, 1, 1e9, whole=True)
        echoes = not is_chat and options.flag("echo")
        count = options.number("n", 1, 1, _MAX_CHOICES // len(prompts), whole=True)
        fields = self.sampling(options, is_chat)
        streams, extras = options.flag("stream"), Options(options.take("stream_options", {}))
        with_usage = extras.flag("include_usage")
        extras.refuse_the_rest()
        self.refuse_the_rest(options)
        if echoes and fields.get("logprobs"):
            raise BadRequest("This model cannot honour 'echo' with 'logprobs'. Leave one out.")
        requests, seed = [], fields.pop("seed", None)
        for prompt, number in product(prompts, range(count)):
            own = None if seed is None else seed + number * 1_000_003
            length = self.length(prompt, asked)
            requests.append(GenerationRequest(prompt, length, seed=own, **fields))
        timing.stage("model")
        reply = self.reply_class(self.head(options, is_chat), is_chat, sum(map(len, prompts)))
        starts = [self.engine.decode(each.prompt) if echoes else "" for each in requests]
        if streams:
            events = reply.events(starts, list(map(self.engine.generate, requests)), with_usage)
            return streamed(self._framed(events), self.stream_type)
        whole = reply.whole(starts, self.engine.generate_all(requests))
        return Response(json.dumps(whole).encode(), media.JSON)

    def prompts(self, options: Options) -> list[list[int]]:
        return token_lists(options.take("prompt"), "prompt", self.engine.encode, _MAX_CHOICES)

    def chat_prompt(self, options: Options) -> list[int]:
        return self.engine.chat_prompt(self.messages(options))

    def messages(self, options: Options) -> list[dict[str, str]]:
        if not ((given := options.take("messages")) and isinstance(given, list)):
            raise BadRequest('messages must be a list such as [{"role": "user", "content": "Hi"}].')
        return list(map(_message, given))

    def length(self, prompt: list[int], asked: int | None) -> int:
        return asked or max(self.engine.room(prompt), 1)

    def sampling(self, options: Options, is_chat: bool) -> dict[str, Any]:
        """The fields of each `GenerationRequest`, besides its prompt and length."""
        most = self.max_top_logprobs
        options.drop("logprobs", False)
        top_n = options.number("top_logprobs" if is_chat else "logprobs", None, 0, most, whole=True)
        logprobs = options.flag("logprobs") if is_chat else top_n is not None
        if top_n and not logprobs:
            raise BadRequest("top_logprobs needs logprobs to be true.")
        return {
            "temperature": options.number("temperature", 1, 0, 2),
            "top_p": options.number("top_p", 1, 0, 1),
            "seed": options.number("seed", None, -(2**63), 2**64, whole=True),
            "frequency_penalty": options.number("frequency_penalty", 0, -2, 2),
            "presence_penalty": options.number("presence_penalty", 0, -2, 2),
            "stops": self.stops(options.take("stop", [])),
            "logprobs": logprobs,
            "top_n": top_n or 0,
        }

    def stops(self, given: Any) -> list[str]:
        stops = given if isinstance(given, list) else [given]
        are_texts = all(isinstance(s, str) and 0 < len(s) <= _MAX_STOP_LENGTH for s in stops)
        if len(stops) > self.max_stops or not are_texts:
            raise BadRequest(f"stop must be a short text, or a list of up to {self.max_stops}.")
        return stops

    def refuse_the_rest(self, options: Options) -> None:
        options.refuse_the_rest()

    def head(self, options: Options, is_chat: bool) -> dict[str, Any]:
        """The keys that a reply and each of its events start with."""
        return {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{os.urandom(12).hex()}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": options.model,
        }

    def frame(self, event: dict[str, Any]) -> bytes:
        return f"data: {json.dumps(event)}\n\n".encode()

    def _framed(self, events: Iterable[dict[str, Any]]) -> Iterator[bytes]:
        yield from map(self.frame, events)
        if self.stream_end:
            yield self.stream_end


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
