"""ResNet as an ONNX graph, where a convolution, its norm, its shortcut and its ReLU are fused."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from transformers import modeling_outputs

from ...batching.scheduler import BatchedCall, map_batched
from .. import first_token, trials
from ..graphs.sessions import Sessions
from ..guard import checks, overriding
from ..lanes import CpuLanes
from ..suitability import OnDisabled, Unsuited

_GRAPH = """
resnet (float[1, {channels}, height, width] image) => (float[1, depth, rows, columns] {output}) {{
    {steps}
}}
"""
_POOL = "MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>"


def install(model: Any, max_rows: int | None, on_disabled: OnDisabled) -> tuple[str, str]:
    base = model.base_model
    if base.config.hidden_act != "relu" or not checks.has_stock_forward(base):
        raise Unsuited("its activation is not ReLU, or its forward is replaced")
    stock, guard = overriding.stock_method(base, "forward"), checks.Guard(base, on_disabled)
    guard.watch(base)
    network = _Network(base)
    # One image at a time is faster than a batch, so requests only run side by side in the lanes.
    batched = BatchedCall(network.each, max_rows=2, lanes=CpuLanes())

    def forward(pixel_values: Any, *values: Any, **named: Any) -> Any:
        plain = not values and checks.wants_usual_output(base.config, named)
        if not (plain and are_images(pixel_values, base) and guard.allows()):
            return stock(pixel_values, *values, **named)
        expected = stock(pixel_values, **named) if guard.wants_check() else None
        # The image's height serves as the measure of its work.
        one_image = partial(batched, tokens=pixel_values.shape[2])
        with checks.pausable():
            outputs = map_batched(one_image, pixel_values.split(1))
        hidden: Any = torch.cat(outputs)
        if expected and not guard.agrees(hidden, expected[0]):
            return expected
        pooled = base.pooler(hidden)
        return modeling_outputs.BaseModelOutputWithPoolingAndNoAttention(hidden, pooled)

    def compare(is_pooled: bool) -> None:
        checks.require_same(*(map(base.pooler, both) if is_pooled else both))

    generator = torch.Generator().manual_seed(0)
    image = torch.randn(1, base.config.num_channels, 224, 224, generator=generator)
    trials.require_gain(partial(stock, image), partial(network.each, [image]))
    with torch.no_grad():
        both = network.each([image])[0], base(image).last_hidden_state
    limit = first_token.install(model, forward, guard, compare)
    return f"fused convolutions{limit}", "images run side by side"


def are_images(pixels: Any, base: Any) -> bool:
    return (
        type(pixels) is Tensor
        and (pixels.dtype, pixels.device) == (torch.float32, base.device)
        and pixels.ndim == 4
        and pixels.shape[1] == base.config.num_channels
        and pixels.numel() > 0
        and checks.is_plain_inference(pixels.device)
    )


class _Network:
    """The graph has no branches but the shortcuts, so it is written a step at a time."""

    def __init__(self, base: Any) -> None:
        self._steps: list[str] = []
        weights: dict[str, Tensor] = {}
        convolve = partial(self._convolution, weights)
        value = self._step(_POOL, convolve(base.embedder.embedder, "image"))
        for block in (layer for stage in base.encoder.stages for layer in stage.layers):
            projects = not isinstance(block.shortcut, nn.Identity)
            shortcut = convolve(block.shortcut, value) if projects else value
            for layer in block.layer:
                value = convolve(layer, value)
            value = self._step("Relu", self._step("Add", value, shortcut))
        graph = _GRAPH.format(
            channels=base.config.num_channels, output=value, steps="\n".join(self._steps)
        )
        self._run = Sessions(graph, weights)

    def each(self, images: list[Tensor]) -> list[Tensor]:
        return [self._run({"image": image.detach().contiguous().numpy()}) for image in images]

    def _convolution(self, weights: dict[str, Tensor], stock: Any, value: str) -> str:
        conv, norm = stock.convolution, stock.normalization
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        names = f"weight{len(weights)}", f"bias{len(weights)}"
        fused = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        weights.update(zip(names, fused))
        geometry = (
            f"pads = {list(conv.padding) * 2}, strides = {list(conv.stride)}, "
            f"dilations = {list(conv.dilation)}, group = {conv.groups}"
        )
        value = self._step(f"Conv <{geometry}>", value, *names)
        has_relu = isinstance(getattr(stock, "activation", None), nn.ReLU)
        return self._step("Relu", value) if has_relu else value

    def _step(self, operator: str, *inputs: str) -> str:
        output = f"value{len(self._steps)}"
        self._steps.append(f"{output} = {operator} ({', '.join(inputs)})")
        return output
