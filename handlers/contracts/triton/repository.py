"""Finds the models of an archive, with their configs and versions. This runs in the server."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ....configs import LoadError
from ....sources import layout
from ...planning.archive import Archive
from ...planning.detection import outline
from . import config as configs
from . import schema
from .config import Config
from .variables import Settings

CONFIG = "config.pbtxt"
SCRIPT_CLASS = "TritonPythonModel"

# Each row is a backend, its platform and its default file name, in the order that Triton tries
# them.
_BACKENDS = [
    ("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    ("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    ("tensorrt", "tensorrt_plan", "model.plan"),
    ("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    ("openvino", "", "model.xml"),
    ("pytorch", "pytorch_libtorch", "model.pt"),
    ("torch_aoti", "torch_aoti", "model.pt2"),
    ("python", "", "model.py"),
]
_SERVED = ("onnxruntime", "pytorch", "python")
_IN_PYTHON = "Load the model from a model.py with the python backend"
_REFUSED = {
    "tensorrt": ("TensorRT", "Serve the ONNX or TorchScript model that the plan was built from"),
    "tensorflow": ("TensorFlow", "Serve its SavedModel with `contract: tensorflow`"),
    "fil": ("FIL", "Serve its file with `contract: xgboost`, or from a model.py"),
    "dali": ("DALI", "Write its pipeline as a model.py for the python backend"),
}


@dataclass
class Entry:
    """One model of the repository."""

    config: Config
    folder: Path
    files: dict[int, Path]  # by version; for an ensemble, the version folders

    @property
    def backend(self) -> str:
        return self.config["backend"]


def folders(archive: Archive) -> dict[str, Path]:
    """Return the model folders by name.

    If the archive holds a single model, its root may be that model's folder, or a folder inside it.
    """
    root, steps = archive.root, archive.stepped_into
    own = archive.origin.name if archive.origin else "model"
    if _is_model(root):
        return {steps[-1] if steps else own: root}
    below = {path.name: path for path in layout.entries(root) if _is_model(path)}
    inside = [index for index, step in enumerate(steps) if _is_version(step)]
    if below or not inside:
        return below
    return {steps[inside[-1] - 1] if inside[-1] else own: root.parents[len(steps) - inside[-1] - 1]}


def path_inside(archive: Archive) -> str | None:
    """Return the archive's root relative to its only model's folder, or None for a repository."""
    folder = next(iter(folders(archive).values()))
    return None if folder.parent == archive.root else os.path.relpath(archive.root, folder)


def sign(folder: Path) -> Path | None:
    """Return a file that identifies a folder without config.pbtxt as a Triton model."""
    for version in _versions(folder).values():
        for name in ("model.onnx", "model.plan"):
            if (version / name).exists():
                return version / name
        if (script := version / "model.py").is_file() and SCRIPT_CLASS in outline.of(
            script
        ).classes:
            return script
    return None


def read_config(folder: Path, name: str, settings: Settings) -> Config:
    paths = [folder / "configs" / f"{settings.config_name}.pbtxt", folder / CONFIG]
    path = next(filter(Path.is_file, paths), None)
    return schema.parse(path.read_text("utf-8-sig", errors="replace") if path else "", name)


def read(folder: Path, config: Config, settings: Settings) -> Entry:
    """Read a model. Raises `LoadError` for any problem that can be found without running it."""
    versions = _versions(folder)
    if "ensemble" in (config["platform"], config["backend"]) or configs.steps(config):
        config["platform"], config["backend"] = "ensemble", ""
        if not configs.steps(config):
            raise LoadError("An ensemble needs a step in ensemble_scheduling.")
        configs.ordered_steps(config)
        # An ensemble's version folder is empty, so S3 and git drop it.
        versions = versions or {1: folder}
    else:
        _choose_backend(config, versions)
    configs.refuse_unsupported(config)
    completes = settings.completes_configs
    configs.check_tensors(config, may_grow=completes and config["backend"] == "python")
    completes_itself = config["backend"] == "python" or (
        completes and config["backend"] == "onnxruntime"
    )
    if not (completes_itself or configs.is_complete(config)):
        raise LoadError("It needs a config.pbtxt that lists its inputs and outputs.")
    for output in config["output"]:
        if (labels := output["label_filename"]) and not _is_within(folder / labels, folder):
            raise LoadError(f"The label_filename {labels} is not in the model's folder.")
    chosen = _chosen(config["version_policy"], versions)
    if not config["backend"]:
        return Entry(config, folder, chosen)
    return Entry(config, folder, {key: _file(config, each) for key, each in chosen.items()})


def check_members(ensemble: Entry, entries: Mapping[str, Entry]) -> None:
    for step in configs.steps(ensemble.config):
        member, version = entries[step["model_name"]], step["model_version"]
        if version != -1 and version not in member.files:
            raise LoadError(
                f"A step names version {version} of {step['model_name']}, which is not loaded. "
                "Set `model_version: -1` for the latest, or change that model's version_policy."
            )
        if configs.is_complete(member.config) and not _completes_config(member):
            configs.check_step(step, member.config)


def _completes_config(entry: Entry) -> bool:
    scripts = entry.files.values() if entry.backend == "python" else ()
    return any(b"auto_complete_config" in script.read_bytes() for script in scripts)


def _is_version(name: str) -> bool:
    return bool(re.fullmatch("0|[1-9][0-9]{0,17}", name))


def _versions(folder: Path) -> dict[int, Path]:
    found = [path for path in layout.entries(folder) if _is_version(path.name) and path.is_dir()]
    return dict(sorted((int(path.name), path) for path in found))


def _is_model(folder: Path) -> bool:
    if (folder / CONFIG).is_file():
        return True
    # A numbered folder with its own config.pbtxt is a model named by a number, not a version.
    versions = _versions(folder).values() if folder.is_dir() else ()
    return any(not (version / CONFIG).is_file() for version in versions)


def _is_within(path: Path, folder: Path) -> bool:
    return path.exists() and folder in Path(os.path.normpath(path)).parents


def _choose_backend(config: Config, versions: Mapping[int, Path]) -> None:
    named, platform, file = config["backend"], config["platform"], config["default_model_filename"]
    if named and platform != "torch_aoti":
        fitting = [row for row in _BACKENDS if row[0] == named]
    elif platform or file:
        fitting = [row for row in _BACKENDS if (row[1] == platform if platform else row[2] == file)]
    else:
        fitting = [r for r in _BACKENDS if any((v / r[2]).exists() for v in versions.values())]
    if not (fitting or named or platform):
        raise LoadError("Set `backend` in config.pbtxt, since no file of a version shows it.")
    backend, default_platform, default_file = fitting[0] if fitting else (named or platform, "", "")
    if backend not in _SERVED:
        title, advice = _REFUSED.get(backend, (backend, _IN_PYTHON))
        raise LoadError(
            f"rehost does not run Triton's {title} backend. {advice}; or {configs.REAL_TRITON}."
        )
    config["backend"], config["platform"] = backend, platform or default_platform
    config["default_model_filename"] = file or default_file


def _chosen(policy: Config, versions: Mapping[int, Path]) -> dict[int, Path]:
    numbers = list(versions)
    if "latest" in policy:
        numbers = numbers[::-1][: policy["latest"]["num_versions"]]
    elif "specific" in policy:
        numbers = policy["specific"]["versions"]
    if lacking := sorted({*numbers} - versions.keys()):
        raise LoadError(f"version_policy names version {lacking[0]}, which has no folder.")
    if not numbers:
        raise LoadError("It has no version to load. Put its file in a folder named 1.")
    return {number: versions[number] for number in sorted(numbers)}


def _file(config: Config, version: Path) -> Path:
    file = version / config["default_model_filename"]
    if config["backend"] == "onnxruntime" and file.is_dir():
        file /= "model.onnx"
    if not (_is_within(file, version.parent) and file.is_file()):
        raise LoadError(
            f"Version {version.name} has no {config['default_model_filename']}. For a file of "
            "another name, set default_model_filename in config.pbtxt."
        )
    if config["backend"] == "python" and not outline.may_define(file, SCRIPT_CLASS):
        raise LoadError(f"{version.name}/{file.name} must define the class {SCRIPT_CLASS}.")
    return file
