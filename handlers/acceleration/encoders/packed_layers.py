"""A BERT-style encoder over the tokens of many texts at once, with no padding between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, List, Optional, Sequence

import torch
from torch import Tensor
from transformers import modeling_outputs

from .attention import OneByOne, Padded
from .layouts import Parts, PositionBias

# Takes packed tokens, each sequence's length and mask, and `first_only`. Gives the hidden states.
Layers = Callable[[Tensor, List[int], Sequence[Optional[Tensor]], bool], Tensor]


@dataclass
class Rows:
    """The input of one call: embedded tokens, and which of them others attend to."""

    embedded: Tensor  # rows, length, width
    mask: Tensor | None  # rows, length
    first_only: bool  # the caller reads only the first token of each row


@torch.no_grad()
def encode(layers: Layers, calls: Sequence[Rows]) -> list[Tensor]:
    """The last hidden states of each call. All calls must agree on `first_only`."""
    tokens = torch.cat([call.embedded.flatten(0, 1) for call in calls])
    shapes, first_only = [call.embedded.shape[:2] for call in calls], calls[0].first_only
    lengths = [length for rows, length in shapes for _ in range(rows)]
    masks = [
        mask
        for call, (rows, _) in zip(calls, shapes)
        for mask in ([None] * rows if call.mask is None else call.mask)
    ]
    hidden = layers(tokens, lengths, masks, first_only)
    kept = [(rows, 1 if first_only else length) for rows, length in shapes]
    pieces = hidden.split_with_sizes([rows * length for rows, length in kept])
    # Each is copied, since a view would let one caller read the others' values.
    return [piece.view(*shape, -1).clone() for piece, shape in zip(pieces, kept)]


def model_output(base: Any, hidden: Any) -> Any:
    """What the stock base model returns for these hidden states."""
    if not hasattr(base, "pooler"):
        return modeling_outputs.BaseModelOutput(hidden)
    pooled = base.pooler(hidden) if base.pooler else None
    if base.config.model_type == "mpnet":
        return modeling_outputs.BaseModelOutputWithPooling(hidden, pooled)
    return modeling_outputs.BaseModelOutputWithPoolingAndCrossAttentions(hidden, pooled)


def probe_calls(base: Any, generator: torch.Generator) -> list[dict[str, Tensor]]:
    """Random inputs of two lengths, with one padded row."""
    calls = []
    for shape in ((1, 5), (2, 12)):
        ids = torch.randint(base.config.vocab_size, shape, generator=generator)
        mask = torch.ones_like(ids)
        mask[1:, 7:] = 0
        calls.append({"input_ids": ids, "attention_mask": mask})
    return calls


class TorchLayers:
    """The stock modules over packed tokens, on any device."""

    def __init__(
        self, layers: Sequence[Parts], heads: int, bias: PositionBias | None = None
    ) -> None:
        # Calling `forward` skips any hook that a request adds, which would see others' tokens.
        self._layers = [Parts(*(getattr(p, "forward", p) for p in parts)) for parts in layers]
        self._heads, self._bias = heads, bias

    def __call__(
        self, tokens: Tensor, lengths: list[int], masks: Sequence[Tensor | None], first_only: bool
    ) -> Tensor:
        return self.run(tokens, OneByOne(lengths, masks, self._heads, self._bias), first_only)

    def run(self, tokens: Tensor, attend: OneByOne | Padded, first_only: bool) -> Tensor:
        for layer in self._layers:
            key, value = layer.key(tokens), layer.value(tokens)
            if first_only and layer is self._layers[-1]:
                tokens = tokens[attend.firsts]
            mixed = attend(layer.query(tokens), key, value)
            tokens = layer.attention_norm(layer.merge(mixed).add_(tokens))
            wide = layer.activation(layer.expand(tokens))
            tokens = layer.output_norm(layer.contract(wide).add_(tokens))
        return tokens
