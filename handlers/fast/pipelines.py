"""Lets the rows of one pipeline call share forward passes, as the calls of several requests do."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.pipelines.base import ChunkPipeline

from ..joining import map_together
from .guard import pausable

Parameters = Mapping[str, Any]


def join_rows(pipeline: Any) -> None:
    stock = pipeline.get_iterator

    def get_iterator(
        inputs: Any,
        workers: int,
        batch_size: int,
        pre: Parameters,
        model: Parameters,
        post: Parameters,
    ) -> Any:
        # An explicit batch size pads, which shows in some answers.
        if not isinstance(inputs, list) or batch_size != 1:
            return stock(inputs, workers, batch_size, pre, model, post)

        def forward(prepared: Any) -> Any:
            return pipeline.forward(prepared, **model)

        def answer(row: Any) -> Any:
            prepared = pipeline.preprocess(row, **pre)
            if isinstance(pipeline, ChunkPipeline):
                outputs: Any = _map_in_this_mode(forward, list(prepared))
                return pipeline.postprocess(outputs, **post)
            return pipeline.postprocess(forward(prepared), **post)

        return _map_in_this_mode(answer, inputs)

    pipeline.get_iterator = get_iterator


def _map_in_this_mode(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def in_this_mode(item: Any) -> Any:
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            return function(item)

    with pausable():
        return map_together(in_this_mode, items)
