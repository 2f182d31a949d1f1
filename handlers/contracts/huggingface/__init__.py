"""The contracts of SageMaker's Hugging Face toolkit and of Inference Endpoints' handler.py."""

from __future__ import annotations

from types import ModuleType

from ...worker import imports
from ...worker.repairs import for_transformers


def prepare_imports() -> None:
    for package in ("sagemaker_huggingface_inference_toolkit", "huggingface_inference_toolkit"):
        imports.stand_in(package, f"{__package__}.toolkit")
    imports.after_import("transformers", _guard_named_inputs)
    imports.after_import("transformers.pipelines", _restore_removed_tasks)
    for module, repair in {
        "image_processing_base": for_transformers.repair_image_processors,
        "models.auto.image_processing_auto": for_transformers.repair_auto_image_processor,
    }.items():
        imports.after_import(f"transformers.{module}", repair)


def _guard_named_inputs(module: ModuleType) -> None:
    from .named_inputs import guard

    guard()


def _restore_removed_tasks(module: ModuleType) -> None:
    import transformers

    if not transformers.__version__.startswith("4."):
        from .tasks import restore

        restore(module)
