"""Picks the fast path that suits a model."""

from collections.abc import Callable
from typing import Any

import torch

from . import Unsuited
from .encoders import layouts, packing
from .generation import greedy
from .gpu import batches, indices
from .guard import guarded
from .vision import resnet, vit


def install(
    model: Any, max_rows: int | None, precision: str, on_off: Callable[[str], None]
) -> tuple[str, str | None]:
    """Returns what was done, and how calls are batched. Raises `Unsuited` with the model intact."""
    is_encoder = model.config.model_type in layouts.LAYOUTS
    if batches.is_in_use(model) and not is_encoder:
        indices.check_embeddings(model)
    try:
        return _install(model, max_rows, precision, on_off)
    except Exception:
        if batches.is_in_use(model) and is_encoder:  # Only its fast path checks indices itself.
            indices.check_embeddings(model)
        raise


def _install(
    model: Any, max_rows: int | None, precision: str, on_off: Callable[[str], None]
) -> tuple[str, str | None]:
    kind = model.config.model_type
    if model.training:
        raise Unsuited("it is in training mode")
    if {weight.dtype for weight in model.parameters()} != {getattr(torch, precision)}:
        raise Unsuited(
            "its weights are not float32, where batching would change its answers. Set "
            "`precision` to allow that"
        )
    if len({weight.device for weight in model.parameters()}) > 1:
        raise Unsuited("it is spread over several devices")
    guarded.remember_mode()
    is_image_model = kind in batches.IMAGE_ARCHITECTURES and "Backbone" not in type(model).__name__
    if batches.is_in_use(model) and (kind in layouts.LAYOUTS or is_image_model):
        return batches.install(model, max_rows, on_off)
    if kind in layouts.LAYOUTS:
        return packing.install(model, max_rows, on_off)
    if kind in greedy.ARCHITECTURES:
        installer = greedy.install
    elif is_image_model and kind in ("resnet", "vit"):
        installer = resnet.install if kind == "resnet" else vit.install
    else:
        raise Unsuited(f"no fast path knows the architecture {kind!r}")
    if precision != "float32":
        raise Unsuited("the fast path of this architecture is for float32")
    return installer(model, max_rows, on_off)
