"""Batches whole greedy `generate` calls of encoder-decoders, which have no continuous batching."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList

from ...batching.scheduler import BatchedCall
from ..guard import checks, overriding
from ..suitability import OnDisabled
from . import calls
from .calls import Call

_MAX_TEXTS, _MAX_TOKENS = 16, 4096


def install(model: Any, max_rows: int | None, on_disabled: OnDisabled) -> tuple[str, str]:
    calls.require_stock_generate(model)
    generate = _BatchedGenerate(model, max_rows or _MAX_TEXTS, checks.Guard(model, on_disabled))
    generate.probe()
    overriding.override(model, "generate", generate)
    texts = generate.batched.max_rows
    return "batched generation", f"batched: up to {texts} greedy texts are generated together"


class _BatchedGenerate:
    def __init__(self, model: Any, max_rows: int, guard: checks.Guard) -> None:
        self._model, self._guard = model, guard
        self._stock = overriding.stock_method(model, "generate")
        self.batched = BatchedCall(self._run, max_rows, _MAX_TOKENS)

    def __call__(self, *values: Any, **named: Any) -> Any:
        call, allowed = None, calls.FOR_ONE_SEQUENCE
        with suppress(Exception):  # If the call is invalid, the stock call below raises.
            call = calls.one_sequence(self._model, values, named, allowed, self._guard)
        if not call:
            return self._stock(*values, **named)
        # Only texts of similar length share a batch, since padding costs as much as text.
        settings = repr((sorted(call.chosen.items()), sorted(call.settings)))
        key = settings, max(len(call.ids), 32).bit_length()
        with checks.pausable():
            return self.batched(call, key=key, tokens=len(call.ids))

    def probe(self) -> None:
        ids = torch.arange(5, 14, device=self._model.device)
        settings = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1}
        both = [Call(each, settings | {"pad_token_id": 0}, {}) for each in (ids, ids[:3])]
        lone, batched = self._together(both[1:])[0][1], self._together(both)[1][1]
        calls.require_same_scores(batched, lone, torch.float32)

    def _run(self, batch: list[Call]) -> list[Tensor]:
        if len(batch) == 1:
            return [self._alone(batch[0])]
        made = [
            tokens if margins.min() >= calls.MIN_MARGIN else self._alone(call)
            for call, (tokens, margins) in zip(batch, self._together(batch), strict=True)
        ]
        if self._guard.wants_check() and not self._guard.agrees(made[-1], self._alone(batch[-1])):
            return list(map(self._alone, batch))
        return made

    def _alone(self, call: Call) -> Tensor:
        ids = call.ids[None]
        return self._stock(input_ids=ids, attention_mask=torch.ones_like(ids), **call.settings)

    def _together(self, batch: list[Call]) -> list[tuple[Tensor, Tensor]]:
        """Each call's result as it would be alone, and the margins of its new tokens."""
        rows, steps = [call.ids for call in batch], []

        def record(input_ids: Tensor, scores: Tensor) -> Tensor:
            steps.append(calls.margins(scores))
            return scores

        made = self._stock(
            input_ids=pad_sequence(rows, True),
            attention_mask=pad_sequence(list(map(torch.ones_like, rows)), True),
            logits_processor=LogitsProcessorList([record]),
            **batch[0].settings,
        )
        ends, results = torch.tensor(batch[0].chosen.get("eos_token_id", [])).flatten().tolist(), []
        for row, margins in zip(made, torch.stack(steps, 1), strict=True):
            new = row[1:].tolist()
            count = next((n for n, token in enumerate(new, 1) if token in ends), len(new))
            results.append((row[None, : 1 + count].clone(), margins[:count]))
        return results
