"""Generated text as server-sent events, each sent as soon as its words are made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import transformers

from ...acceleration.generation.stepping import as_it_is_made
from ...errors import BadRequest
from . import payloads, settings

_TASKS = ("text-generation", "text2text-generation", "summarization", "translation")


def events(
    pipeline: Any, inputs: Any, parameters: dict[str, Any], call: Callable[[dict[str, Any]], Any]
) -> Iterator[str]:
    """One event for each piece of text, and a last one that holds the usual result."""
    if not str(getattr(pipeline, "task", "")).startswith(_TASKS):
        raise BadRequest(f'"stream" is for these tasks only: {", ".join(_TASKS)}.')
    settings.require_transformers((4, 28), '"stream"')
    is_chat = isinstance(inputs, list) and all(isinstance(each, dict) for each in inputs)
    if not (isinstance(inputs, str) or is_chat) or parameters.get("num_return_sequences", 1) != 1:
        raise BadRequest('"stream" takes one text or one chat, and returns one sequence.')
    # Beam search, which many of these models default to, has no text until its end.
    return _run(pipeline.tokenizer, lambda hook: call({"num_beams": 1, **parameters, **hook}))


def _run(tokenizer: Any, generate: Callable[[dict[str, Any]], Any]) -> Iterator[str]:
    def make(send: Callable[[str], None]) -> None:
        class Streamer(transformers.TextStreamer):
            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                if text:
                    send(_event({"token": {"text": text}}))

        made = generate({"streamer": Streamer(tokenizer, True, skip_special_tokens=True)})
        send(_event({"token": {"text": ""}, **made[0]}))

    return as_it_is_made(make)


def _event(value: Any) -> str:
    return f"data: {payloads.write_json(value)}\n\n"
