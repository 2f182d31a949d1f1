"""Self-attention over packed tokens: each sequence attends to itself alone."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class OneByOne:
    """A call a sequence, which does no wasted arithmetic. For a CPU."""

    def __init__(self, lengths: Sequence[int], masks: Sequence[Tensor | None]) -> None:
        self._lengths = list(lengths)
        self._masks = [None if mask is None else mask.view(1, 1, 1, -1) for mask in masks]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are (tokens, heads, size), except that `query` may hold one token a sequence."""
        queries = self._lengths if len(query) == len(key) else 1
        parts = zip(
            query.transpose(0, 1)[None].split(queries, dim=2),
            key.transpose(0, 1)[None].split(self._lengths, dim=2),
            value.transpose(0, 1)[None].split(self._lengths, dim=2),
            self._masks,
            strict=True,
        )
        mixed = [scaled_dot_product_attention(*part)[0].transpose(0, 1) for part in parts]
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).flatten(1)


class ByLength:
    """A padded call for each class of similar lengths, since a GPU pays for every launch."""

    def __init__(
        self, lengths: Sequence[int], masks: Sequence[Tensor | None], device: torch.device
    ) -> None:
        starts = torch.tensor([0, *accumulate(lengths)][:-1], device=device)
        counts = torch.tensor(lengths, device=device)
        attended = torch.ones(sum(lengths), dtype=torch.bool, device=device)
        classes = defaultdict(list)
        for index, (length, mask, end) in enumerate(
            zip(lengths, masks, accumulate(lengths), strict=True)
        ):
            classes[(length - 1).bit_length()].append(index)
            if mask is not None:
                attended[end - length : end] = mask
        self._groups = []
        for members in classes.values():
            places = torch.arange(max(lengths[index] for index in members), device=device)
            real = places < counts[members, None]
            tokens = starts[members, None] + places * real
            mask = (real & attended[tokens])[:, None, None]
            kept = real.flatten().nonzero()[:, 0]
            self._groups.append((torch.tensor(members, device=device), tokens, mask, kept))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        for members, tokens, mask, kept in self._groups:
            asking = tokens if len(query) == len(key) else members[:, None]
            padded = (x.transpose(1, 2) for x in (query[asking], key[tokens], value[tokens]))
            mixed = scaled_dot_product_attention(*padded, mask).transpose(1, 2).flatten(0, 1)
            if len(query) == len(key):
                out[tokens.flatten()[kept]] = mixed[kept]
            else:
                out[members] = mixed
        return out.flatten(1)
