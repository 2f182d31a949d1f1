"""Lets the rows of one pipeline call share forward passes, as the calls of several requests do."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch
from transformers.pipelines.base import ChunkPipeline

from ..batching.scheduler import map_batched
from .gpu import shared_forward
from .guard import overriding
from .guard.checks import pausable

Parameters = Mapping[str, Any]


def batch_rows(pipeline: Any) -> None:
    stock = overriding.stock_method(pipeline, "get_iterator")

    def get_iterator(
        inputs: Any,
        workers: int,
        batch_size: int,
        pre: Parameters,
        model: Parameters,
        post: Parameters,
    ) -> Any:
        # With an explicit batch size the pipeline pads its inputs, which changes some answers.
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

    overriding.override(pipeline, "get_iterator", get_iterator)
    if shared_forward.accepts_host_tensors(model := pipeline.model):
        move = overriding.stock_method(pipeline, "_ensure_tensor_on_device")

        def leave_on_the_host(inputs: Any, device: torch.device) -> Any:
            is_left = device.type != "cpu" and pipeline.model is model
            return inputs if is_left else move(inputs, device)

        overriding.override(pipeline, "_ensure_tensor_on_device", leave_on_the_host)


def _map_in_this_mode(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def in_this_mode(item: Any) -> Any:
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            return function(item)

    with pausable():
        return map_batched(in_this_mode, items)
