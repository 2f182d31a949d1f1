"""Picks the fast path that suits a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import generation
from .encoders import layouts, packed_forward
from .generation import shared_products
from .gpu import index_checks, shared_forward
from .graphs import sessions
from .guard import checks
from .suitability import OnDisabled, Unsuited, has_transformers_5, require_version
from .vision import resnet, vit


def install(
    model: Any, max_rows: int | None, precision: str, on_disabled: OnDisabled
) -> tuple[str, str | None]:
    """Returns what was done, and how calls are batched. Raises `Unsuited` with the model intact."""
    on_gpu = shared_forward.is_on_gpu(model)
    is_encoder = model.config.model_type in layouts.GPU_LAYOUTS
    if on_gpu:
        require_version("torch", (1, 13), "a fast path on a GPU")
    if on_gpu and not is_encoder:
        index_checks.check_embeddings(model)
    try:
        return _choose(model, precision)(model, max_rows, on_disabled)
    except Exception:
        if on_gpu and is_encoder:  # The encoders' fast path would have checked the indices itself.
            index_checks.check_embeddings(model)
        raise


def _choose(model: Any, precision: str) -> Callable[..., tuple[str, str]]:
    kind = model.config.model_type
    if hasattr(model, "set_active_adapters"):  # adapter-transformers installs as transformers.
        raise Unsuited("a request may switch its adapters")
    if model.training:
        raise Unsuited("it is in training mode")
    if {weight.dtype for weight in model.parameters()} != {getattr(torch, precision)}:
        raise Unsuited(
            "its weights are not float32, where batching would change its answers. Set "
            "`precision` to allow that"
        )
    if len({weight.device for weight in model.parameters()}) > 1:
        raise Unsuited("it is spread over several devices")
    checks.remember_mode()
    is_image_model = (
        kind in shared_forward.IMAGE_ARCHITECTURES and "Backbone" not in type(model).__name__
    )
    if shared_forward.is_on_gpu(model) and (kind in layouts.GPU_LAYOUTS or is_image_model):
        return shared_forward.install
    if kind in layouts.LAYOUTS and not shared_forward.is_on_gpu(model):
        return packed_forward.install
    if kind in generation.CONTINUOUS_ARCHITECTURES and has_transformers_5():
        from .generation import continuous

        return continuous.install
    if kind in generation.SHARED_PRODUCT_ARCHITECTURES and not has_transformers_5():
        if shared_forward.is_on_gpu(model):
            raise Unsuited("batched generation on a GPU needs transformers 5")
        installer = shared_products.install
    elif kind in generation.ENCODER_DECODER_ARCHITECTURES and model.config.is_encoder_decoder:
        require_version("transformers", (5, 0), "batched generation")
        from .generation import encoder_decoder

        installer = encoder_decoder.install
    elif is_image_model and kind in ("resnet", "vit"):
        if not sessions.is_available():
            raise Unsuited("the fast path of this architecture needs ONNX Runtime 1.19 or later")
        installer = resnet.install if kind == "resnet" else vit.install
    else:
        raise Unsuited(f"no fast path knows the architecture {kind!r}")
    if precision != "float32":
        raise Unsuited("the fast path of this architecture is for float32")
    return installer
