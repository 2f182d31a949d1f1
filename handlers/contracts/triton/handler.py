"""Serves a repository's models on /invocations and on the /v2 routes."""

from __future__ import annotations

import copy
import json
import logging
import re
import sys
import threading
import zlib
from dataclasses import replace
from importlib import import_module
from typing import Any

from ....sources import layout
from ... import description, timing
from ...codecs import limits, media
from ...errors import BadRequest, ModelNotFound, RequestError, UnsupportedContentType, reason
from ...interface import CALLED_AS, INFERENCE_SERVER, Handler, Request, Response
from ...worker.placement import LoadInputs
from ..container.variables import is_multi_model
from . import config as configs
from . import messages, scopes, tensors
from .models import Model, Source
from .variables import DEFAULT_MODEL, INFERENCE_TYPES, Settings

log = logging.getLogger("rehost")

# A backend is imported only when a model needs it. The key "" is for ensembles, which have none.
_BACKENDS = {
    "": ("ensembles", "Ensemble"),
    "onnxruntime": ("onnx_backend", "OnnxModel"),
    "python": ("python_backend", "PythonModel"),
    "pytorch": ("pytorch_backend", "TorchScriptModel"),
}
_SERVER_PATHS = ("/v2", "/v2/health/live", "/v2/health/ready")
_MODEL_PATH = re.compile(
    rf"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(ready|config|{'|'.join(INFERENCE_TYPES)}))?"
)
_BINARY_TYPE = "application/vnd.sagemaker-triton.binary+json;json-header-size="
_JSON_SIZE = "Inference-Header-Content-Length"
_TARGET_MODEL = "x-amzn-sagemaker-target-model"
_SMALL_GRAPH = 1 << 20  # bytes


def load(given: LoadInputs) -> Handler:
    return TritonHandler(given)


