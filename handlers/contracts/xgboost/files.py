"""Which of an archive's files the built-in algorithm serves."""

from __future__ import annotations

from pathlib import Path

from ....configs import LoadError
from ....sources import layout
from ...planning.archive import Archive
from ...planning.libraries import provenance

ENSEMBLE_VARIABLE = "SAGEMAKER_INFERENCE_ENSEMBLE"
_FIRST_WITH_ENSEMBLES = (1, 2, 2)


def at_top(archive: Archive) -> list[Path]:
    return [p for p in layout.entries(archive.root) if p.is_file() and not p.name.startswith(".")]


def boosters(archive: Archive) -> list[Path]:
    return [path for path in at_top(archive) if provenance.read(path).is_booster]


def wrappers(archive: Archive) -> list[Path]:
    """Return the pickles of objects that wrap a Booster, if the archive has no bare Booster."""
    pickles = [path for path in at_top(archive) if "xgboost" in provenance.read(path).modules]
    return [] if boosters(archive) else pickles


def by_name(archive: Archive) -> list[Path]:
    """Return the files that have the name which built-in training gives its models."""
    return [path for path in at_top(archive) if path.name.startswith("xgboost-model")]


def served(archive: Archive) -> list[Path]:
    found = boosters(archive)
    # Refuse a damaged file rather than skip it: an ensemble without it would answer differently.
    for path in by_name(archive) or ([] if found else wrappers(archive) or at_top(archive)):
        if path not in found:
            raise LoadError(_why_not(path))
    if not found:
        raise LoadError("The archive has no file at its top level, where an XGBoost model belongs.")
    is_on = archive.env.get(ENSEMBLE_VARIABLE, "true") == "true"
    is_too_old = archive.image_version and archive.image_version < _FIRST_WITH_ENSEMBLES
    return found if is_on and not is_too_old else found[:1]


def _why_not(path: Path) -> str:
    if "xgboost" in provenance.read(path).modules:
        return (
            f"{path.name} is a pickled object around a Booster, such as an XGBClassifier, which "
            "needs a script. Set `contract: sklearn`, and add code/inference.py with the lines "
            "`import joblib` and `def model_fn(model_dir): return "
            f'joblib.load(model_dir + "/{path.name}")`. Or, for the built-in algorithm, replace '
            'the file by what `get_booster().save_model("xgboost-model")` writes.'
        )
    return (
        f"{path.name} is not an XGBoost model in any format: JSON, UBJSON, binary or a pickled "
        "Booster. It may be damaged, or packed once more."
    )
