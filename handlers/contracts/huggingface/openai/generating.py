"""One generated text. It has its own random numbers, so a seed holds beside other callers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ..streaming import as_it_is_made

# Enough of the prompt's end for a tokenizer to tell whether the first new token starts a word.
_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    seed: int | None
    stops: tuple[str, ...]


class Choice:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompt: list[int],
        max_tokens: int,
        sampling: Sampling,
        number: int,
        echoes: bool,
    ) -> None:
        self._model, self._tokenizer, self._prompt = model, tokenizer, prompt
        self._max_tokens, self._sampling, self._number = max_tokens, sampling, number
        self._echo = self._decoded(prompt) if echoes else ""
        self._first_new = 1 if model.config.is_encoder_decoder else len(prompt)
        self._context = [] if model.config.is_encoder_decoder else prompt[-_CONTEXT_TOKENS:]
        self.tokens, self.ending = 0, "length"

    def whole(self) -> str:
        # With nothing to watch for, a greedy text can be batched with others.
        return self._echo + self._generate((lambda text: None) if self._sampling.stops else None)

    def pieces(self) -> Iterator[str]:
        def run(send: Callable[[str], None]) -> None:
            sent = 0

            def send_news(text: str) -> None:
                nonlocal sent
                if len(text) > sent:
                    news, sent = text[sent:], len(text)
                    send(news)

            send_news(self._echo + self._generate(lambda text: send_news(self._echo + text)))

        return as_it_is_made(run)

    def _generate(self, on_text: Callable[[str], None] | None) -> str:
        ids, options = torch.tensor([self._prompt], device=self._model.device), {}
        if self._sampling.temperature:
            options["logits_processor"] = transformers.LogitsProcessorList([self._sampler()])
        if on_text:
            watcher: Any = lambda made, *_, **__: self._watch(made, on_text)  # noqa: E731
            options["stopping_criteria"] = transformers.StoppingCriteriaList([watcher])
        made = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=self._max_tokens,
            do_sample=False,
            num_beams=1,
            **options,
        )
        new = made[0, self._first_new :].tolist()
        ends = getattr(self._model, "generation_config", self._model.config).eos_token_id
        text, is_stopped = self._text(new)
        if is_stopped or new[-1] in (ends if isinstance(ends, list) else [ends]):
            self.ending = "stop"
        self.tokens = len(new)
        return text

    def _watch(self, made: Any, on_text: Callable[[str], None]) -> Any:
        text, is_stopped = self._text(made[0, self._first_new :].tolist())
        # Held back: what may be the start of a stop, and a character that lacks some of its bytes.
        text = text.rstrip("\ufffd")
        starts = [stop[:n] for stop in self._sampling.stops for n in range(1, len(stop))]
        held = max((len(start) for start in starts if text.endswith(start)), default=0)
        on_text(text[: len(text) - held])
        return torch.tensor([is_stopped], device=made.device)

    def _text(self, new: list[int]) -> tuple[str, bool]:
        """Up to the first stop, and whether there was one."""
        before, text = self._decoded(self._context), self._decoded(self._context + new)
        text = text[len(before) :] if text.startswith(before) else self._decoded(new)
        found = [text.index(stop) for stop in self._sampling.stops if stop in text]
        return text[: min(found, default=len(text))], bool(found)

    def _decoded(self, ids: list[int]) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _sampler(self) -> Any:
        """Leaves one token standing, which the greedy search then takes."""
        sampling, chance = self._sampling, torch.Generator()
        if sampling.seed is None:
            chance.seed()
        else:
            chance.manual_seed((sampling.seed + self._number * 1_000_003) % 2**64)
        nucleus = transformers.TopPLogitsWarper(sampling.top_p) if sampling.top_p < 1 else None

        def draw(ids: Any, scores: Any) -> Any:
            scaled: Any = (scores.double().cpu() - float(scores.max())) / sampling.temperature
            odds = (nucleus(ids, scaled) if nucleus else scaled).softmax(-1)
            drawn = torch.multinomial(odds, 1, generator=chance).to(scores.device)
            return torch.full_like(scores, -float("inf")).scatter(1, drawn, 0.0)

        return draw
