"""`precision`: the one setting that trades exactness for speed."""

from __future__ import annotations

from typing import Any

import torch

from ...configs import LoadError
from .guard import overriding
from .suitability import has_transformers_5
from .torch_compat import cpu_supports


def of(model: Any) -> str:
    return str(model.dtype).rpartition(".")[2]


def as_saved(model: Any) -> str:
    if not has_transformers_5():
        raise LoadError("`precision: checkpoint` needs transformers 5. Name the type instead.")
    return f"{of(model)}, as it was loaded"


def lower(model: Any, name: str) -> str:
    """Converts the weights. Returns a note of how far that moved the answer to a probe."""
    inputs = _probe(model)
    before = _answer(model, inputs)
    for weight in model.parameters():  # Buffers, such as rotary frequencies, keep their type.
        if weight.is_floating_point():
            weight.data = weight.data.to(getattr(torch, name))
    for norm in model.modules():
        if isinstance(norm, torch.nn.modules.batchnorm._BatchNorm):
            norm.to(getattr(torch, name))
    after = _answer(model, inputs)
    note = f"{name}, with no probe that fits this model"
    if before is not None and after is not None:
        difference, size = float((after - before).abs().max()), float(before.abs().max())
        note = f"{name}, which moved the probe's outputs of up to {size:.2g} by {difference:.2g}"
    if model.device.type == "cpu" and cpu_supports(getattr(torch, name)) is False:
        note += f". This processor has no {name}, so float32 would be faster"
    return note


def keep_float32_interface(model: Any) -> None:
    """Lets a script still pass and receive float32, since numpy has no bfloat16."""
    forward, dtype = overriding.current_method(model, "forward"), model.dtype

    def converting(*values: Any, **named: Any) -> Any:
        return _converted(forward(*_converted(values, dtype), **_converted(named, dtype)))

    vars(converting)["__wrapped__"] = forward
    overriding.override(model, "forward", converting)


def _converted(value: Any, dtype: torch.dtype = torch.float32) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value
    if type(value) is tuple:
        return tuple(_converted(each, dtype) for each in value)
    if isinstance(value, dict):
        for key, each in list(value.items()):
            if key != "past_key_values":
                value[key] = _converted(each, dtype)
    return value


def _probe(model: Any) -> dict[str, Any]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if getattr(model, "main_input_name", "input_ids") == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (size, size) if isinstance(size, int) else size
        channels = getattr(config, "num_channels", 3)
        return {"pixel_values": torch.randn(1, channels, *shape, generator=generator)}
    ids = torch.randint(getattr(config, "vocab_size", 100), (4, 16), generator=generator)
    return {"input_ids": ids, **({"decoder_input_ids": ids} if config.is_encoder_decoder else {})}


@torch.no_grad()
def _answer(model: Any, inputs: dict[str, Any]) -> torch.Tensor | None:
    given = {name: each.to(model.device) for name, each in inputs.items()}
    try:
        return model(**_converted(given, model.dtype))[0].float()
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError):
        return None
