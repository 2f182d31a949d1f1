"""TGI's own requests, which have `inputs`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate
from statistics import fmean
from typing import Any

from ...interface import Response
from . import bodies, replies
from .generating import Generation, Model, described


def answer(
    model: Model, body: Mapping[str, Any], streams: bool | None = None, echoes: bool = False
) -> Response:
    """Answer a generation request.

    `streams` is None on /invocations, where the body's `stream` decides and a reply that is not
    streamed is wrapped in a list.
    """
    fields = bodies.read(body, bodies.GENERATE, model.release)
    # From 1.4, a body with no `parameters` at all is sampled.
    given = fields.get("parameters", {"do_sample": model.release.since(1, 4)})
    parameters = bodies.read(given, bodies.PARAMETERS, model.release, "parameters.")
    inputs = fields["inputs"]
    echo = inputs if parameters.get("return_full_text", echoes) else ""
    if fields.get("stream") if streams is None else streams:
        return replies.events(_events(model, inputs, parameters, echo), model.release)
    if parameters.get("decoder_input_details"):
        parameters["details"] = True
    first = model.prepare(inputs, parameters)
    generations = [
        first,
        *(first.with_another_seed() for _ in range(1, parameters.get("best_of", 1))),
    ]
    model.finish(generations)
    if len(generations) > 1:
        generations.sort(key=lambda each: -fmean(token.logprob or 0 for token in each.tokens))
    best, *others = generations
    reply: dict[str, Any] = {"generated_text": echo + best.text}
    if parameters.get("details"):
        prefill = model.prefill(best) if parameters.get("decoder_input_details") else []
        reply["details"] = _details(best, prefill)
        if others:
            reply["details"]["best_of_sequences"] = [
                {"generated_text": echo + each.text, **_details(each, prefill)} for each in others
            ]
    return replies.whole([reply] if streams is None else reply, [best])


def tokenize(model: Model, text: str, add_special_tokens: bool = True) -> list[dict[str, Any]]:
    """Return the tokens with their offsets in bytes, as TGI does.

    The tokenizer counts characters.
    """
    ids, tokenizer = model.engine.encode(text, add_special_tokens), model.engine.tokenizer
    spans = [(0, 0)] * len(ids)
    if tokenizer.is_fast:
        found = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
        spans = found["offset_mapping"]
    places = [0, *accumulate(len(character.encode()) for character in text)]
    return [
        {"id": each, "text": text[start:end], "start": places[start], "stop": places[end]}
        for each, (start, end) in zip(ids, spans)
    ]


def _details(generation: Generation, prefill: list[dict[str, Any]]) -> dict[str, Any]:
    tokens = generation.tokens
    found = {**generation.summary(), "prefill": prefill, "tokens": list(map(described, tokens))}
    if generation.request.top_n:
        found["top_tokens"] = [list(map(described, token.top)) for token in tokens]
    return found


def _events(
    model: Model, inputs: str, parameters: Mapping[str, Any], echo: str
) -> Iterator[dict[str, Any]]:
    generation, since = model.prepare(inputs, parameters, streams=True), model.release.since
    for index, token in enumerate(model.stream(generation), 1):
        event: dict[str, Any] = {"index": index} if since(1, 4) else {}
        event["token"] = described(token)
        if token.top:
            event["top_tokens"] = list(map(described, token.top))
        details = generation.summary() if token.finish and parameters.get("details") else None
        if details and since(2, 3):
            details["input_length"] = len(generation.request.prompt)
        text = echo + generation.text if token.finish else None
        yield {**event, "generated_text": text, "details": details}
