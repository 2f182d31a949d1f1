"""Finds a project's YAML file, and the API in it."""

from __future__ import annotations

import re
from pathlib import Path

from ....configs import LoadError, cortex
from ...planning.archive import Archive
from . import API, RELEASE

_USUAL_NAMES = ("cortex.yaml", "cortex.yml", "model-server-config.yaml", "nucleus.yaml")


def api_of(archive: Archive) -> cortex.Api:
    return cortex.read(yaml_file(archive), API.of(archive), RELEASE.of(archive))


def yaml_files(archive: Archive) -> list[Path]:
    """Other products use the usual name too, and projects use other names, so content decides."""
    candidates = [
        path for path in archive.with_suffix(".yaml", ".yml") if path.stat().st_size < 1 << 20
    ]
    found = [path for path in candidates if cortex.api_names(path, _is_surely_cortex(path))]
    return [path for path in found if path.name.lower() in _USUAL_NAMES][:1] or found


def _is_surely_cortex(path: Path) -> bool:
    """So that a mistake in it is reported, and the file is not passed over."""
    return path.name.lower() in _USUAL_NAMES and bool(
        re.search(rb"predictor:|handler:|kind:", path.read_bytes())
    )


def yaml_file(archive: Archive) -> Path:
    if archive.named_file:
        return archive.root / archive.named_file
    found = yaml_files(archive) or [archive.root / _USUAL_NAMES[0]]
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise LoadError(f"The project has several API files ({names}). Name one as `source`.")
    return found[0]
