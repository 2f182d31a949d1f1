"""Default hooks for a Module and for a Gluon block."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import mxnet
import numpy as np

from ....configs import ConfigError, LoadError
from ...batching.scheduler import BatchedCall
from ...codecs import arrays, media, tables, text
from ...errors import BadRequest
from ..container.defaults import Defaults
from ..container.hooks import Hook
from ..container.variables import whole_number
from . import rowwise
from .checkpoint import read_shapes, require_checkpoint

mx: Any = mxnet

_BATCH_SIZE = "SAGEMAKER_DEFAULT_MODEL_FIRST_DIMENSION_SIZE"
_MAX_ROWS = 64


class MxnetDefaults(Defaults):
    _model: Any = None
    _is_module = False
    _batched: BatchedCall[np.ndarray, Any] | None = None
    _iterates = _is_on_cpu = False

    def model_fn(self, model_dir: str) -> Any:
        require_checkpoint(self.archive)
        if not (size := whole_number(self.archive.env, _BATCH_SIZE, 1)):
            raise ConfigError(f"args.env.{_BATCH_SIZE} must be at least 1.")
        shapes = read_shapes(f"{model_dir}/model-shapes.json", size)
        symbol, weights, states = mx.model.load_checkpoint(f"{model_dir}/model", 0)
        names, stored = [name for name, _ in shapes], {**weights, **states}
        module = mx.mod.Module(symbol, data_names=names, label_names=None, context=mx.cpu())
        module.bind([(name, tuple(shape)) for name, shape in shapes], for_training=False)
        # Label variables have no stored values.
        module.set_params(stored, stored, allow_missing=True, allow_extra=True)
        self._is_on_cpu = True
        return module

    def adopt(self, model: Any, own: Mapping[str, Hook]) -> None:
        self._model, self._is_module = model, isinstance(model, mx.module.BaseModule)
        if "transform_fn" in own:
            return
        if not (self._is_module or isinstance(model, mx.gluon.Block) or "predict_fn" in own):
            raise LoadError(
                f"model_fn returned a {type(model).__name__}, which is no Module or Gluon "
                "Block. Define predict_fn or transform_fn."
            )
        if not self._is_module or "input_fn" in own:
            return
        if len(model.data_names) > 1:
            raise LoadError(
                f"The model has the inputs {model.data_names}. Define input_fn or transform_fn."
            )
        # A Module rebinds itself to each new input shape, so remember the declared shape.
        self._input_shape: tuple[int, ...] = tuple(model.data_shapes[0].shape)
        self._iterates = "predict_fn" in own
        if not self._iterates and rowwise.holds_for(model, self._input_shape):
            self._batched = BatchedCall(
                self._forward, self.archive.options.batch.max_size or _MAX_ROWS
            )
            self.batching = f"batched: up to {self._batched.max_rows} rows share a forward pass"

    def describe(self) -> dict[str, Any]:
        return {"device": "cpu"} if self._is_on_cpu else {}

    def hook_arguments(self, name: str, hook: Hook) -> Hook:
        if name != "input_fn" or "model" not in list(inspect.signature(hook).parameters)[2:]:
            return hook
        wants_context = "context" in inspect.signature(hook).parameters

        def input_fn(body: Any, content_type: Any, context: Any) -> Any:
            return hook(
                body,
                content_type,
                model=self._model,
                **({"context": context} if wants_context else {}),
            )

        return input_fn

    def input_fn(self, body: text.Body, content_type: str | None) -> Any:
        if media.require(content_type, self._types) == media.CSV:
            array = self._read_csv(body, content_type)
        else:
            array = arrays.decode(body, content_type, numeric=True)
        if not array.size or not array.ndim or array.dtype.kind not in "biuf":
            raise BadRequest("The body must hold at least one row of numbers.")
        array = array.astype(np.float32)
        if not self._is_module:
            return mx.nd.array(array)
        return array if self._batched else self._iterator(array)

    def predict_fn(self, data: Any, model: Any) -> Any:
        if self._batched:
            return self._batched(data, key=data.shape[1:], rows=len(data))
        return _computed(lambda: model.predict(data) if self._is_module else model(data))

    def output_fn(self, prediction: Any, accept: str) -> Any:
        several = isinstance(prediction, (list, tuple)) and any(
            hasattr(p, "asnumpy") for p in prediction
        )
        chosen = media.choose(accept, (media.JSON,) if several else self._types)
        values = text.plain(prediction) if hasattr(prediction, "asnumpy") else prediction
        return arrays.encode(values, chosen), chosen

    @property
    def _types(self) -> tuple[str, ...]:
        return (media.JSON, media.CSV, media.NPY) if self._is_module else (media.JSON, media.NPY)

    def _read_csv(self, body: text.Body, content_type: str | None) -> np.ndarray:
        """Read CSV values into rows of the model's input shape, ignoring line breaks."""
        values = [
            v for row in tables.rows(body, content_type) for v in tables.numbers(row, missing=False)
        ]
        width = math.prod(self._input_shape[1:])
        if len(values) % width:
            raise BadRequest(
                f"The CSV has {len(values)} values, and the model takes {width} a row."
            )
        return np.reshape(values, (-1, *self._input_shape[1:]))

    def _iterator(self, rows: np.ndarray) -> Any:
        # NDArrayIter pads by wrapping around only once, which is not enough for less than half a
        # batch.
        size, count = self._input_shape[0], len(rows)
        name = self._model.data_names[0]
        if count >= size:
            return mx.io.NDArrayIter(rows, batch_size=size, data_name=name, last_batch_handle="pad")
        padded = np.resize(rows, (size, *rows.shape[1:]))
        iterator = mx.io.NDArrayIter(padded, batch_size=size, data_name=name)
        iterator.getpad = lambda: size - count
        return iterator

    def _forward(self, requests: list[np.ndarray]) -> list[Any]:
        rows = np.concatenate(requests)
        limit = self._batched.max_rows if self._batched else _MAX_ROWS
        passes = [
            _computed(lambda at=at: rowwise.forward(self._model, rows[at : at + limit]))
            for at in range(0, len(rows), limit)
        ]
        ends = np.cumsum([len(request) for request in requests])[:-1]
        outputs = [np.split(np.concatenate(pieces), ends) for pieces in zip(*passes)]
        answers = [[mx.nd.array(a, dtype=a.dtype) for a in each] for each in zip(*outputs)]
        return [each[0] if len(each) == 1 else each for each in answers]


def _computed(call: Callable[[], Any]) -> Any:
    """Run `call` and wait for it.

    MXNet is lazy, so an error could otherwise hit a later request.
    """
    try:
        result = call()
        mx.nd.waitall()
        return result
    except (mx.MXNetError, RuntimeError, AssertionError, ValueError) as error:
        found = re.search(r".*(shape|dimension|ndim).*", str(error), re.IGNORECASE)
        if not found:
            raise
        raise BadRequest(f"The input's shape does not fit the model: {found[0][:300]}") from None
