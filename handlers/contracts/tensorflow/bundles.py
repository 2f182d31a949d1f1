"""Finds the SavedModels of an archive: NAME/VERSION/saved_model.pb, at any depth."""

from __future__ import annotations

from pathlib import Path

from ....configs import LoadError
from ....sources import layout
from ...planning.archive import Archive

DEFAULT_VARIABLE = "SAGEMAKER_TFS_DEFAULT_MODEL_NAME"


def folders(archive: Archive) -> list[Path]:
    """Return every SavedModel folder, including those that are not in a version folder."""
    return [path.parent for path in layout.files(archive.root) if path.name == "saved_model.pb"]


def find(archive: Archive) -> dict[str, dict[int, Path]]:
    """Return the SavedModel folders by model name and version."""
    found: dict[str, dict[int, Path]] = {}
    homes: dict[str, str] = {}
    for folder in folders(archive):
        *above, version = "model", *archive.stepped_into, *folder.relative_to(archive.root).parts
        if not (version.isascii() and version.isdigit()):
            continue
        name, home = above[-1], "/".join(above[1:]) or "."
        if homes.setdefault(name, home) != home or int(version) in found.get(name, {}):
            raise LoadError(
                f"{homes[name]} and {home}/{version} both hold a model named {name}. Rename one."
            )
        found.setdefault(name, {})[int(version)] = folder
    if not found:
        what = "saved_model.pb lies in no numbered folder" if folders(archive) else "there is none"
        raise LoadError(
            f"No SavedModel bundles were found: {what}. Lay it out as 1/saved_model.pb, with "
            "variables/ beside it. Export a .h5 or .keras file as a SavedModel first."
        )
    return dict(sorted(found.items()))


def default_name(archive: Archive, names: list[str]) -> str | None:
    """Return the default model's name.

    Return None if there are several and none is set: the container's choice then depended on the
    order of its file system.
    """
    name = archive.env.get(DEFAULT_VARIABLE) or (names[0] if len(names) == 1 else None)
    if name not in (*names, None):
        raise LoadError(f"{DEFAULT_VARIABLE} must be one of the archive's: {', '.join(names)}.")
    return name


def no_default(names: list[str]) -> str:
    return (
        f"The archive holds {', '.join(names)}, and none is the default. Set {DEFAULT_VARIABLE} "
        "in `env`, or send tfs-model-name in X-Amzn-SageMaker-Custom-Attributes."
    )
