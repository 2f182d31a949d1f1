"""Tells which models and `generate` calls the fast paths of generation may take."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from ..guard import checks
from ..suitability import Unsuited
from ..torch_compat import is_autocasting

# Rounding differs in a batch, so a text is recomputed alone if its top two scores are this close.
MIN_MARGIN = 1e-3
# The settings under which `generate` decodes one sequence, and depends only on its tokens.
FOR_ONE_SEQUENCE = {
    "max_new_tokens", "max_length", "bos_token_id", "eos_token_id", "pad_token_id",
    "decoder_start_token_id", "temperature", "top_k", "top_p", "early_stopping", "length_penalty",
    "min_length", "min_new_tokens", "no_repeat_ngram_size", "repetition_penalty",
    "forced_bos_token_id", "forced_eos_token_id", "transformers_version", "_from_model_config",
}  # fmt: skip
_GENERATING_HEADS = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"


@dataclass
class Call:
    ids: Tensor
    settings: dict[str, Any]  # the other arguments of `generate`
    chosen: dict[str, Any]  # the call's and the model's settings that differ from the defaults


def require_stock_generate(model: Any) -> None:
    checks.require_stock_layers(model)
    if not type(model).__name__.endswith(_GENERATING_HEADS):
        raise Unsuited("only generation is batched for this architecture")
    if "generate" in vars(model) or not is_stock(model):
        raise Unsuited("its forward or generate is replaced, or it has hooks")


def require_same_scores(fast: Tensor, stock: Tensor, dtype: torch.dtype) -> None:
    slack = MIN_MARGIN / 2 if dtype == torch.float32 else 0.1 * float(stock.abs().max())
    if not torch.allclose(fast, stock, rtol=0, atol=slack):
        raise Unsuited("batching changed its scores on a probe")


def margins(scores: Tensor) -> Tensor:
    """The gap between the best two scores of each row."""
    best, second = scores.topk(2).values.unbind(1)
    return best - second


def one_sequence(
    model: Any,
    values: tuple[Any, ...],
    named: dict[str, Any],
    allowed: Set[str],
    guard: checks.Guard,
) -> Call | None:
    """Return the call if it has one unpadded text and only allowed settings, or else None."""
    settings = {**dict(zip(["input_ids"], values)), **named}
    ids, mask = settings.pop("input_ids"), settings.pop("attention_mask", None)
    rest = dict(settings)
    config, others = model._prepare_generation_config(rest.pop("generation_config", None), **rest)
    defaults = transformers.GenerationConfig._get_default_generation_params()
    chosen = {
        name: value
        for name, value in config.to_dict().items()
        if value is not None and value is not False and value != defaults.get(name)
    }
    if config.use_cache is False:
        return None
    if any(value is not None for value in others.values()) or chosen.keys() - allowed:
        return None
    has_padding = config.pad_token_id in ids[0].tolist() if mask is None else not mask.all()
    if len(values) > 1 or len(ids) != 1 or ids.ndim != 2 or not ids.numel() or has_padding:
        return None
    if ids.device != model.device or is_autocasting(ids.device):
        return None
    return Call(ids[0], settings, chosen) if is_stock(model) and guard.allows() else None


def is_stock(model: Any) -> bool:
    return checks.has_stock_forward(model) and not checks.has_hooks(model)
