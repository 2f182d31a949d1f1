"""Skips the outputs that a classifier ignores: all but the first token, or a ResNet's average."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from . import memory
from .guard import checks, overriding
from .suitability import Unsuited

is_only_token_read = ContextVar("first_only", default=False)


def install(
    model: Any, forward: Callable[..., Any], guard: checks.Guard, compare: Callable[[bool], None]
) -> str:
    """Check a CPU fast path against the stock model, and install it as the base model's `forward`.

    Returns a note on any calls that the fast path will not take. `compare(True)` checks only what a
    classifier reads, and `compare(False)` checks every output. Across an image's 200 tokens, the
    stock model's own rounding error can exceed the tolerance, so a classifier keeps its fast path
    if only the second check fails.
    """
    limit = ""
    with torch.no_grad():
        compare(True)
        try:
            compare(False)
        except Unsuited as error:
            if not classifies(model):
                raise
            guard.applies = is_only_token_read.get
            limit = f", except for calls of its base model, where {error}"
    guard.release()
    memory.reuse_activations()
    overriding.override(model.base_model, "forward", forward)
    if classifies(model):
        _mark_calls_of(model)
    return limit


def classifies(model: Any) -> bool:
    kinds = "ForSequenceClassification", "ForImageClassification"
    return type(model).__name__.endswith(kinds) and checks.has_stock_forward(model)


def _mark_calls_of(model: Any) -> None:
    """Sets `is_only_token_read` during a classifier's calls."""
    stock, base = overriding.stock_method(model, "forward"), model.base_model
    gets_every_token = base.config.model_type.endswith(("roberta", "mpnet"))

    def forward(*values: Any, **named: Any) -> Any:
        # User code between the base model and the head may read the other tokens.
        between = model.base_model, model.classifier
        is_stock = between[0] is base and all(map(checks.has_stock_forward, between))
        if gets_every_token:
            is_stock = is_stock and type(model.classifier).__name__.endswith(
                ("RobertaClassificationHead", "MPNetClassificationHead")
            )
        previous = is_only_token_read.set(is_stock and not any(map(checks.has_hooks, between)))
        try:
            return stock(*values, **named)
        finally:
            is_only_token_read.reset(previous)

    overriding.override(model, "forward", forward)
