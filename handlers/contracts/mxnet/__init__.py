"""SageMaker script hooks, with the MXNet container's defaults."""

from __future__ import annotations

from ...worker import imports
from .compatibility import old_numpy_names

PACKAGE = "sagemaker_mxnet_serving_container"


def prepare_imports() -> None:
    imports.around_import("mxnet", old_numpy_names)
    imports.stand_in(PACKAGE, f"{__package__}.toolkit")
