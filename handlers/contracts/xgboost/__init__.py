"""The XGBoost container: its built-in algorithm, and its scripts."""

from __future__ import annotations

from ...worker import imports

PACKAGE = "sagemaker_xgboost_container"
TRAINING_MODULES = ("callback", "checkpointing", "data_utils", "distributed", "training")


def prepare_imports() -> None:
    imports.stand_in(PACKAGE, f"{__package__}.toolkit")
