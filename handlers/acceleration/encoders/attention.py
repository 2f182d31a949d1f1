"""Self-attention over packed tokens: each sequence attends to itself alone.

Queries, keys and values are (tokens, width), except that there may be one query for each sequence.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy
import torch
from torch import Tensor

from ..torch_compat import attention
from .layouts import PositionBias


def biases(bias: PositionBias, lengths: Sequence[int]) -> list[Tensor]:
    """Return each sequence's position bias, sliced from that of the longest sequence.

    Slicing is exact because a bias depends only on the distance between two tokens.
    """
    longest = bias(max(lengths))
    return [longest[:, :, :length, :length] for length in lengths]


class OneByOne:
    """Attention for a CPU: one call for each sequence, which wastes no arithmetic on padding."""

    def __init__(
        self,
        lengths: Sequence[int],
        masks: Sequence[Tensor | None],
        heads: int,
        bias: PositionBias | None = None,
    ) -> None:
        self._lengths, self._heads = list(lengths), heads
        self._masks = [None if mask is None else mask.view(1, 1, 1, -1) for mask in masks]
        if bias:
            self._masks = [
                own if mask is None else own.masked_fill(~mask, float("-inf"))
                for own, mask in zip(biases(bias, lengths), self._masks)
            ]
        self.firsts = torch.tensor([0, *lengths[:-1]]).cumsum(0)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, masks = self._lengths, self._masks
        if len(query) != len(key):
            queries, masks = 1, [None if mask is None else mask[:, :, :1] for mask in masks]
        query, key, value = (
            each.view(len(each), self._heads, -1).transpose(0, 1)[None]
            for each in (query, key, value)
        )
        parts = zip(
            query.split(queries, dim=2),
            key.split(self._lengths, dim=2),
            value.split(self._lengths, dim=2),
            masks,
        )
        mixed = [attention(*part)[0].transpose(0, 1) for part in parts]
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).flatten(1)


class Padding:
    """Indices that convert between packed tokens and a batch padded to one length.

    The indices are computed on the host and sent in one copy, so nothing waits for the GPU.
    """

    def __init__(self, lengths: Sequence[int], heads: int, device: torch.device) -> None:
        counts = numpy.array(lengths)
        firsts = counts.cumsum() - counts
        real = numpy.arange(counts.max()) < counts[:, None]
        # Padding repeats a sequence's first token.
        tokens = firsts[:, None] + numpy.arange(counts.max()) * real
        by_head = tokens[:, None] * heads + numpy.arange(heads)[:, None]
        arrays = [firsts, *real.nonzero(), tokens, real, by_head]
        joined = torch.from_numpy(numpy.concatenate([each.ravel() for each in arrays]))
        sent = joined.to(device, non_blocking=True).split([each.size for each in arrays])
        self.firsts, self.rows, self.columns = sent[:3]
        self.tokens, self.real, self.by_head = (
            each.view(array.shape) for each, array in zip(sent[3:], arrays[3:])
        )


class Padded:
    """Attention for a GPU: one call for all sequences, since every kernel launch is costly."""

    def __init__(self, padding: Padding, mask: Tensor) -> None:
        self._padding, self._mask, self.firsts = padding, mask, padding.firsts

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        padding = self._padding
        rows, heads, _ = padding.by_head.shape
        size, is_whole = key.shape[1] // heads, len(query) == len(key)
        keys, values = (each.view(-1, size)[padding.by_head] for each in (key, value))
        queries = (
            query.view(-1, size)[padding.by_head] if is_whole else query.view(rows, heads, 1, size)
        )
        mixed = attention(queries, keys, values, self._attention_mask)
        return (mixed[padding.rows, :, padding.columns] if is_whole else mixed).reshape(query.shape)

    @cached_property
    def _attention_mask(self) -> Tensor:
        return self._mask.view(len(self._mask), 1, 1, -1).bool()
