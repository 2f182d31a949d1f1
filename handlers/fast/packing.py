"""Routes a stock encoder's calls through the packed one. Its head and callers stay the same."""

import inspect
import logging
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import (
    BaseModelOutput,
    BaseModelOutputWithPoolingAndCrossAttentions,
)

from ..errors import summary
from ..joining import DEFAULT_MAX_ROWS, SharedCall
from . import Unsuited, graph, guard
from .encoder import Layers, Rows, TorchLayers, encode
from .lanes import CpuLanes
from .layouts import layers_of
from .memory import page_out, reuse_activations

log = logging.getLogger("rehost")

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_first_only = ContextVar("first_only", default=False)


def install(model: Any, max_rows: int | None) -> tuple[str, str]:
    base = model.base_model
    if base.config.to_dict().get("is_decoder") or "forward" in vars(base):
        raise Unsuited("it is set up as a decoder, or its forward is already replaced")
    forward = _PackedForward(base, max_rows or DEFAULT_MAX_ROWS)
    forward.probe()
    on_graph = isinstance(forward.layers, graph.GraphLayers)
    if on_graph:
        page_out(base.parameters())
    reuse_activations()
    base.forward = wraps(base.forward)(lambda *values, **named: forward(*values, **named))
    if type(model).__module__.startswith("transformers.") and type(model).__name__.endswith(
        "ForSequenceClassification"
    ):
        _read_first_token_only(model)
    call = forward.shared
    return (
        "packed tokens" + ", on ONNX Runtime" * on_graph,
        f"packed: up to {call.max_rows} rows or {call.max_tokens} tokens share a forward pass",
    )


def _fastest_layers(base: Any) -> Layers:
    layers, heads = layers_of(base), base.config.num_attention_heads
    if graph.suits(layers):
        try:
            return graph.GraphLayers(layers, heads)
        except Exception as error:  # A full disk, or a model's own pins.
            log.warning("ONNX Runtime cannot run the encoder, so torch will: %s", summary(error))
    return TorchLayers(layers, heads)


def _max_tokens(base: Any) -> int:
    """A CPU's rate stops rising at a few hundred. More would only take memory and delay callers."""
    if base.device.type == "cuda":
        return 16384
    return 768 if base.config.hidden_size < 768 else 384


class _PackedForward:
    def __init__(self, base: Any, max_rows: int) -> None:
        self._base, self._stock, self._device = base, base.forward, base.device
        self._names = list(inspect.signature(base.forward).parameters)
        self._unchanged = guard.Unchanged(base)
        self.layers = _fastest_layers(base)
        lanes = CpuLanes() if self._device.type == "cpu" else None
        self.shared = SharedCall(self._run, max_rows, _max_tokens(base), lanes)

    def __call__(self, *values: Any, **named: Any) -> Any:
        given = dict(zip(self._names, values, strict=False)) | named
        if not self._suits(given):
            return self._stock(*values, **named)
        rows = self._embed(given, _first_only.get())
        count, length, _ = rows.embedded.shape
        with guard.pausable():
            hidden = self.shared(rows, key=rows.first_only, rows=count, tokens=count * length)
        if not hasattr(self._base, "pooler"):
            return BaseModelOutput(last_hidden_state=hidden)  # pyright: ignore[reportArgumentType]
        pooled = self._base.pooler(hidden) if self._base.pooler else None
        return BaseModelOutputWithPoolingAndCrossAttentions(hidden, pooled)  # pyright: ignore[reportArgumentType]

    @torch.no_grad()
    def probe(self) -> None:
        """Compares with the stock model on joined calls of mixed lengths, one of them padded."""
        generator = torch.Generator().manual_seed(0)
        calls = []
        for shape in ((1, 5), (2, 12)):
            ids = torch.randint(self._base.config.vocab_size, shape, generator=generator)
            mask = torch.ones_like(ids)
            mask[1:, 7:] = 0
            calls.append(
                {"input_ids": ids.to(self._device), "attention_mask": mask.to(self._device)}
            )
        expected = [self._stock(**call)[0] for call in calls]
        for first_only in (False, True):
            found = self._run([self._embed(call, first_only) for call in calls])
            for fast, stock in zip(found, expected, strict=True):
                guard.require_same(fast, stock[:, :1] if first_only else stock)

    def _run(self, calls: list[Rows]) -> list[Tensor]:
        return encode(self.layers, calls)

    def _suits(self, given: dict[str, Any]) -> bool:
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        options = {name: value for name, value in given.items() if name not in _INPUTS}
        return (
            isinstance(ids, Tensor)
            and ids.ndim == 2
            and ids.numel() > 0
            and (mask is None or (mask.shape == ids.shape and bool(mask.any(1).all())))
            and guard.wants_usual_output(self._base.config, options)
            and guard.is_plain_inference(self._device)
            and self._unchanged()
        )

    def _embed(self, given: dict[str, Any], first_only: bool) -> Rows:
        """Runs before the call is joined, so that an input out of range fails its caller alone."""
        inputs = {"input_ids": given["input_ids"]}
        if "token_type_ids" in self._names:
            inputs["token_type_ids"] = given.get("token_type_ids")
        mask = given.get("attention_mask")
        mask = None if mask is None or bool(mask.all()) else mask.bool()
        return Rows(self._base.embeddings(**inputs), mask, first_only)


def _read_first_token_only(model: Any) -> None:
    """A classification head reads one token, so the last layer need not compute the others."""
    stock = model.forward

    @wraps(stock)
    def forward(*values: Any, **named: Any) -> Any:
        # RoBERTa's head is given every token, so another in its place may read them.
        head = model.classifier
        is_stock = type(head) is torch.nn.Linear or type(head).__module__.startswith(
            "transformers."
        )
        is_stock = is_stock and "forward" not in vars(head) and not guard.is_watched(head)
        previous = _first_only.set(is_stock and not guard.is_watched(model.base_model))
        try:
            return stock(*values, **named)
        finally:
            _first_only.reset(previous)

    model.forward = forward
