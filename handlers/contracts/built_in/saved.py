"""Identifies the model in a training job's files, and refuses one that cannot be served.

Only headers and settings are read, so `rehost check` can run the same checks as a worker.
"""

from __future__ import annotations

import filecmp
import json
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....configs import LoadError
from ....configs.errors import Unsupported
from ....sources import layout
from . import FACTORIZATION, KMEANS, KNN, LINEAR, PCA, mxnet_file
from .mxnet_file import Array

USE_A_SCRIPT = (
    "Train the model again with a library that rehost serves, or remove `image` and give a "
    "`script` of yours that reads its files."
)
REGRESSOR, BINARY, MULTICLASS = "regressor", "binary_classifier", "multiclass_classifier"
CLASSIFIER = "classifier"  # only k-NN uses this predictor type

_LOSSES = {BINARY: "logistic", MULTICLASS: "softmax_loss"}
# The header of a FAISS flat index: type, feature count, row count, two unused numbers, whether it
# is trained, metric, and value count.
_FLAT_INDEX = struct.Struct("<4siq16x?iQ")


@dataclass(frozen=True)
class Saved:
    algorithm: str
    path: Path
    features: int
    arrays: dict[str, Array]
    member: str | None = None  # the file that holds the arrays, if `path` is a zip
    predictor_type: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def labels_path(self) -> Path:
        return _labels_path(self.path)


def paths(root: Path) -> list[Path]:
    """Return the model files. Each machine of a training job may have written its own."""
    named = (path for path in layout.entries(root) if re.fullmatch(r"model_algo-\d+", path.name))
    return sorted(filter(Path.is_file, named))


