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
    """Return the project's Cortex YAML files, judged by their content.

    The name is not enough: other products also use cortex.yaml, and projects use other names.
    """
    candidates = [
        path for path in archive.with_suffix(".yaml", ".yml") if path.stat().st_size < 1 << 20
    ]
    found = [path for path in candidates if cortex.api_names(path, _is_surely_cortex(path))]
    return [path for path in found if path.name.lower() in _USUAL_NAMES][:1] or found


def _is_surely_cortex(path: Path) -> bool:
    """Whether the file is clearly Cortex's, so that an error in it is reported, not skipped."""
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
