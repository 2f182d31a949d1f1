from __future__ import annotations

import ctypes
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....sources import layout
from ....sources.workspace.views import Workspace
from ... import acceleration, timing
from ...codecs import media, text
from ...interface import Handler, Request, Response
from ...planning.archive import Archive
from ...worker.placement import LoadInputs
from ..container import hooks
from ..container.process import enter_container
from . import integrity, sdk, unpickling

log = logging.getLogger("rehost")

_MLFLOW_FLAVORS = ("keras", "pytorch", "sklearn", "tensorflow", "xgboost")


def load(given: LoadInputs) -> Handler:
    enter_container(given)
    return BuilderHandler(given.archive, given.workspace)


class BuilderHandler(Handler):
    batching = "not batched: the pickled code may rely on running alone"

    def __init__(self, archive: Archive, workspace: Workspace) -> None:
        _preload(archive.root / "shared_libs")
        content = integrity.verified_pickle(archive)
        built, running = integrity.built_on(archive), integrity.minor(sys.version)
        if built and built != running and integrity.holds_bytecode(content):
            raise integrity.other_bytecode(built, running)
        stored = unpickling.load(content, workspace.fixed_paths.in_text)
        subject, schema = stored if isinstance(stored, tuple) else (None, stored)
        decoder = getattr(schema, "custom_input_translator", None) or schema.input_deserializer
        self._decode = hooks.as_decoder("The schema's deserializer", decoder.deserialize)
        self._encoder = (
            getattr(schema, "custom_output_translator", None) or schema.output_serializer
        )
        self._is_translated = self._encoder is getattr(schema, "custom_output_translator", None)
        self._spec: Any = subject if _is_spec(subject) else None
        # The SDK's script for the XGBoost image, and its older scripts, never call `preprocess` or
        # `postprocess`.
        script = archive.root / "code/inference.py"
        self._calls_processing_hooks = not script.is_file() or b"preprocess" in script.read_bytes()
        if self._spec:
            model = self._spec.load(str(archive.root))
            self._predict: Callable[[Any], Any] = lambda data: self._spec.invoke(data, model=model)
        else:
            model = _bare_model(subject, archive)
            self._predict = model if callable(model) else model.predict
        self._speedup = acceleration.accelerate(model, archive.options)
        if self._speedup.merging:
            self.batched, self.batching = True, self._speedup.merging
        self._serving = type(self._spec or model).__name__

    def handle(self, request: Request) -> Response:
        # The schema fixes both formats, whatever the request's headers say.
        timing.stage("decode")
        data = self._apply_hook(
            "preprocess", self._decode(io.BytesIO(request.body), request.content_type)
        )
        timing.stage("model")
        prediction = self._predict(data)
        timing.stage("encode")
        accept = media.label(request.headers.get("accept") or media.JSON, media.JSON)
        body = self._encoder.serialize(
            self._apply_hook("postprocess", prediction), *([accept] if self._is_translated else [])
        )
        return Response(text.as_bytes(body), accept)

    def describe(self) -> dict[str, Any]:
        return {"hooks": {self._serving: "script"}, **self._speedup.describe()}

    def _apply_hook(self, name: str, value: Any) -> Any:
        hook = self._calls_processing_hooks and getattr(self._spec, name, None)
        result = hook(value) if hook else None
        return value if result is None else result


def _is_spec(subject: Any) -> bool:
    return any(cls.__name__ == "InferenceSpec" for cls in type(subject).__mro__)


def _bare_model(subject: Any, archive: Archive) -> Any:
    if subject is None:
        flavor = archive.env["MLFLOW_MODEL_FLAVOR"]
        loader = importlib.import_module(
            f"mlflow.{flavor if flavor in _MLFLOW_FLAVORS else 'pyfunc'}"
        )
        return loader.load_model(str(archive.root))
    if isinstance(subject, (str, sdk.Framework)):
        module, _, name = archive.env["MODEL_CLASS_NAME"].rpartition(".")
        subject = getattr(importlib.import_module(module), name)()
        subject.load_model(str(archive.root / "code/model.json"))
    elif any(cls.__module__ == "torch.nn.modules.module" for cls in type(subject).__mro__):
        subject.eval()
    return subject


def _preload(folder: Path) -> None:
    """Load native libraries into this process. The SDK copies them into /lib instead."""
    waiting = (
        [path for path in layout.files(folder) if ".so" in path.name] if folder.is_dir() else []
    )
    # The libraries may depend on each other, so retry the failures until none makes progress.
    while waiting:
        failures = {path: error for path in waiting if (error := _load_library(path))}
        if len(failures) == len(waiting):
            for path, error in failures.items():
                log.warning("shared_libs/%s cannot be loaded: %s", path.name, error)
            return
        waiting = list(failures)


def _load_library(path: Path) -> OSError | None:
    try:
        ctypes.CDLL(str(path), os.RTLD_GLOBAL)
    except OSError as error:
        return error
    return None
