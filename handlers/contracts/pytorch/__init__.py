"""SageMaker script hooks, with the PyTorch container's defaults."""

from __future__ import annotations

from ...worker import imports


def prepare_imports() -> None:
    imports.stand_in("sagemaker_pytorch_serving_container", f"{__package__}.toolkit")