def read(root: Path) -> Saved:
    if not (found := paths(root)):
        raise LoadError(
            "The archive has no model_algo-1 at its top level. Point `source` at the model.tar.gz "
            "that the training job wrote."
        )
    path, *others = found
    if differing := [each.name for each in others if not filecmp.cmp(path, each, shallow=False)]:
        raise LoadError(
            f"{path.name} differs from {', '.join(differing)}, and which of them SageMaker serves "
            "is not published. Leave only the one that gives the old endpoint's answers."
        )
    with path.open("rb") as file:
        start = file.read(8)
    try:
        if start.startswith(b"PK"):
            return _zipped(path)
        if start == mxnet_file.MAGIC:
            return _bare_arrays(path)
        if path.with_suffix(".json").is_file() or start.startswith(b"IxF"):
            return _neighbours(path)
    except (KeyError, FileNotFoundError) as error:
        cause = f"{Path(error.filename).name if isinstance(error, OSError) else error} is missing"
        raise _damaged(path, cause) from None
    except (ValueError, TypeError, EOFError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise _damaged(path, str(error)) from None
    raise _unsupported_algorithm(path, "Random Cut Forest")


def _damaged(path: Path, cause: str) -> LoadError:
    return LoadError(
        f"{path.name} cannot be read: {cause}. Use the model.tar.gz as the training job wrote it."
    )


def _unsupported_algorithm(path: Path, example: str) -> Unsupported:
    return Unsupported(
        f"{path.name} is damaged, or from a built-in algorithm that rehost does not serve, such as "
        f"{example}. {USE_A_SCRIPT}"
    )


def _zipped(path: Path) -> Saved:
    with zipfile.ZipFile(path) as zipped:

        def arrays(member: str) -> dict[str, Array]:
            with zipped.open(member) as file:
                return mxnet_file.arrays(file, zipped.getinfo(member).file_size)

        if "additional-params.json" in zipped.namelist():
            settings = json.loads(zipped.read("additional-params.json"))
            return _linear(path, "mx-mod-0000.params", arrays("mx-mod-0000.params"), settings)
        if "meta.json" in zipped.namelist():
            settings = dict(json.loads(zipped.read("meta.json"))).get("training_parameters", {})
            if "num_factors" in settings:
                return _factorization(path, "params", arrays("params"), settings)
    raise _unsupported_algorithm(path, "NTM")


def _linear(path: Path, member: str, arrays: dict[str, Array], settings: dict[str, Any]) -> Saved:
    kind, loss = _predictor_type(settings, REGRESSOR, BINARY, MULTICLASS), settings["loss_type"]
    if loss != _LOSSES.get(kind, loss) or loss == "hinge_loss":
        raise Unsupported(
            f"{path.name} is a Linear Learner with the loss {loss}, whose scores are not "
            f"published. Train it again with `loss: auto`, or remove `image` and give a `script`."
        )
    features, outputs = _matrix(arrays, "arg:fc0_weight")
    _require_shape(arrays, "arg:fc0_bias", (1, outputs))
    if (outputs > 1) != (kind == MULTICLASS):
        raise ValueError(f"a {kind} cannot have {outputs} outputs")
    if kind == BINARY:
        settings["threshold"] = float(settings["threshold"])
    return Saved(LINEAR, path, features, arrays, member, kind, settings)


def _factorization(
    path: Path, member: str, arrays: dict[str, Array], settings: dict[str, Any]
) -> Saved:
    if "arg:Linear_Plus_Bias_weight" in arrays:
        raise Unsupported(
            f"{path.name} is a Factorization Machines model with Linear_Plus_Bias weights, a "
            f"layout on which rehost has not been checked. {USE_A_SCRIPT}"
        )
    features, _ = _matrix(arrays, "arg:v")
    _require_shape(arrays, "arg:w1_weight", (features, 1))
    _require_shape(arrays, "arg:w0_weight", (1,))
    kind = _predictor_type(settings, REGRESSOR, BINARY)
    return Saved(FACTORIZATION, path, features, arrays, member, kind)


def _bare_arrays(path: Path) -> Saved:
    with path.open("rb") as file:
        arrays = mxnet_file.arrays(file, path.stat().st_size)
    if arrays.keys() == {"0"}:
        return Saved(KMEANS, path, _matrix(arrays, "0")[1], arrays)
    if arrays.keys() - {"s", "mean"} != {"v"}:
        raise _unsupported_algorithm(path, "LDA")
    features, _ = _matrix(arrays, "v")
    if "mean" in arrays and arrays["mean"].shape == (0,):
        del arrays["mean"]
    if "mean" in arrays:
        _require_shape(arrays, "mean", (1, features), (features,))
    return Saved(PCA, path, features, arrays)


def _neighbours(path: Path) -> Saved:
    settings = json.loads(path.with_suffix(".json").read_bytes())
    with path.open("rb") as file:
        index_type, features, count, _, _, size = _FLAT_INDEX.unpack(file.read(_FLAT_INDEX.size))
    reduction = settings["dimension_reduction"]["type"]
    for is_refused, what in (
        (settings["normalize"], "normalised vectors, as for index_metric COSINE"),
        (reduction != "identity", f"the dimension reduction {reduction}"),
        (index_type != b"IxF2", f"the FAISS index {index_type.decode('ascii', 'replace')!r}"),
        (not 0 < int(settings["k"]) <= count, f"k = {settings['k']} and {count} points"),
    ):
        if is_refused:
            raise Unsupported(
                f"{path.name} is a k-NN model with {what}, whose answers come from closed code. "
                "Train it again with index_type faiss.Flat, index_metric L2, no dimension "
                "reduction and at least k points, or remove `image` and give a `script`."
            )
    if not 0 < size == count * features == (path.stat().st_size - _FLAT_INDEX.size) / 4:
        raise ValueError(f"its size does not fit {count} points of {features} features")
    _labels_path(path).stat()
    points = Array((count, features), (count, features), _FLAT_INDEX.size)
    kind = _predictor_type(settings, REGRESSOR, CLASSIFIER)
    return Saved(KNN, path, features, {"points": points}, None, kind, settings)


def _labels_path(path: Path) -> Path:
    return path.with_name(f"{path.name}-labels.npy")


def _predictor_type(settings: dict[str, Any], *known: str) -> str:
    if (kind := settings["predictor_type"]) not in known:
        raise ValueError(f"its predictor_type is {kind!r}, not {' or '.join(known)}")
    return kind


def _matrix(arrays: dict[str, Array], name: str) -> tuple[int, int]:
    shape = arrays[name].shape
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"its array {name} has the shape {shape}, and is no matrix")
    return shape[0], shape[1]


def _require_shape(arrays: dict[str, Array], name: str, *shapes: tuple[int, ...]) -> None:
    if arrays[name].shape not in shapes:
        raise ValueError(f"its array {name} has the shape {arrays[name].shape}, not {shapes[0]}")
