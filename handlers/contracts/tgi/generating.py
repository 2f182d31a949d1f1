"""Translates a TGI request into engine requests, and reports their tokens as TGI does."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...batching.scheduler import map_batched
from ...runtimes.generation import Engine, GenerationRequest, Token
from . import files, prompts, validation
from .errors import Refused, invalid
from .launcher import Limits
from .releases import Release, Undecided, Version, default_length

_REASONS = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}
_STOP_WINDOW = 300  # TGI looks for a stop sequence in this many characters at the end of the text.


@dataclass
class Generation:
    """One sequence, whose fields are filled in as it is generated."""

    request: GenerationRequest
    stops: Sequence[str]
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    text: str = ""

    def with_another_seed(self) -> Generation:
        seed = None if self.request.seed is None else secrets.randbits(64)
        return Generation(replace(self.request, seed=seed), self.stops)

    def summary(self) -> dict[str, Any]:
        return {
            "finish_reason": self.finish_reason,
            "generated_tokens": len(self.tokens),
            "seed": self.request.seed,
        }


class Model:
    def __init__(self, engine: Engine, folder: Path, limits: Limits, release: Release) -> None:
        self.engine, self.limits, self.release = engine, limits, release
        tokenizer = engine.tokenizer
        self._ends = set(files.listed_end_ids(folder, release) or [tokenizer.eos_token_id]) - {None}
        cleans_up = files.cleans_up_spaces(folder, release)
        self._clean: Callable[[str], str] = tokenizer.clean_up_tokenization if cleans_up else str
        self._running = 0

    def prepare(
        self,
        inputs: str,
        parameters: Mapping[str, Any],
        streams: bool = False,
        messages: Sequence[Mapping[str, str]] | None = None,
    ) -> Generation:
        """Validate a request and build its `Generation`.

        For a chat, `inputs` is the rendered text.
        """
        validation.check(inputs, parameters, self.limits, streams)
        get, tokenize = parameters.get, lru_cache(None)(self.engine.encode)

        def encode(version: Version) -> list[int]:
            text = inputs
            if messages is not None and version != self.release.version:
                text = prompts.of_chat(self.engine, max(version, (1, 4, 1)), messages)
            ids = tokenize(text, messages is None or version < (2, 3))
            return prompts.fitted(self.engine, version, ids, get("truncate"))

        try:
            length = get("max_new_tokens") or self.release.decide(
                default_length, "the length of a text that has no `max_new_tokens` or `max_tokens`"
            )
            prompt = self.release.decide(encode, "the tokens of this prompt")
        except Undecided as error:
            raise invalid(str(error)) from None
        room = max(self.limits.max_total_tokens - len(prompt), 0)
        validation.check_lengths(len(prompt), length or room, self.limits)
        filters = {key: parameters[key] for key in ("top_k", "top_p", "typical_p") if get(key)}
        samples = get("do_sample") or filters or get("temperature", 1) != 1
        request = GenerationRequest(
            prompt,
            length or min(room, self.engine.room(prompt)),
            temperature=get("temperature", 1) if samples else 0,
            seed=get("seed", secrets.randbits(64)) if samples else None,
            repetition_penalty=get("repetition_penalty"),
            ignore_eos=self._ends != set(self.engine.eos_ids),
            stop_ids=sorted(self._ends),
            logprobs=streams or get("details", False) or get("best_of", 1) > 1,
            top_n=get("top_n_tokens", 0),
            **filters,
        )
        return Generation(request, get("stop", ()))

    def finish(self, generations: Sequence[Generation]) -> None:
        """Run the generations to completion, in one batch."""
        with self._admitted(len(generations)):
            map_batched(list, [self._tokens(each) for each in generations])

    def stream(self, generation: Generation) -> Iterator[Token]:
        with self._admitted(1):
            yield from self._tokens(generation)

    def prefill(self, generation: Generation) -> list[dict[str, Any]]:
        """Return the prompt's tokens.

        For an encoder-decoder, TGI gives the decoder's start token.
        """
        ids = self._decoder_start() or generation.request.prompt
        return [
            {"id": token.id, "text": token.text, "logprob": token.logprob}
            for token in self.engine.prefill(ids)
        ]

    @contextmanager
    def _admitted(self, count: int) -> Iterator[None]:
        if self._running + count > self.limits.max_concurrent_requests:
            raise Refused("Model is overloaded", "overloaded", 429)
        self._running += count
        try:
            yield
        finally:
            self._running -= count

    def _tokens(self, generation: Generation) -> Generator[Token, None, None]:
        request, ending = generation.request, ""
        with closing(self.engine.generate(request)) as tokens:
            for token in tokens:
                if not generation.tokens and (start := self._decoder_start()):
                    token.text = self._after(start, [token.id], skips_special=False)
                token.text = self._clean(token.text)
                for each in token.top:  # TGI decodes top tokens without the preceding text.
                    each.text = self.engine.decode([each.id], False)
                generation.tokens.append(token)
                ending = (ending + token.text)[-_STOP_WINDOW:]
                # TGI matches stops with a regex that ends in `$`, which also matches before a final
                # newline.
                if any(ending.endswith((stop, stop + "\n")) for stop in generation.stops):
                    token.finish = "eos" if token.finish == "eos" else "stop"
                if len(generation.tokens) == request.max_new_tokens:
                    token.finish = "length"
                if token.finish:
                    tokens.close()
                    generation.finish_reason = _REASONS[token.finish]
                    generation.text = self._text(generation)
                yield token

    def _text(self, generation: Generation) -> str:
        ids = [token.id for token in generation.tokens]
        if not self.release.since(1, 1):
            return self.engine.decode(ids)
        return self._after(self._decoder_start() or generation.request.prompt[-1:], ids)

    def _after(self, before: Sequence[int], ids: Sequence[int], skips_special: bool = True) -> str:
        """Return the text that `ids` add after the tokens `before`.

        Many tokenizers drop the leading space if `ids` are decoded alone.
        """
        start, whole = (
            self._clean(self.engine.decode(each, skips_special))
            for each in (before, [*before, *ids])
        )
        return whole[len(start) :]

    def _decoder_start(self) -> list[int]:
        has_one = self.engine.is_encoder_decoder
        return [self.engine.generation_config.decoder_start_token_id] if has_one else []


def described(token: Token) -> dict[str, Any]:
    logprob = token.logprob if math.isfinite(token.logprob or 0) else None
    return {"id": token.id, "text": token.text, "logprob": logprob, "special": token.special}
