"""ResNet with each convolution, its normalization, its shortcut and its ReLU as one kernel."""

import platform
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndNoAttention

from ..joining import SharedCall, map_together
from . import Unsuited, guard
from .lanes import CpuLanes
from .memory import page_out, reuse_activations

# The weights are laid out for one image of this size. Any other input would be slower for it.
_SIZE = 224


def install(model: Any) -> tuple[str, str]:
    base = model.base_model
    is_x86 = base.device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        raise Unsuited("the fused convolutions are for x86-64 processors")
    if base.config.hidden_act != "relu" or "forward" in vars(base):
        raise Unsuited("its activation is not ReLU, or its forward is already replaced")
    stock, unchanged, network = base.forward, guard.Unchanged(base), _Network(base)
    _probe(base, network)
    page_out(base.parameters())
    reuse_activations()
    # One image at a time is quicker than a batch, so all that requests share is the lanes.
    shared = SharedCall(network.each, max_rows=2, lanes=CpuLanes())

    @wraps(stock)
    def forward(pixel_values: Any, *values: Any, **named: Any) -> Any:
        plain = not values and guard.wants_usual_output(base.config, named)
        if not (plain and _are_images(pixel_values, base) and unchanged()):
            return stock(pixel_values, *values, **named)
        with guard.pausable():
            outputs = map_together(partial(shared, tokens=_SIZE), pixel_values.split(1))
        hidden: Any = torch.cat(outputs).contiguous()
        return BaseModelOutputWithPoolingAndNoAttention(hidden, base.pooler(hidden))

    base.forward = forward
    return "fused convolutions", "images run side by side"


def _are_images(pixels: Any, base: Any) -> bool:
    return (
        type(pixels) is Tensor
        and (pixels.dtype, pixels.device) == (torch.float32, base.device)
        and pixels.shape[1:] == (base.config.num_channels, _SIZE, _SIZE)
        and pixels.numel() > 0
        and guard.is_plain_inference(pixels.device)
    )


@torch.no_grad()
def _probe(base: Any, network: "_Network") -> None:
    generator = torch.Generator().manual_seed(0)
    image = torch.randn(1, base.config.num_channels, _SIZE, _SIZE, generator=generator)
    guard.require_same(network(image), base(image).last_hidden_state)


class _Convolution:
    def __init__(self, stock: Any, size: int) -> None:
        """`size` is the input's height, for which the weights are laid out."""
        conv, norm = stock.convolution, stock.normalization
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        self._geometry = list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups
        self._shape, self._bias = [1, conv.in_channels, size, size], bias.detach()
        self._first = self._laid_out(weight.detach())
        self._by_threads = {torch.get_num_threads(): self._first}
        self._after = "relu" if isinstance(getattr(stock, "activation", None), nn.ReLU) else "none"
        self.output_size = -(-size // conv.stride[0])

    @property
    def _weight(self) -> Tensor:
        """With AVX-512, a lane's fewer threads may want another layout, or redo it at each call."""
        threads = torch.get_num_threads()
        if threads not in self._by_threads:
            weight = self._laid_out(self._first.to_dense())
            layouts = map(torch.ops.mkldnn._get_mkldnn_serialized_md, (weight, self._first))
            self._by_threads[threads] = self._first if torch.equal(*layouts) else weight
        return self._by_threads[threads]

    def _laid_out(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *self._geometry, self._shape)

    def __call__(self, images: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(
            images, self._weight, self._bias, *self._geometry, self._after, [], ""
        )

    def onto(self, shortcut: Tensor, images: Tensor) -> Tensor:
        """Adds the result to `shortcut` in place, then applies ReLU."""
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            shortcut, images, self._weight, self._bias, *self._geometry, "add", 1, "relu", [], ""
        )


class _Block:
    def __init__(self, stock: Any, size: int) -> None:
        projects = not isinstance(stock.shortcut, nn.Identity)
        self._shortcut = _Convolution(stock.shortcut, size) if projects else None
        self._steps: list[_Convolution] = []
        for layer in stock.layer:
            self._steps.append(_Convolution(layer, size))
            size = self._steps[-1].output_size
        self.output_size = size

    def __call__(self, images: Tensor) -> Tensor:
        shortcut = self._shortcut(images) if self._shortcut else images
        for step in self._steps[:-1]:
            images = step(images)
        return self._steps[-1].onto(shortcut, images)


class _Network:
    def __init__(self, base: Any) -> None:
        self._stem = _Convolution(base.embedder.embedder, _SIZE)
        self._pool = base.embedder.pooler.forward
        self._blocks: list[_Block] = []
        size = self._stem.output_size // 2
        for layer in (layer for stage in base.encoder.stages for layer in stage.layers):
            self._blocks.append(_Block(layer, size))
            size = self._blocks[-1].output_size

    def __call__(self, image: Tensor) -> Tensor:
        image = self._pool(self._stem(image.contiguous(memory_format=torch.channels_last)))
        for block in self._blocks:
            image = block(image)
        return image

    @torch.no_grad()
    def each(self, images: list[Tensor]) -> list[Tensor]:
        return [self(image) for image in images]
