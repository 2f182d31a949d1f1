from __future__ import annotations

import ast
import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ....configs import LoadError
from ...codecs import arrays, media, tables, text
from ...errors import BadRequest
from ...interface import Handler, Request, Response
from ...planning.detection import outline
from ...worker.placement import LoadInputs
from ..container import entry, guess
from ..container.defaults import Defaults
from ..container.handler import ScriptHandler
from ..container.hooks import Hook
from ..container.own import environ_of
from ..container.partial import Partial
from ..container.process import enter_container
from ..container.variables import is_multi_model

# The packages whose models need 2-D input. "builtins" covers a dict or tuple of models.
_PACKAGES_NEEDING_2D = ("builtins", "catboost", "imblearn", "lightgbm", "sklearn", "xgboost")
_METHODS = ("decision_function", "predict", "predict_log_proba", "predict_proba", "transform")


def load(given: LoadInputs) -> Handler:
    enter_container(given)
    return ScriptHandler(given, SklearnDefaults(given.archive, given.placement))


class FlaskResponse(Partial):
    """What scripts know as `worker.Response`. It needs no Flask."""

    # With slots, setting any other Flask attribute fails instead of being silently ignored.
    __slots__ = ("data", "headers", "mimetype", "status_code")

    def __init__(
        self,
        response: Any = None,
        accept: str | None = None,
        status: int | str = 200,
        headers: Mapping[str, str] | None = None,
        mimetype: str | None = None,
        direct_passthrough: bool = False,
    ) -> None:
        if isinstance(response, (Iterator, io.IOBase)) or _is_chunk_list(response):
            response = b"".join(map(text.as_bytes, response))
        self.data = b"" if response is None else response
        self.status_code = int(status.split()[0] if isinstance(status, str) else status)
        self.headers, self.mimetype = dict(headers or {}), mimetype

    @property
    def content_type(self) -> str:
        stated = [value for name, value in self.headers.items() if name.lower() == "content-type"]
        kind = self.mimetype or next(iter(stated), media.JSON)
        needs_charset = self.mimetype and kind.startswith("text/") and not media.charset(kind)
        return f"{kind}; charset=utf-8" if needs_charset else kind

    def get_data(self, as_text: bool = False) -> str | bytes:
        body = text.as_bytes(self.data)
        return body.decode() if as_text else body


def _is_chunk_list(body: Any) -> bool:
    """Whether `body` is a list of str or of bytes, which Flask sends as chunks and not as JSON."""
    return isinstance(body, list) and {*map(type, body)} in ({str}, {bytes})


class SklearnDefaults(Defaults):
    _wants_rows = True

    @property
    def _multi_model(self) -> bool:
        """In multi-model mode the container ran Multi Model Server, and otherwise Flask."""
        return is_multi_model(self.archive.env)

    @cached_property
    def _flask(self) -> Any:
        """A Flask application, if the script may use Flask's `request` or `jsonify`."""
        script = entry.peek(self.archive)
        if "flask" in outline.imported_through(script) and find_spec("flask"):
            return import_module("flask").Flask("script")
        return None

    def around(self, request: Request) -> AbstractContextManager[Any]:
        return self._flask.request_context(environ_of(request)) if self._flask else nullcontext()

    def input_fn(self, body: text.Body, content_type: str | None) -> Any:
        data = self.decode(body, content_type, float32=True)
        return data.reshape(1, -1) if data.ndim < 2 and self._wants_rows else data

    def predict_fn(self, data: Any, model: Any) -> Any:
        if getattr(model, "n_features_in_", None) == 1 and getattr(data, "shape", ())[:1] == (1,):
            # A model with one feature takes the values as a column.
            data = data.reshape(-1, 1) if isinstance(data, np.ndarray) else data
        try:
            return self._predict(data)
        except ValueError as error:
            # NotFittedError is both a ValueError and an AttributeError, and is not the caller's
            # fault.
            if isinstance(error, AttributeError):
                raise
            message = f"The model cannot take this input: {str(error)[:600]}"
            is_table = isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind == "f"
            if is_table and np.isnan(data[:, -1:]).all():
                message += " The last column is empty. Remove any separator at the end of a line."
            raise BadRequest(message) from None

    def output_fn(self, prediction: Any, accept: str) -> Any:
        chosen = media.choose(accept, arrays.ENCODABLE)
        return encode(prediction, chosen), chosen

    def adopt(self, model: Any, own: Mapping[str, Hook]) -> None:
        # The container left a single row 1-D, except in multi-model mode. rehost makes it 2-D only
        # where an estimator would have rejected it, so none of the container's answers change.
        kind = type(model).__module__
        needs_table = kind.partition(".")[0] in _PACKAGES_NEEDING_2D and kind != "sklearn.isotonic"
        reaches_estimator = "predict_fn" not in self.own or _passes_data_to_estimator(
            entry.peek(self.archive)
        )
        is_batched = self.archive.options.batch.merge or "predict_batch_fn" in own
        self._wants_rows = self._multi_model or is_batched or (needs_table and reaches_estimator)
        if {"predict_fn", "transform_fn"} & own.keys():
            # A script that passes the default input to an estimator was written for this container.
            self.is_guess &= not (needs_table and reaches_estimator)
            return
        if not hasattr(model, "predict"):
            raise LoadError(
                f"model_fn returned a {type(model).__name__}, which has no `predict` for the "
                "default predict_fn to call. Define predict_fn, or for a torch module set "
                "`contract` to pytorch."
            )
        if self.is_guess and "torch" in sys.modules:
            guess.refuse_two_ways_to_predict(model)
        self._predict = self.stacked(model.predict)

    def hook_input(self, request: Request) -> tuple[text.Body, str | None]:
        if self._multi_model:
            return super().hook_input(request)
        kind = request.headers.get("contenttype") or request.content_type or media.JSON
        return text.decode(request.body) if kind in (media.JSON, media.CSV) else request.body, kind

    def unpacked(self, result: Any, accept: str) -> tuple[Any, str | None]:
        body, content_type = super().unpacked(result, accept)
        is_joined = content_type and not self._multi_model and _is_chunk_list(body)
        return FlaskResponse(body).data if is_joined else body, content_type

    def finish(self, result: Any, accept: str, response: Response) -> None:
        if hasattr(result, "status_code") and hasattr(result, "get_data"):
            response.status, response.content_type = result.status_code, result.content_type
            response.headers += [(name, str(value)) for name, value in result.headers.items()]
            if getattr(result, "is_streamed", False):
                response.chunks = result.iter_encoded()
            else:
                response.body = result.get_data()
        elif self._multi_model:
            super().finish(result, accept, response)
        elif isinstance(result, (str, bytes, bytearray)):
            response.body, response.content_type = text.as_bytes(result), "text/html; charset=utf-8"
        else:
            response.body, response.content_type = text.write_json(result).encode(), media.JSON


def _passes_data_to_estimator(script: Path | None) -> bool:
    data, nodes = guess.predict_fn_of(script)
    return any(
        getattr(node.func, "attr", "") in _METHODS and getattr(node.args[0], "id", "") == data
        for node in nodes
        if isinstance(node, ast.Call) and node.args
    )


def encode(value: Any, content_type: str) -> str | bytes:
    """Encode as the generic toolkit does, except that CSV cells are quoted where needed."""
    array = np.atleast_1d(np.asarray(value)) if media.essence(content_type) == media.CSV else None
    if array is None or array.ndim > 2:
        return arrays.encode(value, content_type)
    return tables.write_rows(array[:, None] if array.ndim == 1 else array)
