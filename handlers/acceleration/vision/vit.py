"""A vision transformer's layers as an ONNX graph, for a CPU."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...batching.scheduler import BatchedCall, map_batched
from .. import first_token, trials
from ..encoders import onnx_layers
from ..encoders.layouts import Layout, Parts
from ..encoders.packed_layers import Rows, encode
from ..guard import checks, overriding
from ..lanes import CpuLanes
from ..suitability import OnDisabled, Unsuited
from .resnet import are_images

_LAYOUT = Layout(
    "layers",
    Parts(
        "attention.q_proj",
        "attention.k_proj",
        "attention.v_proj",
        "attention.o_proj",
        "layernorm_before",
        "mlp.fc1",
        "mlp.activation_fn",
        "mlp.fc2",
        "layernorm_after",
    ),
)
# The layout in transformers 4, and in the first releases of 5.
_EARLIER_LAYOUT = Layout(
    "encoder.layer",
    _LAYOUT.names._replace(
        query="attention.attention.query",
        key="attention.attention.key",
        value="attention.attention.value",
        merge="attention.output.dense",
        expand="intermediate.dense",
        activation="intermediate.intermediate_act_fn",
        contract="output.dense",
    ),
)


def install(model: Any, max_rows: int | None, on_disabled: OnDisabled) -> tuple[str, str]:
    base = model.base_model
    layout = _LAYOUT if hasattr(base, "layers") else _EARLIER_LAYOUT
    parts = layout.layers_of(base)
    if not (onnx_layers.suits(parts) and checks.has_stock_forward(base)):
        raise Unsuited("its layers are not the usual ones, or its forward is replaced")
    stock, guard = overriding.stock_method(base, "forward"), checks.Guard(base, on_disabled)
    guard.watch(layout.stack_of(base))
    layers = onnx_layers.GraphLayers(parts, base.config.num_attention_heads, norm_first=True)
    # One image has enough tokens to fill a batch, so requests only run side by side in the lanes.
    batched = BatchedCall(partial(encode, layers), max_rows=2, lanes=CpuLanes())

    def hidden_states(pixels: Tensor, first_only: bool) -> Any:
        embedded = base.embeddings(pixels)
        one_image = partial(batched, key=first_only, tokens=embedded.shape[1])
        with checks.pausable():
            rows = map_batched(one_image, [Rows(e, None, first_only) for e in embedded.split(1)])
        return base.layernorm(torch.cat(rows))

    def forward(pixel_values: Any = None, *values: Any, **named: Any) -> Any:
        plain = not values and checks.wants_usual_output(base.config, named)
        if not (plain and are_images(pixel_values, base) and guard.allows()):
            return stock(pixel_values, *values, **named)
        expected = stock(pixel_values, **named) if guard.wants_check() else None
        hidden = hidden_states(pixel_values, first_token.is_only_token_read.get())
        if expected and not guard.agrees(hidden, expected[0][:, : hidden.shape[1]]):
            return expected
        return BaseModelOutputWithPooling(hidden, base.pooler(hidden) if base.pooler else None)  # pyright: ignore[reportArgumentType]

    def compare(first_only: bool) -> None:
        checks.require_same(
            hidden_states(image, first_only), wanted[:, :1] if first_only else wanted
        )

    shape = base.config.num_channels, *base.embeddings.patch_embeddings.image_size
    image = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    trials.require_gain(
        partial(stock, image), partial(hidden_states, image, first_token.classifies(model))
    )
    with torch.no_grad():
        wanted = stock(image)[0]
    limit = first_token.install(model, forward, guard, compare)
    return f"on ONNX Runtime{limit}", "images run side by side"
