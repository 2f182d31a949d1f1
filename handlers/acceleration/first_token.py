"""A classification head reads one token, or a ResNet's average, so the rest need not be right."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from . import Unsuited
from .guard import guarded, overriding

is_enough = ContextVar("first_only", default=False)


def probe(model: Any, watching: guarded.Guard, compare: Callable[[bool], None]) -> str:
    """`compare` is told whether to look only at what a head reads. Gives words for the description.

    Among an image's 200 tokens, the stock model's own rounding can pass the tolerance. That should
    not cost a classifier its fast path.
    """
    with torch.no_grad():
        compare(True)
        try:
            compare(False)
        except Unsuited as error:
            if not _classifies(model):
                raise
            watching.applies = is_enough.get
            return f", except for calls of its base model, where {error}"
    return ""


def _classifies(model: Any) -> bool:
    kinds = "ForSequenceClassification", "ForImageClassification"
    return type(model).__name__.endswith(kinds) and guarded.has_stock_forward(model)


def mark_calls_of(model: Any) -> None:
    """Sets `is_enough` during a classifier's calls."""
    if not _classifies(model):
        return
    stock, base = overriding.stock_method(model, "forward"), model.base_model
    gets_every_token = base.config.model_type.endswith("roberta")

    def forward(*values: Any, **named: Any) -> Any:
        # Any code on the way that is not stock may read the other tokens.
        between = model.base_model, model.classifier
        is_stock = between[0] is base and all(map(guarded.has_stock_forward, between))
        if gets_every_token:
            is_stock = is_stock and type(model.classifier).__name__.endswith(
                "RobertaClassificationHead"
            )
        previous = is_enough.set(is_stock and not any(map(guarded.is_watched, between)))
        try:
            return stock(*values, **named)
        finally:
            is_enough.reset(previous)

    overriding.override(model, "forward", forward)
