"""SageMaker script hooks, with the scikit-learn container's defaults."""

from __future__ import annotations

from ...worker import imports


def prepare_imports() -> None:
    for package in ("sagemaker_containers", "sagemaker_sklearn_container"):
        imports.stand_in(package, f"{__package__}.toolkit")
