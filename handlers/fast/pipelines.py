"""Lets the rows of one pipeline call share forward passes, as the calls of several requests do."""

from collections.abc import Mapping
from typing import Any

from transformers.pipelines.base import ChunkPipeline

from ..joining import map_together

Parameters = Mapping[str, Any]


def join_rows(pipeline: Any) -> None:
    # A script's own pipeline may keep state on itself between its steps.
    if not type(pipeline).__module__.startswith(("transformers.", "rehost.")):
        return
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
                outputs: Any = map_together(forward, list(prepared))
                return pipeline.postprocess(outputs, **post)
            return pipeline.postprocess(forward(prepared), **post)

        return map_together(answer, inputs)

    pipeline.get_iterator = get_iterator
