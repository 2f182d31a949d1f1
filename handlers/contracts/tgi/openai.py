"""TGI's chat and completions. They have OpenAI's shapes, but TGI's own rules and defaults."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...interface import Response
from ...runtimes.generation import Token
from . import bodies, native, prompts, replies
from .errors import Refused, invalid
from .generating import Generation, Model, described

_PASSED_ON = ("frequency_penalty", "repetition_penalty", "seed", "stop", "temperature", "top_p")


class OpenAi:
    def __init__(self, model: Model, model_id: str) -> None:
        self._model, self._model_id, self._release = model, model_id, model.release

    def chat(self, body: Mapping[str, Any]) -> Response:
        fields, messages, prompt = self._read_chat(body)
        parameters = {**self._parameters(fields), "details": fields.get("logprobs", False)}
        if "presence_penalty" in fields:
            parameters["repetition_penalty"] = fields["presence_penalty"] + 2
        parameters["top_n_tokens"] = fields.get("top_logprobs", 0)
        named = fields.get("model", "tgi")
        name = named if named != "tgi" and self._release.since(3) else self._model_id

        def choice(key: str, text: str, tokens: Sequence[Token], generation: Generation) -> Any:
            logprobs = {"content": list(map(_logprob, tokens))} if fields.get("logprobs") else None
            message = {"role": "assistant", "content": text}
            return {"index": 0, key: message, "logprobs": logprobs, **self._finish(generation)}

        def chunks() -> Iterator[dict[str, Any]]:
            generation = self._model.prepare(prompt, parameters, messages=messages)
            for token in self._model.stream(generation):
                delta = choice("delta", "" if token.special else token.text, [token], generation)
                yield self._reply("chat.completion.chunk", [delta], name=name)
            if fields.get("stream_options", {}).get("include_usage"):
                yield self._reply("chat.completion.chunk", [], [generation], name)

        if fields.get("stream"):
            return replies.events(chunks(), self._release, is_openai=True)
        generation = self._model.prepare(prompt, parameters, messages=messages)
        self._model.finish([generation])
        choices = [choice("message", generation.text, generation.tokens, generation)]
        return replies.whole(
            self._reply("chat.completion", choices, [generation], name), [generation]
        )

    def complete(self, body: Mapping[str, Any]) -> Response:
        fields = bodies.read(body, bodies.COMPLETION, self._release)
        texts = [fields["prompt"]] if isinstance(fields["prompt"], str) else fields["prompt"]
        if "suffix" in fields:
            message = "Suffix is not supported and can be achieved by preprocessing the prompt."
            raise Refused(message, "suffix not supported")
        if len(texts) > (limit := self._model.limits.max_client_batch_size):
            message = f"Number of prompts exceeds the maximum allowed batch size of {limit}"
            raise Refused(message, "batch size exceeded")
        parameters = self._parameters(fields)

        def chunks() -> Iterator[dict[str, Any]]:
            for index, generation in enumerate([self._model.prepare(t, parameters) for t in texts]):
                for token in self._model.stream(generation):
                    choice = {"index": index, "text": token.text, "logprobs": None}
                    choice["finish_reason"] = generation.finish_reason or ""
                    yield self._reply(
                        "text_completion", [choice], [generation] if token.finish else []
                    )

        if fields.get("stream"):
            return replies.events(chunks(), self._release, is_openai=True)
        generations = [self._model.prepare(text, parameters) for text in texts]
        self._model.finish(generations)
        choices = [
            {"index": index, "text": generation.text, "logprobs": None, **self._finish(generation)}
            for index, generation in enumerate(generations)
        ]
        return replies.whole(self._reply("text_completion", choices, generations), generations)

    def tokenize_chat(self, body: Mapping[str, Any]) -> Response:
        _, _, prompt = self._read_chat(body)
        tokens = native.tokenize(self._model, prompt, add_special_tokens=False)
        return replies.whole({"tokenize_response": tokens, "templated_text": prompt})

    def _read_chat(
        self, body: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[dict[str, str]], str]:
        fields = bodies.read(body, bodies.CHAT, self._release)
        uses_tools = fields.get("tools") and fields.get("tool_choice") != "none"
        if uses_tools or "response_format" in fields:
            name = "tools" if uses_tools else "response_format"
            raise invalid(f"`{name}` needs a grammar, which rehost does not support. Leave it out.")
        messages = [
            bodies.read(each, bodies.MESSAGE, self._release, "messages[].")
            for each in fields["messages"]
        ]
        for message in messages:
            if isinstance(parts := message["content"], list):
                if not all(isinstance(part.get("text"), str) for part in parts):
                    raise invalid("This model reads only the parts of a message that are `text`.")
                message["content"] = "".join(part["text"] for part in parts)
        return (
            fields,
            messages,
            prompts.of_chat(self._model.engine, self._release.version, messages),
        )

    def _parameters(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        found = {key: fields[key] for key in _PASSED_ON if key in fields}
        found["max_new_tokens"] = fields.get("max_tokens", fields.get("max_completion_tokens"))
        found["do_sample"] = found.get("temperature") != 0 or not self._release.since(2, 0, 2)
        if not found["do_sample"]:
            del found["temperature"]
        return found

    def _finish(self, generation: Generation) -> dict[str, str | None]:
        is_renamed = generation.finish_reason == "eos_token" and self._release.since(2, 3)
        return {"finish_reason": "stop" if is_renamed else generation.finish_reason}

    def _reply(
        self, kind: str, choices: list[Any], counted: Sequence[Generation] = (), name: str = ""
    ) -> dict[str, Any]:
        read = sum(len(each.request.prompt) for each in counted)
        new = sum(len(each.tokens) for each in counted)
        usage = {"prompt_tokens": read, "completion_tokens": new, "total_tokens": read + new}
        return {
            "object": kind if self._release.since(2, 1) else "text_completion",
            "id": "",
            "created": int(time.time()),
            "model": name or self._model_id,
            "system_fingerprint": f"{self._release.name}-native",
            "choices": choices,
            "usage": usage if counted else None,
        }


def _logprob(token: Token) -> dict[str, Any]:
    top = [{"token": each.text, "logprob": each.logprob} for each in token.top]
    return {"token": token.text, "logprob": described(token)["logprob"], "top_logprobs": top}
