"""Embeds each text as one vector, pooled as the model's sentence-transformers files specify."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ... import timing
from ...errors import BadRequest
from .. import sentence_models
from ..sentence_models import POOLINGS, read
from .options import Options, token_lists

ENCODINGS = ("float", "base64")
_MAX_INPUTS, _AT_ONCE = 2048, 16


@dataclass(frozen=True)
class _Recipe:
    poolings: tuple[str, ...]
    normalizes: bool
    max_tokens: float
    lowers_case: bool


def answer(options: Options, pipeline: Any, model_dir: Path) -> dict[str, Any]:
    model, tokenizer, recipe = pipeline.model, pipeline.tokenizer, _recipe(model_dir)

    def tokenize(item: str) -> list[int]:
        return tokenizer(item.lower() if recipe.lowers_case else item)["input_ids"]

    inputs = token_lists(options.take("input"), "input", tokenize, _MAX_INPUTS)
    if (encoding := options.take("encoding_format", "float")) not in ENCODINGS:
        raise BadRequest("encoding_format must be float or base64.")
    size = model.config.hidden_size * len(recipe.poolings)
    if options.take("dimensions", size) != size:
        raise BadRequest(f"This model cannot honour 'dimensions': its vectors have {size}.")
    options.refuse_the_rest()
    positions = getattr(model.config, "max_position_embeddings", None) or float("inf")
    limit, longest = (
        min(recipe.max_tokens, tokenizer.model_max_length, positions),
        max(map(len, inputs)),
    )
    if longest > limit:
        raise BadRequest(f"An input has {longest} tokens, and the model takes {limit}. Shorten it.")
    timing.stage("model")
    vectors = [
        vector
        for start in range(0, len(inputs), _AT_ONCE)
        for vector in _embedded(model, inputs[start : start + _AT_ONCE], recipe)
    ]
    timing.stage("encode")
    return reply(vectors, encoding, options.model, sum(map(len, inputs)))


def reply(vectors: Iterable[Any], encoding: str, model: Any, tokens: int) -> dict[str, Any]:
    """Build the reply. `vectors` are numpy arrays, which are converted only for base64."""
    if encoding == "base64":
        vectors = [base64.b64encode(each.astype("<f4").tobytes()).decode() for each in vectors]
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "embedding": v, "index": n} for n, v in enumerate(vectors)
        ],
        "model": model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _embedded(model: Any, inputs: list[list[int]], recipe: _Recipe) -> list[Any]:
    rows = [torch.tensor(ids, device=model.device) for ids in inputs]
    padding = getattr(model.config, "pad_token_id", None) or 0
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    with torch.no_grad():
        states = encoder(
            input_ids=pad_sequence(rows, True, padding),
            attention_mask=pad_sequence(list(map(torch.ones_like, rows)), True),
        )[0]
    vectors = torch.stack(
        [
            torch.cat([POOLINGS[name](state[: len(ids)].float()) for name in recipe.poolings])
            for state, ids in zip(states, inputs)
        ]
    )
    if recipe.normalizes:
        vectors = torch.nn.functional.normalize(vectors)
    return list(vectors.cpu().numpy())


@lru_cache(1)
def _recipe(folder: Path) -> _Recipe:
    modules = dict(sentence_models.modules(folder))
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise _needs_a_script(f"the module {min(others)}")
    if read(folder, "config_sentence_transformers.json").get("default_prompt_name"):
        raise _needs_a_script("a default prompt")
    poolings = ["mean"]
    if "Pooling" in modules:
        poolings = sentence_models.poolings(folder, modules["Pooling"])
    if not poolings or not set(poolings) <= POOLINGS.keys():
        raise _needs_a_script(f"the pooling {poolings}")
    own = read(folder, "sentence_bert_config.json")
    most = own.get("max_seq_length") or float("inf")
    return _Recipe(tuple(poolings), "Normalize" in modules, most, bool(own.get("do_lower_case")))


def _needs_a_script(what: str) -> BadRequest:
    return BadRequest(f"This model's embeddings need {what}, which rehost does not apply.")
