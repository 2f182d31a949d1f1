"""Makes transformers 5's `pipeline()` answer as transformers 4's did, for scripts too."""

import sys
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from transformers.models.auto import modeling_auto as auto

from ....worker.repairs import for_transformers
from . import changed
from .generation import ImageToText, TextToText
from .questions import QuestionAnswering

# transformers refuses the removed names before it looks in its registry.
PREFIX = "rehost/"

_REMOVED = {
    "question-answering": (QuestionAnswering, auto.AutoModelForQuestionAnswering),
    "summarization": (TextToText, auto.AutoModelForSeq2SeqLM),
    "translation": (TextToText, auto.AutoModelForSeq2SeqLM),
    "text2text-generation": (TextToText, auto.AutoModelForSeq2SeqLM),
    "image-to-text": (ImageToText, auto.AutoModelForImageTextToText),
}
# What transformers 4 loaded when a script named no model.
_DEFAULT_MODELS = {
    "question-answering": "distilbert/distilbert-base-cased-distilled-squad",
    "summarization": "sshleifer/distilbart-cnn-12-6",
    "translation": "google-t5/t5-base",
    "text2text-generation": "google-t5/t5-base",
    "image-to-text": "ydshieh/vit-gpt2-coco-en",
}


def restore(pipelines: ModuleType) -> None:
    stock = pipelines.pipeline
    if hasattr(stock, "restored"):
        return
    for task, (pipeline_class, model_class) in _REMOVED.items():
        pipelines.PIPELINE_REGISTRY.register_pipeline(PREFIX + task, pipeline_class, model_class)

    @wraps(stock)
    def pipeline(task: str | None = None, model: Any = None, *rest: Any, **options: Any) -> Any:
        if task is None and isinstance(model, str):
            with suppress(Exception):  # The stock function asks again, and explains a failure.
                task = pipelines.get_task(model, options.get("token"))
        _modernise(model, options)
        family = "translation" if str(task).startswith("translation_") else str(task)
        if family not in _REMOVED:
            if for_transformers.follows_4:
                options.setdefault("pipeline_class", changed.BY_TASK.get(family))
            return stock(task, model, *rest, **options)
        built = stock(PREFIX + family, model or _DEFAULT_MODELS[family], *rest, **options)
        built.task = task
        return built

    vars(pipeline)["restored"] = True
    vars(pipelines)["pipeline"] = vars(sys.modules["transformers"])["pipeline"] = pipeline


def _modernise(model: Any, options: dict[str, Any]) -> None:
    options.pop("framework", None)
    if "use_auth_token" in options:
        options["token"] = options.pop("use_auth_token")
    # transformers 4 loaded float32 unless told otherwise; 5 keeps the checkpoint's type.
    is_stated = {"dtype", "torch_dtype"} & {*options, *(options.get("model_kwargs") or ())}
    is_quantized = for_transformers.is_quantized((model,), options.get("model_kwargs") or {})
    if for_transformers.loads_float32 and not (is_stated or is_quantized):
        options["dtype"] = torch.float32
