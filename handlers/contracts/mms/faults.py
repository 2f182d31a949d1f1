"""Finds the reasons why a handler is certain to fail at load, from the archive's files alone."""

from __future__ import annotations

import ast
import re

from ...planning.archive import Archive
from ...planning.detection import outline
from ..pytorch.files import is_torchscript
from . import manifest

_BASES = {"BaseHandler", "ImageClassifier", "ImageSegmenter", "ObjectDetector", "VisionHandler"}


def of(archive: Archive, point: manifest.EntryPoint) -> list[str]:
    if not point.file:
        return _weights_problems(archive) if point.module.startswith("ts.torch_handler.") else []
    code, script_outline = point.file.read_text(errors="replace"), outline.of(point.file)
    classes = [n for n in outline.parse_or_empty(point.file).body if isinstance(n, ast.ClassDef)]
    if point.function or not re.search(r"\bclass\b", code):
        if outline.may_define(point.file, point.function or "handle"):
            return []
        return [str(manifest.no_service(point.module, point.function, 0))]
    if re.search(r"^\s*handle\s*=|def handle\((?!\s*self)|import\s+\*", code, re.M):
        return []
    serving = [n for n in classes if "handle" in [getattr(each, "name", "") for each in n.body]]
    cannot_serve = not (outline.may_define(point.file, "handle") or any(n.bases for n in classes))
    if "handle" not in script_outline.names and (len(serving) > 1 or cannot_serve):
        return [str(manifest.no_service(point.module, None, len(serving)))]
    bases = {getattr(base, "id", "") for node in classes for base in node.bases} - {"ABC"}
    inherits = bases and bases <= _BASES and "ts" in script_outline.imports
    return (
        _weights_problems(archive)
        if inherits and not re.search(r"initialize\b|_load_", code)
        else []
    )


def _weights_problems(archive: Archive) -> list[str]:
    """Check for the files that BaseHandler's own `initialize` needs."""
    model = manifest.read(archive)["model"]
    for key in ("serializedFile", "modelFile"):
        if model.get(key) and not (archive.root / model[key]).exists():
            return [f"The manifest's {key} {model[key]} is not in the archive. Add that file."]
    weights = model.get("serializedFile", "")
    if model.get("modelFile") or weights.endswith((".onnx", ".so")):
        return []
    if weights.endswith(".pt") and is_torchscript(archive.root / weights):
        return []
    return [
        f"BaseHandler cannot load {weights or 'a model without weights'}. In {manifest.PATH}, "
        "`serializedFile` must be a TorchScript .pt file, or `modelFile` must define the model."
    ]
