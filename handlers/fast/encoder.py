"""A BERT-style encoder over the tokens of many texts at once, with no padding between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention import ByLength, OneByOne
from .linear import Linear


class Layout(NamedTuple):
    """Where an architecture keeps the parts that all of them have."""

    layers: str
    query: str
    key: str
    value: str
    merge: str
    attention_norm: str
    expand: str
    activation: str
    contract: str
    output_norm: str


_BERT = Layout(
    "encoder.layer",
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "intermediate.intermediate_act_fn",
    "output.dense",
    "output.LayerNorm",
)
_DISTILBERT = Layout(
    "transformer.layer",
    "attention.q_lin",
    "attention.k_lin",
    "attention.v_lin",
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.activation",
    "ffn.lin2",
    "output_layer_norm",
)
LAYOUTS = {"bert": _BERT, "roberta": _BERT, "xlm-roberta": _BERT, "distilbert": _DISTILBERT}


@dataclass(slots=True)
class Rows:
    """The input of one call: embedded tokens, and which of them others attend to."""

    embedded: Tensor  # rows, length, width
    mask: Tensor | None  # rows, length
    first_only: bool  # the caller reads only the first token of each row


class _Layer:
    def __init__(self, stock: Any, layout: Layout, heads: int, is_last: bool) -> None:
        query, key, value, merge, norm, expand, activation, contract, output_norm = attrgetter(
            *layout[1:]
        )(stock)
        self._heads = heads
        # The last layer may need the queries of the first tokens only.
        self._query = Linear(query) if is_last else None
        self._project = Linear(key, value) if is_last else Linear(query, key, value)
        self._merge, self._expand, self._contract = map(Linear, (merge, expand, contract))
        self._attention_norm, self._output_norm = norm.forward, output_norm.forward
        self._activation = getattr(activation, "forward", activation)

    def __call__(self, tokens: Tensor, attend: OneByOne | ByLength, kept: Tensor | None) -> Tensor:
        size = tokens.shape[1] // self._heads
        parts = self._project(tokens).view(len(tokens), -1, self._heads, size).unbind(1)
        if self._query:
            tokens = tokens if kept is None else tokens[kept]
            parts = (self._query(tokens).view(-1, self._heads, size), *parts)
        tokens = self._attention_norm(self._merge(attend(*parts)).add_(tokens))
        return self._output_norm(
            self._contract(self._activation(self._expand(tokens))).add_(tokens)
        )


class PackedEncoder:
    def __init__(self, stock: Any, by_length: bool) -> None:
        layout = LAYOUTS[stock.config.model_type]
        layers = list(attrgetter(layout.layers)(stock))
        heads = stock.config.num_attention_heads
        self._layers = [_Layer(layer, layout, heads, layer is layers[-1]) for layer in layers]
        self._by_length = by_length

    @torch.no_grad()
    def __call__(self, calls: Sequence[Rows]) -> list[Tensor]:
        """The last hidden states of each call. All calls must agree on `first_only`."""
        tokens = torch.cat([call.embedded.flatten(0, 1) for call in calls])
        lengths = [call.embedded.shape[1] for call in calls for _ in range(len(call.embedded))]
        masks = [
            mask
            for call in calls
            for mask in ([None] * len(call.embedded) if call.mask is None else call.mask)
        ]
        attend = (
            ByLength(lengths, masks, tokens.device) if self._by_length else OneByOne(lengths, masks)
        )
        first_only = calls[0].first_only
        kept = torch.tensor([0, *accumulate(lengths)][:-1]) if first_only else None
        for layer in self._layers:
            tokens = layer(tokens, attend, kept)
        shapes = [(len(c.embedded), 1 if first_only else c.embedded.shape[1]) for c in calls]
        pieces = tokens.split([rows * length for rows, length in shapes])
        # Copies, since a view would keep the other callers' values within reach.
        return [
            piece.unflatten(0, shape).clone() for piece, shape in zip(pieces, shapes, strict=True)
        ]
