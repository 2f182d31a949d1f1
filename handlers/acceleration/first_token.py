"""A classifier reads only the first token, or a ResNet's average, so the rest can be skipped."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from .guard import checks, overriding
from .suitability import Unsuited

is_only_token_read = ContextVar("first_only", default=False)


def probe(model: Any, guard: checks.Guard, compare: Callable[[bool], None]) -> str:
    """Compares a fast path with the stock model, and returns any limit as text for its note.

    `compare(True)` checks only what a classifier reads, and `compare(False)` checks everything.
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
            guard.applies = is_only_token_read.get
            return f", except for calls of its base model, where {error}"
    return ""


def _classifies(model: Any) -> bool:
    kinds = "ForSequenceClassification", "ForImageClassification"
    return type(model).__name__.endswith(kinds) and checks.has_stock_forward(model)


def mark_calls_of(model: Any) -> None:
    """Sets `is_only_token_read` during a classifier's calls."""
    if not _classifies(model):
        return
    stock, base = overriding.stock_method(model, "forward"), model.base_model
    gets_every_token = base.config.model_type.endswith("roberta")

    def forward(*values: Any, **named: Any) -> Any:
        # User code between the base model and the head may read the other tokens.
        between = model.base_model, model.classifier
        is_stock = between[0] is base and all(map(checks.has_stock_forward, between))
        if gets_every_token:
            is_stock = is_stock and type(model.classifier).__name__.endswith(
                "RobertaClassificationHead"
            )
        previous = is_only_token_read.set(is_stock and not any(map(checks.has_hooks, between)))
        try:
            return stock(*values, **named)
        finally:
            is_only_token_read.reset(previous)

    overriding.override(model, "forward", forward)
