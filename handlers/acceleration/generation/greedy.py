"""Batches greedy `generate` calls, since a step reads all the weights for one text or for ten."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ...batching.scheduler import BatchedCall
from ..guard import checks, overriding
from ..suitability import OnDisabled, Unsuited

ARCHITECTURES = ("bart", "gpt2", "llama", "t5")

_MAX_TEXTS, _MAX_TOKENS = 16, 4096
# Rounding differs in a batch. If the best two tokens score this close, the text is redone alone.
_MIN_MARGIN = 1e-3
# Settings that mean the same for a padded row. A greedy search ignores those for sampling.
_BATCHABLE = {
    "max_new_tokens", "max_length", "bos_token_id", "eos_token_id", "pad_token_id",
    "decoder_start_token_id", "temperature", "top_k", "top_p", "early_stopping", "length_penalty",
    "use_cache", "transformers_version", "_from_model_config",
}  # fmt: skip
# These read the tokens so far. With an encoder, those hold neither the prompt nor its padding.
_BATCHABLE_WITH_ENCODER = _BATCHABLE | {
    "min_length", "min_new_tokens", "no_repeat_ngram_size", "repetition_penalty",
    "forced_bos_token_id", "forced_eos_token_id",
}  # fmt: skip


def install(model: Any, max_rows: int | None, on_disabled: OnDisabled) -> tuple[str, str]:
    if not model.can_generate() or "generate" in vars(model):
        raise Unsuited("only generation is batched for this architecture")
    if not checks.has_stock_forward(model) or checks.has_hooks(model):
        raise Unsuited("its forward is replaced or has hooks")
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        raise Unsuited("its positions depend on the longest text in a batch")
    generate = _BatchedGenerate(model, max_rows or _MAX_TEXTS, checks.Guard(model, on_disabled))
    generate.probe()
    overriding.override(model, "generate", generate)
    texts = generate.batched.max_rows
    return "batched generation", f"batched: up to {texts} greedy texts are generated together"


@dataclass(slots=True)
class _Prompt:
    ids: Tensor
    settings: dict[str, Any]
    end_ids: list[int]


class _MarginRecorder(LogitsProcessor):
    """Records the gap between the best two scores, at each step and for each row."""

    def __init__(self) -> None:
        self.steps: list[Tensor] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        best, second = scores.topk(2).values.unbind(1)
        self.steps.append(best - second)
        return scores


class _BatchedGenerate:
    def __init__(self, model: Any, max_rows: int, guard: checks.Guard) -> None:
        self._model, self._guard = model, guard
        self._stock = overriding.stock_method(model, "generate")
        self._has_encoder = model.config.is_encoder_decoder
        self._batchable_settings = _BATCHABLE_WITH_ENCODER if self._has_encoder else _BATCHABLE
        self._defaults = GenerationConfig._get_default_generation_params()
        self.batched = BatchedCall(self._run, max_rows, _MAX_TOKENS)

    def __call__(self, *values: Any, **named: Any) -> Any:
        given = dict(zip(["input_ids"], values, strict=False)) | named
        batchable = None
        with suppress(Exception):  # The stock call below raises what is wrong with it.
            batchable = len(values) < 2 and self._batchable(given)
        if not batchable:
            return self._stock(*values, **named)
        prompt, settings = batchable
        # Only texts of similar length share a batch, since padding costs as much as text.
        key = settings, max(len(prompt.ids), 32).bit_length()
        with checks.pausable():
            return self.batched(prompt, key=key, tokens=len(prompt.ids))

    def probe(self) -> None:
        ids = torch.arange(5, 14, device=self._model.device)
        settings = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1}
        settings["pad_token_id"] = 0
        prompts = [_Prompt(each, settings, []) for each in (ids, ids[:3])]
        lone, batched = self._together(prompts[1:])[0][1], self._together(prompts)[1][1]
        if not torch.allclose(lone, batched, rtol=0, atol=_MIN_MARGIN / 2):
            raise Unsuited("padding changed its scores on a probe")

    def _batchable(self, given: dict[str, Any]) -> tuple[_Prompt, str] | None:
        settings = dict(given)
        ids, mask = settings.pop("input_ids"), settings.pop("attention_mask", None)
        named = dict(settings)
        config, others = self._model._prepare_generation_config(
            named.pop("generation_config", None), **named
        )
        chosen = {
            name: value
            for name, value in config.to_dict().items()
            if value is not None and value != self._defaults.get(name, False)
        }
        if (
            any(value is not None for value in others.values())
            or chosen.keys() - self._batchable_settings
        ):
            return None
        has_padding = config.pad_token_id in ids[0].tolist() if mask is None else not mask.all()
        if len(ids) != 1 or ids.ndim != 2 or not ids.numel() or has_padding:
            return None
        positions = getattr(self._model.config, "max_position_embeddings", None) or math.inf
        # `max_length` counts the prompt's padding, and a finished row is still fed.
        if not self._has_encoder and ids.numel() + (config.max_new_tokens or math.inf) >= positions:
            return None
        is_stock = checks.has_stock_forward(self._model) and not checks.has_hooks(self._model)
        if torch.is_autocast_enabled(ids.device.type) or not (is_stock and self._guard.allows()):
            return None
        end = config.eos_token_id
        ends = [] if end is None else torch.tensor(end).flatten().tolist()
        return _Prompt(ids[0], settings, ends), repr((sorted(chosen.items()), sorted(settings)))

    def _run(self, prompts: list[_Prompt]) -> list[Tensor]:
        if len(prompts) == 1:
            return [self._alone(prompts[0])]
        made = [
            tokens if margins.min() >= _MIN_MARGIN else self._alone(prompt)
            for prompt, (tokens, margins) in zip(prompts, self._together(prompts), strict=True)
        ]
        if self._guard.wants_check() and not self._guard.agrees(made[-1], self._alone(prompts[-1])):
            return list(map(self._alone, prompts))
        return made

    def _alone(self, prompt: _Prompt) -> Tensor:
        ids = prompt.ids[None]
        return self._stock(input_ids=ids, attention_mask=torch.ones_like(ids), **prompt.settings)

    def _together(self, prompts: list[_Prompt]) -> list[tuple[Tensor, Tensor]]:
        """Each prompt's result as it would be alone, and the margins of its new tokens."""
        side = "right" if self._has_encoder else "left"
        rows, margins = [prompt.ids for prompt in prompts], _MarginRecorder()
        made = self._stock(
            input_ids=pad_sequence(rows, True, padding_side=side),
            attention_mask=pad_sequence(list(map(torch.ones_like, rows)), True, padding_side=side),
            logits_processor=LogitsProcessorList([margins]),
            **prompts[0].settings,
        )
        first_new, results = 1 if self._has_encoder else max(map(len, rows)), []
        for prompt, row, own in zip(prompts, made, torch.stack(margins.steps, 1), strict=True):
            new = row[first_new:].tolist()
            count = next((n for n, token in enumerate(new, 1) if token in prompt.end_ids), len(new))
            start = 0 if self._has_encoder else first_new - len(prompt.ids)
            results.append((row[None, start : first_new + count].clone(), own[:count]))
        return results
