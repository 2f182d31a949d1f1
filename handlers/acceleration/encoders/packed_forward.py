"""Runs a model's encoder on packed tokens, on a CPU. The model's head is not changed."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...batching.scheduler import DEFAULT_MAX_ROWS, BatchedCall
from ...errors import summary
from .. import first_token
from ..graphs import sessions
from ..guard import checks, overriding
from ..lanes import CpuLanes
from ..memory import page_out
from ..suitability import OnDisabled
from . import bfloat16, onnx_layers
from .layouts import layout_of, position_bias_of, require_plain_encoder
from .packed_layers import Layers, Rows, TorchLayers, encode, model_output, probe_calls

log = logging.getLogger("rehost")

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def install(model: Any, max_rows: int | None, on_disabled: OnDisabled) -> tuple[str, str]:
    base = model.base_model
    require_plain_encoder(base)
    guard = checks.Guard(base, on_disabled)
    forward = _PackedForward(base, max_rows or DEFAULT_MAX_ROWS, guard)
    limit = first_token.install(model, forward, guard, forward.comparison())
    on_graph = isinstance(forward.layers, onnx_layers.GraphLayers)
    if on_graph:
        page_out(base.embeddings.parameters())
    guard.skip_needless_eval()
    call = forward.batched
    return (
        ("packed tokens, on ONNX Runtime" if on_graph else "packed tokens") + limit,
        f"packed: up to {call.max_rows} rows or {call.max_tokens} tokens share a forward pass",
    )


def installed_in(base: Any) -> _PackedForward | None:
    forward = inspect.unwrap(overriding.current_method(base, "forward"))
    return forward if isinstance(forward, _PackedForward) else None


def _fastest_layers(base: Any, guard: checks.Guard) -> Layers:
    stack, layers = layout_of(base).stack_of(base), layout_of(base).layers_of(base)
    heads, bias = base.config.num_attention_heads, position_bias_of(base)
    if sessions.is_available() and onnx_layers.suits(layers):
        try:
            guard.watch(stack)
            return onnx_layers.GraphLayers(layers, heads, bias)
        except Exception as error:  # A full disk or the model's pinned packages can cause this.
            log.warning("ONNX Runtime cannot run the encoder, so torch will: %s", summary(error))
    elif bfloat16.suits(layers):
        try:
            guard.watch(stack)
            return TorchLayers(bfloat16.with_onednn_weights(layers), heads, bias)
        except Exception as error:
            log.warning("The encoder's weights keep torch's slower layout: %s", summary(error))
    return TorchLayers(layers, heads, bias)


def _max_tokens(base: Any) -> int:
    """A CPU's throughput peaks at a few hundred tokens. More would only delay callers."""
    return 768 if base.config.hidden_size < 768 else 384


def _is_plain_mask(mask: Tensor) -> bool:
    """Whether the mask holds only ones and zeros, with at least one unmasked token in each row."""
    visible = mask.bool()
    return bool((mask == visible).all() and visible.any(1).all())


class _PackedForward:
    def __init__(self, base: Any, max_rows: int, guard: checks.Guard) -> None:
        self._base, self._device, self.guard = base, base.device, guard
        self._stock = overriding.stock_method(base, "forward")
        self._arguments = checks.Arguments(base)
        self.layers = _fastest_layers(base, guard)
        self.batched = BatchedCall(self._run, max_rows, _max_tokens(base), CpuLanes())

    def __call__(self, *values: Any, **named: Any) -> Any:
        given = self._arguments.by_name(values, named)
        if not (given and self._suits(given)):
            return self._stock(*values, **named)
        rows = self._embed(given, first_token.is_only_token_read.get())
        count, length, _ = rows.embedded.shape
        stock = self._stock(*values, **named) if self.guard.wants_check() else None
        with checks.pausable():
            hidden = self.batched(rows, key=rows.first_only, rows=count, tokens=count * length)
        if stock and not self.guard.agrees(hidden, stock[0][:, : hidden.shape[1]]):
            return stock
        return model_output(self._base, hidden)

    @torch.no_grad()
    def comparison(self) -> Callable[[bool], None]:
        """Return a function that compares a mixed batch and a single call with the stock model."""
        calls = probe_calls(self._base, torch.Generator().manual_seed(0))
        wanted = [self._stock(**call)[0] for call in calls]

        def compare(first_only: bool) -> None:
            rows = [self._embed(call, first_only) for call in calls]
            found = self._run(rows) + self._run(rows[:1])
            for fast, stock in zip(found, wanted + wanted[:1]):
                checks.require_same(fast, stock[:, :1] if first_only else stock)

        return compare

    def _run(self, calls: list[Rows]) -> list[Tensor]:
        return encode(self.layers, calls)

    def _suits(self, given: dict[str, Any]) -> bool:
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        options = {name: value for name, value in given.items() if name not in _INPUTS}
        return (
            isinstance(ids, Tensor)
            and ids.ndim == 2
            and ids.numel() > 0
            and (mask is None or (mask.shape == ids.shape and _is_plain_mask(mask)))
            and checks.wants_usual_output(self._base.config, options)
            and checks.is_plain_inference(self._device)
            and self.guard.allows()
        )

    def _embed(self, given: dict[str, Any], first_only: bool) -> Rows:
        """Runs before the call is batched, so that an input out of range fails its caller alone."""
        inputs = {"input_ids": given["input_ids"]}
        if "token_type_ids" in self._arguments.names:
            inputs["token_type_ids"] = given.get("token_type_ids")
        mask = given.get("attention_mask")
        mask = None if mask is None or bool(mask.all()) else mask.bool()
        return Rows(self._base.embeddings(**inputs), mask, first_only)
