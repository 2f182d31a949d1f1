"""Detects, before loading, imports of toolkit modules for which rehost has no stand-in."""

from __future__ import annotations

import ast
from collections.abc import Collection
from pathlib import Path

from ...planning.detection import outline


def problems(script: Path | None, package: str, offered: Collection[str]) -> list[str]:
    if not script or (script.parent / package).is_dir():  # The model's own copy is used.
        return []
    body = outline.parse_or_empty(script).body
    at_top = [node for node in body if isinstance(node, (ast.Import, ast.ImportFrom))]
    names = (name.split(".") for name in outline.imported_modules(ast.Module(list(at_top), [])))
    lacking = {name[1] for name in names if name[0] == package and name[1:]} - {*offered, "*"}
    return [f"rehost does not support {package}.{name}. Remove its import." for name in lacking]
