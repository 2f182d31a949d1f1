"""Whether a worker can use its GPU. It asks the driver, so the answers hold for any library."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from ..errors import summary

# CUDA errors that are temporary: out of memory, and calls refused during CUDA graph capture.
_PASSING_ERRORS = {2, *range(900, 909)}

_driver: Any = None  # set by `verify`


class _DriverError(Exception):
    def __init__(self, code: int) -> None:
        name = ctypes.c_char_p()
        _driver.cuGetErrorName(code, ctypes.byref(name))
        super().__init__((name.value or b"CUDA error %d" % code).decode())
        self.code = code


def verify(may_use_it_later: bool) -> str | None:
    """Returns why the model will not run on its GPU, or None. It is called after the load.

    Any sooner, CUDA would start before the script has set its variables or forked its processes.
    """
    global _driver
    torch = sys.modules.get("torch")
    try:
        _driver = ctypes.CDLL("libcuda.so.1")
        _call("cuInit", 0)
        is_in_use = _has_context()
        # A model that runs on another library may use torch only to prepare its inputs.
        if torch and (torch.cuda.is_initialized() or not is_in_use):
            # A build that lacks code for this GPU finds it, and fails only at the first kernel.
            torch.ones(1, device="cuda").add(1).item()
            return None
    except Exception as error:
        user = f"torch {torch.__version__}" if torch else "This model"
        return (
            f"{user} cannot use the assigned GPU: {summary(error).rstrip('.')}. Give the node a "
            "driver and the model a build that fit the GPU, or set `gpus: 0`."
        )
    if is_in_use or may_use_it_later:
        return None
    return "This model runs only on the CPU, but is assigned a GPU. Set `gpus: 0`."


def lasting_fault() -> str | None:
    """After a fault such as an illegal address, every CUDA call of the process fails with it."""
    if _driver is None:
        return None
    try:
        if _has_context():  # Creating a context would take hundreds of megabytes.
            context, size = ctypes.c_void_p(), ctypes.c_size_t()
            _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
            _driver.cuCtxPushCurrent_v2(context)
            try:
                _call("cuMemGetInfo_v2", ctypes.byref(size), ctypes.byref(size))
            finally:
                _driver.cuCtxPopCurrent_v2(ctypes.byref(context))
                _driver.cuDevicePrimaryCtxRelease_v2(0)
    except _DriverError as error:
        if error.code not in _PASSING_ERRORS:
            return f"its GPU reported {error}, which lasts for the life of the process"
    return None


def _has_context() -> bool:
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    _call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(_driver, function)(*arguments):
        raise _DriverError(code)
