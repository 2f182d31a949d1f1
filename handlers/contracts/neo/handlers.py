"""Neo's three ways to serve: a script, the image classifier, and XGBoost."""

from __future__ import annotations

from abc import abstractmethod
from types import ModuleType
from typing import Any

import numpy as np

from ....configs import LoadError
from ... import timing
from ...batching.scheduler import BatchedCall
from ...codecs import libsvm, limits, media, tables, text
from ...errors import BadRequest, RequestError, UnsupportedContentType
from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...worker import usercode
from ...worker.placement import LoadInputs
from ..container import hooks, request_data
from ..container.process import enter_container
from . import RAW_BODY, artifact
from .artifact import HOOKS
from .runtime import CompiledModel

_CLIENT_ERROR = "ClientError:"
_LIBSVM = ("text/libsvm", "text/x-libsvm")
# The container reported every other exception as the caller's fault.
_NOT_CLIENT_ERRORS = (RequestError, MemoryError)
_MAX_TREE_ROWS = 4096


def load(given: LoadInputs) -> Handler:
    archive = given.archive
    enter_container(given)
    model = CompiledModel(archive, given.placement)
    if given.script:
        return ScriptedModel(model, usercode.import_file(given.script), archive)
    if model.kind == "trees":
        return Trees(model, archive)
    return ImageClassifier(model, artifact.image_shape(archive))


class _NeoHandler(Handler):
    batching = "not batched: the model is compiled for one input shape"
    _hooks: dict[str, str]

    def __init__(self, model: CompiledModel) -> None:
        self._model = model

    @abstractmethod
    def _answer(self, request: Request) -> Response: ...

    def handle(self, request: Request) -> Response:
        if not request.content_type:
            raise BadRequest("The request has no Content-Type.")
        timing.stage("decode")
        try:
            return self._answer(request)
        except Exception as error:
            for raised in (error, error.__cause__):
                if str(raised).startswith(_CLIENT_ERROR):
                    raise BadRequest(str(raised)) from raised
            raise

    def describe(self) -> dict[str, Any]:
        return {"hooks": self._hooks, "device": "cuda:0" if self._model.device == "gpu" else "cpu"}

    def error_response(self, error: RequestError, request: Request) -> Response:
        status = 400 if isinstance(error, UnsupportedContentType) else error.status
        prefix = (
            f"{_CLIENT_ERROR} "
            if status < 500 and not error.message.startswith(_CLIENT_ERROR)
            else ""
        )
        body = f"{prefix}{error.message} (request {request.id})"
        return Response(body.encode(errors="replace"), "text/plain; charset=utf-8", status)


class ScriptedModel(_NeoHandler):
    _hooks = dict.fromkeys(HOOKS, "script")

    def __init__(self, model: CompiledModel, script: ModuleType, archive: Archive) -> None:
        super().__init__(model)
        if missing := [name for name in HOOKS if not callable(getattr(script, name, None))]:
            raise LoadError(f"{script.__name__}.py must define {' and '.join(missing)}.")
        self._preprocess = hooks.as_decoder(
            "neo_preprocess", script.neo_preprocess, _NOT_CLIENT_ERRORS
        )
        self._postprocess = script.neo_postprocess
        self._raw = bool(RAW_BODY.of(archive))

    def _answer(self, request: Request) -> Response:
        fields = request_data.parts(request)
        if not fields.keys() & {"data", "body"}:
            raise BadRequest("The form needs a field named data or body.")
        payload = request_data.decoded(*(fields.get("data") or fields["body"]), self._raw)
        inputs = self._preprocess(payload, request.content_type)
        timing.stage("model")
        outputs = self._model.run(inputs)
        timing.stage("encode")
        result = self._postprocess(outputs[0] if len(outputs) == 1 else outputs)
        if not (
            isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[1], str)
        ):
            raise RequestError("neo_postprocess must return (body, content_type).")
        return Response(text.as_bytes(result[0]), result[1])


class ImageClassifier(_NeoHandler):
    _hooks = {"image classification": "default"}

    def __init__(self, model: CompiledModel, shape: tuple[int, int, int]) -> None:
        super().__init__(model)
        if len(model.input_names) != 1:
            raise LoadError(
                f"An image classifier has one input, and this model has {model.input_names}. "
                "Restore the weights that its .params file lacks, or give it a script."
            )
        self._shape = shape

    def _answer(self, request: Request) -> Response:
        from ...codecs import images

        media.require(request.content_type, ("image/jpeg", "image/png", "application/x-image"))
        channels, height, width = self._shape
        image = images.decode(request.body, "RGB" if channels == 3 else "L").resize((width, height))
        pixels = np.asarray(image, np.float32).reshape(1, height, width, channels)
        timing.stage("model")
        scores = self._model.run(pixels.transpose(0, 3, 1, 2))[0]
        timing.stage("encode")
        return Response(text.write_json(scores.squeeze()).encode(), media.JSON)


class Trees(_NeoHandler):
    _hooks = {"XGBoost": "default"}
    batched = True

    def __init__(self, model: CompiledModel, archive: Archive) -> None:
        super().__init__(model)
        self._batched = BatchedCall(self._predict, archive.options.batch.max_size or _MAX_TREE_ROWS)
        self.batching = f"batched: up to {self._batched.max_rows} rows share a call"

    def _answer(self, request: Request) -> Response:
        if media.require(request.content_type, (media.CSV, *_LIBSVM)) == media.CSV:
            table = tables.read_numbers(request.body, request.content_type, ";\t ")
            rows = np.array(table, np.float32)
        else:
            rows = _read_libsvm(request)
        timing.stage("model")
        scores = self._batched(rows, key=rows.shape[1], rows=len(rows))
        timing.stage("encode")
        lines = scores.T if scores.shape[1] == 1 else scores
        return Response(tables.write_array(lines, "%.18e").encode(), media.CSV)

    def _predict(self, requests: list[np.ndarray]) -> list[np.ndarray]:
        rows = np.concatenate(requests)
        scores = self._model.run(rows)[0].reshape(len(rows), -1)
        return np.split(scores, np.cumsum([len(each) for each in requests])[:-1])


def _read_libsvm(request: Request) -> np.ndarray:
    lines = libsvm.lines(request.body, request.content_type)
    rows, columns, values = libsvm.entries(lines)
    libsvm.require_pairs(columns)
    shape = len(lines), max(columns) + 1
    limits.require(4 * shape[0] * shape[1], limits.MAX_BYTES, "bytes")
    dense = np.full(shape, np.nan, np.float32)
    dense[rows, columns] = 0
    np.add.at(dense, (rows, columns), values)  # The container summed repeated indices.
    return dense
