"""Picks the fast path that suits a model."""

from typing import Any

import torch

from . import Unsuited, generation, guard, layouts, packing, resnet


def install(model: Any, max_rows: int | None) -> tuple[str, str | None]:
    """Returns what was done, and how calls are joined. Raises `Unsuited` with the model intact."""
    if model.training:
        raise Unsuited("it is in training mode")
    if {weight.dtype for weight in model.parameters()} != {torch.float32}:
        raise Unsuited("its weights are not float32, where batching would change its answers")
    if len({weight.device for weight in model.parameters()}) > 1:
        raise Unsuited("it is spread over several devices")
    guard.remember_mode()
    if model.config.model_type in layouts.LAYOUTS:
        return packing.install(model, max_rows)
    if model.config.model_type in generation.ARCHITECTURES:
        return generation.install(model, max_rows)
    if model.config.model_type == "resnet" and not type(model).__name__.endswith("Backbone"):
        return resnet.install(model)
    raise Unsuited(f"no fast path knows the architecture {model.config.model_type!r}")
