"""The few calls that differ between the releases of torch that SageMaker's images have."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    if mask is not None:
        is_boolean = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, float("-inf")) if is_boolean else scores + mask
    return scores.softmax(-1) @ value


attention = getattr(torch.nn.functional, "scaled_dot_product_attention", _attention)


def is_autocasting(device: torch.device) -> bool:
    if hasattr(torch, "get_autocast_dtype"):  # Since 2.4, one function covers every device.
        return torch.is_autocast_enabled(device.type)
    if device.type == "cpu":
        return getattr(torch, "is_autocast_cpu_enabled", bool)()
    return torch.is_autocast_enabled()


def cpu_supports(dtype: torch.dtype) -> bool | None:
    """Whether the processor has instructions for a 16-bit type. None if torch cannot tell."""
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    try:
        return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    except (AttributeError, RuntimeError):
        return None


def storage_references(tensor: Tensor) -> int:
    """Counts the references to a tensor's memory, of which each view holds one."""
    storage = getattr(tensor, "untyped_storage", tensor.storage)()
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata)
    # Releases before 2.1 lack that function. In those, the count follows the C++ vtable pointer.
    return ctypes.c_size_t.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value
