"""Finds an archive's script. One that is there is never overlooked."""

from collections.abc import Collection
from pathlib import Path

from ...configs import LoadError
from ...sources import layout
from .. import usercode
from ..contract import Archive

MODEL_DIR = "/opt/ml/model"
REQUEST_HOOKS = ("input_fn", "predict_fn", "output_fn")
REPLACED_HOOKS = (*REQUEST_HOOKS, "predict_batch_fn")  # by transform_fn
HOOKS = ("pre_model_fn", "model_fn", "model_warmup_fn", *REPLACED_HOOKS, "transform_fn")


def peek(archive: Archive) -> Path | None:
    """The script, if it is in one of the usual places."""
    return next(filter(Path.is_file, _places(archive)), None)


def find(archive: Archive) -> Path | None:
    """The script. None means that the model has none, not that it is somewhere else."""
    if script := peek(archive):
        return script
    if archive.script or archive.env.get("SAGEMAKER_PROGRAM") or _elsewhere(archive):
        raise LoadError(missing(archive))
    return None


def missing(archive: Archive) -> str:
    searched = ", ".join(dict.fromkeys(_shown(path, archive) for path in _places(archive)))
    if others := [_shown(path, archive) for path in _elsewhere(archive)]:
        advice = f"Hooks are defined in {', '.join(others)}: set SAGEMAKER_PROGRAM in `env` to it."
    else:
        advice = (
            "Name the file in SAGEMAKER_PROGRAM or give its address as `script`; "
            "for a model without one, set neither."
        )
    return f"The script was not found; rehost looked for {searched}. {advice}"


def check_combination(hooks: Collection[str], file_name: str) -> None:
    if "transform_fn" in hooks and (beside := [hook for hook in REPLACED_HOOKS if hook in hooks]):
        raise LoadError(
            f"{file_name} defines transform_fn beside {', '.join(beside)}, which it replaces. "
            "Keep one or the other."
        )


def code_files(archive: Archive) -> list[Path]:
    """The Python files of the outside script if there is one, else of the archive."""
    if archive.script and archive.script.is_file():
        return [archive.script]
    return [path for path in layout.files(archive.script or archive.root) if path.suffix == ".py"]


def _places(archive: Archive) -> list[Path]:
    if archive.script and archive.script.is_file():
        return [archive.script]
    base = archive.script or archive.root
    name = _inside(archive.env.get("SAGEMAKER_PROGRAM") or "inference.py", archive)
    folders = [base / "code", base]
    if (submitted := archive.env.get("SAGEMAKER_SUBMIT_DIRECTORY")) and not archive.script:
        folders.insert(0, base / _inside(submitted.removeprefix("file://"), archive))
    return [folder / f"{name.removesuffix('.py')}.py" for folder in folders]


def _inside(path: str, archive: Archive) -> str:
    """A path of the container, or of the private copy, as one relative to the archive."""
    for prefix in (str(archive.root), MODEL_DIR, "/opt/ml"):
        path = path.removeprefix(prefix)
    if ".." in Path(path).parts:
        raise LoadError(f"The script path {path!r} leaves the archive. Use `script` for that.")
    return path.lstrip("/")


def _elsewhere(archive: Archive) -> list[Path]:
    signs = {*HOOKS, "neo_preprocess", "neo_postprocess"}
    return [path for path in code_files(archive) if signs & usercode.outline(path).functions]


def _shown(path: Path, archive: Archive) -> str:
    base = archive.script or archive.root
    return str(path.relative_to(base)) if path != base else path.name
