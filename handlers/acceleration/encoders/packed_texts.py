"""Runs the packed encoder directly on token ids, for contracts that run no user script.

Without user code nothing can change the model, so `forward` and the guard's check for changes are
skipped, and one lookup embeds a whole batch. Results are still compared with the stock model's, at
load and in spot checks.
"""

from __future__ import annotations

from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ...batching.scheduler import BatchedCall
from ..guard import checks, overriding
from ..suitability import Unsuited
from . import packed_forward
from .packed_layers import Layers


class _Text(NamedTuple):
    ids: list[int]
    types: list[int]
    first_only: bool


def of(model: Any) -> PackedTexts | None:
    """Return None unless `model` is an encoder without a head that has the CPU fast path."""
    forward = packed_forward.installed_in(model)
    try:
        return forward and PackedTexts(model, forward.layers, forward.guard, forward.batched)
    except (Unsuited, TypeError):  # The embeddings of an older DistilBERT take no positions.
        return None


class PackedTexts:
    def __init__(
        self, base: Any, layers: Layers, guard: checks.Guard, call: BatchedCall[Any, Any]
    ) -> None:
        self._base, self._layers, self._guard = base, layers, guard
        self._has_types = getattr(base.config, "type_vocab_size", 0) > 1
        # RoBERTa's positions start after the id of its padding, and skip any token with that id.
        self._padding = getattr(base.embeddings, "padding_idx", -1)
        self._batched = BatchedCall(self._run, call.max_rows, call.max_tokens, call.lanes)
        probes = [_Text([5, 6, 7], [0, 0, 1], False), _Text([9, 8], [0, 0], False)]
        for found, text in zip(self._run(probes), probes):
            checks.require_same(found, self._stock(text))
        self._guard.release()

    def __call__(self, ids: list[int], types: list[int], first_only: bool) -> Tensor:
        """The last hidden state of each token, or of the first only."""
        text = _Text(ids, types, first_only)
        if self._guard.is_off or self._padding in ids:
            return self._stock(text)
        stock = self._stock(text) if self._guard.wants_check() else None
        found = self._batched(text, key=first_only, tokens=len(ids))
        return found if stock is None or self._guard.agrees(found, stock) else stock

    @torch.no_grad()
    def _run(self, texts: list[_Text]) -> list[Tensor]:
        lengths, first_only = [len(text.ids) for text in texts], texts[0].first_only
        positions = numpy.concatenate(list(map(numpy.arange, lengths))) + self._padding + 1
        embedded = self._base.embeddings(
            position_ids=torch.from_numpy(positions)[None], **self._inputs(texts)
        )
        hidden = self._layers(embedded[0], lengths, [None] * len(texts), first_only)
        return list(hidden.split(1 if first_only else lengths))

    @torch.no_grad()
    def _stock(self, text: _Text) -> Tensor:
        hidden = overriding.stock_method(self._base, "forward")(**self._inputs([text]))[0][0]
        return hidden[:1] if text.first_only else hidden

    def _inputs(self, texts: list[_Text]) -> dict[str, Tensor]:
        columns = {"input_ids": [text.ids for text in texts]}
        if self._has_types:
            columns["token_type_ids"] = [text.types for text in texts]
        return {
            name: torch.from_numpy(numpy.fromiter(chain(*rows), numpy.int64))[None]
            for name, rows in columns.items()
        }