class TritonHandler(Handler):
    def __init__(self, given: LoadInputs) -> None:
        self._given, self._entries = given, given.parsed["models"]
        self.settings, self.batch = (
            Settings(**given.parsed["settings"]),
            given.archive.options.batch,
        )
        self.import_path = list(sys.path)
        self._refused: dict[str, str] = dict(given.parsed["refused"])
        self._loaded: dict[str, dict[int, Model]] = {}
        self._loading = threading.RLock()
        self._is_serving, self._is_multi_model = False, is_multi_model(given.archive.env)
        for name in given.parsed["at_start"]:
            self._versions(name)
        self._is_serving = True
        self._choose_batching()

    def model(self, name: str, version: int = -1) -> Model:
        """Return a version of a model, the latest by default. Load the model first if necessary."""
        versions = self._versions(name)
        if not versions:
            raise BadRequest(f"The model {name} is called while it is loading.")
        if version != -1 and version not in versions:
            known = ", ".join(map(str, versions))
            raise ModelNotFound(f"The model {name} has no version {version} loaded, only {known}.")
        return versions[max(versions) if version == -1 else version]

    def serves(self, method: str, path: str) -> bool:
        if found := _MODEL_PATH.fullmatch(path):
            return method == ("POST" if found[3] in INFERENCE_TYPES else "GET")
        return method == "GET" if path in _SERVER_PATHS else super().serves(method, path)

    def handle(self, request: Request) -> Response:
        if not request.path:
            if not (name := self.settings.default_model):
                raise BadRequest(
                    f"This repository has no default model. Set {DEFAULT_MODEL} in `env`, or call "
                    "/v2/models/NAME/infer."
                )
            reply_name = request.headers.get(_TARGET_MODEL, name) if self._is_multi_model else name
            return self._answer(self.model(name), reply_name, self.settings.inference_type, request)
        if not (found := _MODEL_PATH.fullmatch(request.path)):
            return _json(INFERENCE_SERVER) if request.path == "/v2" else Response()
        name, version, action = found.groups()
        try:
            model = self._named(name, version, request)
        except ModelNotFound as error:
            raise (BadRequest(error.message) if action == "ready" else error) from None
        if action in INFERENCE_TYPES:
            return self._answer(model, model.name, action, request)
        if action != "ready":
            return _json(model.config if action else self._metadata(model))
        if not model.is_ready():
            raise BadRequest(f"The model {model.name} is not ready.")
        return Response()

    def error_response(self, error: RequestError, request: Request) -> Response:
        # On a multi-model endpoint, most errors become a 400, because SageMaker would read a 404 or
        # a 500 as the container's own failure.
        is_hidden = self._is_multi_model and error.status not in (413, 507)
        return replace(_json({"error": error.message}), status=400 if is_hidden else error.status)

    def describe(self) -> dict[str, Any]:
        return {
            "tritonModels": {name: list(versions) for name, versions in self._loaded.items()},
            "defaultModel": self.settings.default_model or None,
        }

    def close(self) -> None:
        for model in self._all_loaded():
            try:
                model.close()
            except Exception:
                log.exception("The model %s failed in finalize.", model.name)
        scopes.leave_all()

    def _all_loaded(self) -> list[Model]:
        return [model for versions in self._loaded.values() for model in versions.values()]

    def _versions(self, name: str) -> dict[int, Model]:
        if loaded := self._loaded.get(name):
            return loaded
        with self._loading:
            if name in self._refused:
                raise BadRequest(self._refused[name])
            if name not in self._entries:
                known = ", ".join(self._entries)
                raise ModelNotFound(f"The repository has no model {name[:200]!r}, only {known}.")
            if name not in self._loaded:
                # Mark the model as loading, in case its script asks for it.
                self._loaded[name] = {}
                try:
                    with configs.naming(name):
                        files = self._entries[name]["files"]
                        self._loaded[name] = {int(each): self._load(name, each) for each in files}
                except Exception as error:
                    del self._loaded[name]
                    if not self._is_serving:
                        raise
                    log.exception("The model %s failed to load.", name)
                    self._refused[name] = f"{name} failed to load. {reason(error)}"
                    raise BadRequest(self._refused[name]) from None
                description.changed()
            return self._loaded[name]

    def _load(self, name: str, version: str) -> Model:
        entry, archive, placement = self._entries[name], self._given.archive, self._given.placement
        config = copy.deepcopy(entry["config"])
        for group in config["instance_group"]:
            if not placement.gpu or group["kind"] == "KIND_CPU":
                group.update(kind="KIND_CPU", gpus=[])
            elif group["kind"] != "KIND_MODEL":
                group.update(kind="KIND_GPU", gpus=[0])
        if all(group["kind"] == "KIND_CPU" for group in config["instance_group"]):
            placement = replace(placement, gpus=0)
        folder, file = archive.located(entry["folder"]), archive.located(entry["files"][version])
        assert folder and file
        module, kind = _BACKENDS[config["backend"]]
        source = Source(config, int(version), archive.root, folder, file, placement, self)
        return getattr(import_module(f".{module}", __package__), kind)(source)

    def _choose_batching(self) -> None:
        models = [each for each in self._all_loaded() if each.config["backend"]]
        rows = {
            name: entry["config"]["max_batch_size"]
            for name, entry in self._entries.items()
            if configs.joins_requests(entry["config"])
        }
        rows.update({each.name: each.max_joined_rows for each in models})
        joining = [f"{count} rows of {name}" for name, count in rows.items() if count > 1]
        self.batched = bool(joining) and self.batch.max_size != 1
        notes = [
            f"{each.name} runs alone, as {each.why_alone}" for each in models if each.why_alone
        ]
        if self.batched:
            notes.insert(0, f"dynamic_batching: up to {', '.join(joining)} share a call")
        elif self.batch.max_size == 1:
            notes = ["not batched: batch.max_size is 1"]
        none = "not batched: no model has dynamic_batching and a max_batch_size above 1"
        self.batching = "; ".join(notes) or none
        self.is_tabular = (
            self.batched and len(self._entries) == 1 and all(map(_is_small_graph, models))
        )

    def _named(self, name: str, version: str | None, request: Request) -> Model:
        aliases = (self._given.placement.name, request.headers.get(CALLED_AS))
        if name in aliases and name not in self._entries and name not in self._refused:
            name = self.settings.default_model or name
        if version is not None and not re.fullmatch("[0-9]{1,18}", version):
            raise BadRequest(f"A version is a whole number, not {version[:200]!r}.")
        return self.model(name, int(version or -1))

    def _metadata(self, model: Model) -> dict[str, Any]:
        def described(tensor: configs.Tensor) -> dict[str, Any]:
            return {
                "name": tensor["name"],
                "datatype": tensors.datatype_of(tensor["data_type"]),
                "shape": configs.full_shape(model.config, tensor["dims"]),
            }

        return {
            "name": model.name,
            "versions": list(map(str, self._loaded[model.name])),
            "platform": model.config["platform"] or model.config["backend"],
            "inputs": list(map(described, model.config["input"])),
            "outputs": list(map(described, model.config["output"])),
        }

    def _answer(self, model: Model, name: str, action: str, request: Request) -> Response:
        timing.stage("decode")
        body = self._decompressed(request) if request.path else request.body
        if action == "infer":
            call, form = messages.read_infer(model, body, _json_size(request, len(body)))
        else:
            call, form = messages.read_generate(model, body), None
        timing.stage("model")
        result = model.infer(call)
        timing.stage("encode")
        if form is None:
            reply = messages.write_generate(model, name, call, result)
            if action == "generate":
                return Response(reply, media.JSON)
            return Response(b"data: %b\n\n" % reply, "text/event-stream; charset=utf-8")
        reply, size = messages.write_infer(model, name, call, result, form)
        if size is None:
            return Response(reply, media.JSON)
        # Send the size header on /invocations too, since a /v2 client may be calling, as on a
        # multi-model endpoint.
        kind = "application/octet-stream" if request.path else f"{_BINARY_TYPE}{size}"
        return Response(reply, kind, headers=[(_JSON_SIZE, str(size))])

    def _decompressed(self, request: Request) -> bytes:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding == "identity":
            return request.body
        if encoding not in ("gzip", "deflate"):
            raise UnsupportedContentType("Content-Encoding must be gzip or deflate.")
        limit = int(self._given.archive.options.max_body_mb * 2**20)
        reader = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32 detects gzip or zlib from the header.
        try:
            body = reader.decompress(request.body, limit + 1)
        except zlib.error:
            body = b""
        limits.require(len(body), limit, "bytes")
        if not reader.eof:
            raise BadRequest(f"The body is not compressed with {encoding}, or is cut short.")
        return body


def _json_size(request: Request, limit: int) -> int | None:
    """Return the length of the JSON that precedes a body's binary data, if it is given.

    SageMaker drops Triton's header for this, so /invocations also takes it from the Content-Type.
    """
    given, kind = request.headers.get(_JSON_SIZE.lower()), request.content_type or ""
    if not request.path and kind.startswith(_BINARY_TYPE):
        given = kind[len(_BINARY_TYPE) :].partition(";")[0]
    if given is None:
        return None
    if not re.fullmatch("[0-9]{1,18}", given.strip()) or int(given) > limit:
        raise BadRequest(f"The size of the body's JSON must be a number from 0 to {limit}.")
    return int(given)


def _is_small_graph(model: Model) -> bool:
    # An ONNX model may keep its weights in separate files.
    files = layout.files(model.source.file.parent)
    sizes = (file.stat().st_size for file in files)
    return model.config["backend"] != "python" and sum(sizes) < _SMALL_GRAPH


def _json(value: Any) -> Response:
    return Response(json.dumps(value, separators=(",", ":")).encode(), media.JSON)
