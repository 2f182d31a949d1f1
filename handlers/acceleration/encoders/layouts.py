"""The attribute paths of the submodules that all BERT-style architectures have in common."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Callable, NamedTuple

import torch

from ..guard import checks
from ..suitability import Unsuited

# For a number of tokens, what each head adds to its attention scores: (1, heads, queries, keys).
PositionBias = Callable[[int], torch.Tensor]


class Parts(NamedTuple):
    """One layer's modules, or their names."""

    query: Any
    key: Any
    value: Any
    merge: Any
    attention_norm: Any
    expand: Any
    activation: Any
    contract: Any
    output_norm: Any


class Layout(NamedTuple):
    """Where a base model keeps its layers, and where each of those keeps its parts."""

    stack: str
    names: Parts

    def stack_of(self, base: Any) -> Any:
        return attrgetter(self.stack)(base)

    def layers_of(self, base: Any) -> list[Parts]:
        return [Parts(*attrgetter(*self.names)(layer)) for layer in self.stack_of(base)]


_BERT = Layout(
    "encoder.layer",
    Parts(
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "attention.output.LayerNorm",
        "intermediate.dense",
        "intermediate.intermediate_act_fn",
        "output.dense",
        "output.LayerNorm",
    ),
)
_DISTILBERT = Layout(
    "transformer.layer",
    Parts(
        "attention.q_lin",
        "attention.k_lin",
        "attention.v_lin",
        "attention.out_lin",
        "sa_layer_norm",
        "ffn.lin1",
        "ffn.activation",
        "ffn.lin2",
        "output_layer_norm",
    ),
)
_MPNET = Layout(
    "encoder.layer",
    _BERT.names._replace(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        merge="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
)
# A GPU's fast path adds no position bias, which MPNet needs.
GPU_LAYOUTS = {"bert": _BERT, "roberta": _BERT, "xlm-roberta": _BERT, "distilbert": _DISTILBERT}
LAYOUTS = {**GPU_LAYOUTS, "mpnet": _MPNET}


def require_plain_encoder(base: Any) -> None:
    settings = base.config.to_dict()
    if settings.get("is_decoder") or not checks.has_stock_forward(base):
        raise Unsuited("it is set up as a decoder, or its forward is replaced")
    if settings.get("position_embedding_type") not in (None, "absolute"):
        raise Unsuited("its attention uses relative positions")


def layout_of(base: Any) -> Layout:
    return LAYOUTS[base.config.model_type]


def position_bias_of(base: Any) -> PositionBias | None:
    if base.config.model_type != "mpnet":
        return None
    return lambda length: base.encoder.compute_position_bias(torch.empty(1, length, 0))
