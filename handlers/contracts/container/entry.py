"""Finds a model's entry script. Hooks in an unexpected file raise an error and are not ignored."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from ....configs import LoadError
from ....sources import layout
from ....sources.compat import removeprefix, removesuffix
from ...planning.archive import Archive
from ...planning.detection import outline

MODEL_DIR = "/opt/ml/model"
CODE_DIR = "/opt/ml/code"  # where the container put a script from outside the archive
REQUEST_HOOKS = ("input_fn", "predict_fn", "output_fn")
REPLACED_HOOKS = (*REQUEST_HOOKS, "predict_batch_fn")  # the hooks that transform_fn replaces
HOOKS = ("pre_model_fn", "model_fn", "model_warmup_fn", *REPLACED_HOOKS, "transform_fn")


def peek(archive: Archive) -> Path | None:
    """The script, if it is in one of the usual places."""
    found = next(filter(Path.is_file, _candidate_paths(archive)), None)
    if found or not archive.script or archive.env.get("SAGEMAKER_PROGRAM"):
        return found
    # `script` points at the code, but a training job's entry point can have any name. Accept the
    # only file that defines hooks.
    with_hooks = _files_with_hooks(archive)
    return with_hooks[0] if len(with_hooks) == 1 else None


def find(archive: Archive) -> Path | None:
    """Return the script, or None if the model has none. Raises `LoadError` if it is misplaced."""
    if script := peek(archive):
        return script
    if archive.script or archive.env.get("SAGEMAKER_PROGRAM") or _files_with_hooks(archive):
        raise LoadError(_not_found_message(archive))
    return None


def lacking(archive: Archive, family: str, *needed: Sequence[str]) -> list[str]:
    """Return a message for each group in `needed` of which the script defines no hook.

    This is for containers that have no default for those hooks.
    """
    if (script := find(archive)) is None:
        raise LoadError(
            f"A {family} model needs a script with model_fn. {_not_found_message(archive)}"
        )
    return [
        f"{script.name} must define {' or '.join(hooks)}: the {family} contract has no default. "
        "For another framework's defaults, set `image` or `contract`."
        for hooks in needed
        if not any(outline.may_define(script, hook) for hook in hooks)
    ]


def _not_found_message(archive: Archive) -> str:
    searched = ", ".join(
        dict.fromkeys(_display_path(path, archive) for path in _candidate_paths(archive))
    )
    if others := [_display_path(path, archive) for path in _files_with_hooks(archive)]:
        advice = f"Hooks are defined in {', '.join(others)}: set SAGEMAKER_PROGRAM in `env` to it."
    elif archive.script or archive.env.get("SAGEMAKER_PROGRAM"):
        advice = "Correct `script` or SAGEMAKER_PROGRAM; for a model without one, set neither."
    else:
        advice = "Give its address as `script`. A training job leaves it in sourcedir.tar.gz."
    return f"The script was not found; rehost looked for {searched}. {advice}"


def check_combination(hooks: Collection[str], file_name: str) -> None:
    if "transform_fn" in hooks and (beside := [hook for hook in REPLACED_HOOKS if hook in hooks]):
        raise LoadError(
            f"{file_name} defines transform_fn beside {', '.join(beside)}, which it replaces. "
            "Keep one or the other."
        )


def code_files(archive: Archive) -> list[Path]:
    """Return the Python files under `script` if it is set, or else those in the archive."""
    if archive.script and archive.script.is_file():
        return [archive.script]
    return [path for path in layout.files(archive.script or archive.root) if path.suffix == ".py"]


def _candidate_paths(archive: Archive) -> list[Path]:
    if archive.script and archive.script.is_file():
        return [archive.script]
    base = archive.script or archive.root
    name = _relative_to_archive(archive.env.get("SAGEMAKER_PROGRAM") or "inference.py", archive)
    folders = [base / "code", base]
    if (submitted := archive.env.get("SAGEMAKER_SUBMIT_DIRECTORY")) and not archive.script:
        folders.insert(0, base / _relative_to_archive(removeprefix(submitted, "file://"), archive))
    return [folder / f"{removesuffix(name, '.py')}.py" for folder in folders]


def _relative_to_archive(path: str, archive: Archive) -> str:
    """Make a path in the container, or in rehost's copy of the model, relative to the archive."""
    for prefix in (str(archive.root), MODEL_DIR, "/opt/ml"):
        path = removeprefix(path, prefix)
    if ".." in Path(path).parts:
        raise LoadError(f"The script path {path!r} leaves the archive. Use `script` for that.")
    return path.lstrip("/")


def _files_with_hooks(archive: Archive) -> list[Path]:
    hook_names = {*HOOKS, "neo_preprocess", "neo_postprocess"}
    return [path for path in code_files(archive) if hook_names & outline.of(path).functions]


def _display_path(path: Path, archive: Archive) -> str:
    base = archive.script or archive.root
    return str(path.relative_to(base)) if path != base else path.name
