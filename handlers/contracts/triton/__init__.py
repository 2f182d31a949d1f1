"""Triton's model repositories: ONNX, TorchScript, Python and ensemble models."""

from __future__ import annotations

from ...worker import imports

BACKEND_UTILS = "triton_python_backend_utils"


def prepare_imports() -> None:
    imports.stand_in(BACKEND_UTILS, f"{__package__}.backend_utils")
