"""Reads a .mar's manifest, and finds the handler in a .mar or a plain folder."""

from __future__ import annotations

import ast
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ....configs import LoadError
from ....sources.compat import removesuffix
from ...planning.archive import Archive
from ...planning.detection import outline
from ..container import entry

PATH = "MAR-INF/MANIFEST.json"
_BUILT_IN = (
    "base_handler",
    "image_classifier",
    "image_segmenter",
    "object_detector",
    "text_classifier",
)


@dataclass(frozen=True)
class EntryPoint:
    module: str
    file: Path | None  # None for a module of an installed package
    function: str | None = None


def read(archive: Archive) -> dict[str, Any]:
    if not (archive.root / PATH).is_file():
        # BaseHandler finds its weights through the manifest, so make one up.
        weights = archive.with_suffix(".pt", ".onnx")
        return {"model": {"serializedFile": weights[0].name} if len(weights) == 1 else {}}
    try:
        found = json.loads((archive.root / PATH).read_bytes())
        return {**found, "model": dict(found["model"])}
    except (ValueError, KeyError, TypeError) as error:
        raise LoadError(f'{PATH} must be JSON with a "model" object: {error!r}') from None


def yaml_config(archive: Archive) -> dict[str, Any]:
    if not (name := read(archive)["model"].get("configFile")):
        return {}
    try:
        return dict(yaml.safe_load((archive.root / Path(name).name).read_bytes()) or {})
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise LoadError(f"The manifest's configFile {name} cannot be read: {error}") from None


def defines_handle(path: Path) -> bool:
    script_outline = outline.of(path)
    if {*entry.HOOKS, "neo_preprocess"} & script_outline.names:
        return False
    if any(map(_takes_no_context, outline.parse_or_empty(path).body)):
        return False
    inherits = script_outline.classes and {"ts", "mms"} & script_outline.imports
    return bool(
        "handle" in script_outline.names
        or {"handle", "initialize"} <= script_outline.methods
        or inherits
    )


def _takes_no_context(node: ast.AST) -> bool:
    """A `handle` with one parameter is written for another server."""
    if not (isinstance(node, ast.FunctionDef) and node.name == "handle"):
        return False
    return len(node.args.args) == 1 and not (node.args.vararg or node.decorator_list)


def candidates(archive: Archive) -> list[Path]:
    if script := entry.peek(archive):
        return [script]
    base = archive.script or archive.root
    files = [*sorted(base.glob("[!.]*.py")), *sorted(base.glob("code/[!.]*.py"))]
    return [path for path in files if defines_handle(path)]


def entry_point(archive: Archive) -> EntryPoint:
    if archive.script and archive.script.is_file():
        return EntryPoint(archive.script.stem, archive.script)
    if name := archive.env.get("SAGEMAKER_HANDLER") or read(archive)["model"].get("handler"):
        return _named(name, archive)
    found = candidates(archive)
    if len(found) != 1:
        raise LoadError(
            f"One file must have handle(data, context), and {len(found)} do "
            f"({', '.join(path.name for path in found) or 'looked at the top and in code/'}). "
            "Name it in `env` as SAGEMAKER_HANDLER: module[:function]."
        )
    return EntryPoint(found[0].stem, found[0])


def no_service(module: str, function: str | None, classes: int) -> LoadError:
    if function:
        return LoadError(f"{module} must define the function {function}(data, context).")
    return LoadError(
        f"{module} must define the function handle(data, context), or exactly one class with a "
        f"handle method; it has {classes}."
    )


def _named(name: str, archive: Archive) -> EntryPoint:
    module, _, function = name.partition(":")
    module = removesuffix(Path(module).name, ".py")
    base = archive.script or archive.root
    for folder in (base, base / "code"):
        if (file := folder / f"{module.replace('.', '/')}.py").is_file():
            return EntryPoint(module, file, function or None)
    if module in _BUILT_IN:
        return EntryPoint(f"ts.torch_handler.{module}", None)
    if "." in module:
        return EntryPoint(module, None, function or None)
    raise LoadError(
        f"The handler {name!r} was not found: there is no {module}.py at the top or in code/."
    )
