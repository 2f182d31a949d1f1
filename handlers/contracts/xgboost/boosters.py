"""Boosters on any xgboost from 0.90 on: loading one, and predicting for many requests at once."""

from __future__ import annotations

import json
import pickle
import tempfile
import warnings
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from ....configs import LoadError
from ...batching.scheduler import BatchedCall
from ...errors import BadRequest, text_of
from ...planning.libraries import provenance
from . import release, rows

xgb: Any = xgboost

LIBRARY = release.numbers(xgb.__version__)
_DEFAULT_MAX_ROWS = 1024
_OVERRIDES = "`image`, `libraries` or `requirements`"


class Model:
    def __init__(self, booster: Any) -> None:
        self.booster = booster
        self.is_pickled = self.reads_arrays = False
        self._options: dict[str, Any] = {}
        if hasattr(booster, "save_config"):
            learner = json.loads(booster.save_config())["learner"]
            sizes = learner["learner_model_param"]
            self.features, self.classes = int(sizes["num_feature"]), int(sizes["num_class"])
            self.objective = learner["objective"]["name"]
            self.reads_arrays = LIBRARY >= (2,) and learner["gradient_booster"]["name"] == "gbtree"
        else:
            header = provenance.BinaryHeader.of(bytes(booster.save_raw()))
            assert header
            self.features, self.classes = header.features, header.classes
            self.objective = header.objective

    def stop_at_best_round(self, image: release.Version) -> None:
        """Limit prediction to the best round if the container's Booster had `best_ntree_limit`."""
        if self.is_pickled:
            limit = getattr(self.booster, "best_ntree_limit", 0)
        elif release.RESTORES_BEST_ROUND <= image < release.FORGETS_BEST_ROUND:
            limit = int(self.booster.attr("best_ntree_limit") or 0)
        else:
            return
        if LIBRARY < (2,):
            warnings.filterwarnings("ignore", "ntree_limit is deprecated")
            self._options = {"ntree_limit": limit or 0}
        elif limit and (best := self.booster.attr("best_iteration")):
            self._options = {"iteration_range": (0, int(best) + 1)}

    def predict(self, matrix: Any) -> np.ndarray:
        return self.booster.predict(matrix, validate_features=False, **self._options)

    def predict_in_place(self, array: np.ndarray) -> np.ndarray:
        """Predict without a DMatrix, which gives identical results in about a quarter less time.

        Do not use this for a script's model, because the script may have replaced `predict`.
        """
        return self.booster.inplace_predict(array, validate_features=False, **self._options)


def predict_each(models: list[Model], given: Any) -> list[np.ndarray]:
    if isinstance(given, np.ndarray) and all(model.reads_arrays for model in models):
        return [model.predict_in_place(given) for model in models]
    matrix = matrix_of(given)
    return [model.predict(matrix) for model in models]


class Batched:
    """Batches the rows of all waiting requests. This is exact: trees score each row alone."""

    def __init__(self, predict: Callable[[Any], Any], features: int, max_rows: int | None) -> None:
        self._predict, self._features = predict, features
        self._call = BatchedCall(self._run, max_rows or _DEFAULT_MAX_ROWS)
        self.description = f"stacked: up to {self._call.max_rows} rows share a call"

    def __call__(self, given: Any) -> np.ndarray:
        count, columns = given.shape
        if columns > self._features:
            raise BadRequest(
                f"A row has {columns} features, and the model has {self._features}. Send no label "
                "column and no separator at the end of a line, and count indices from 0."
            )
        given = rows.widened(given, self._features)
        return self._call(given, key=type(given), rows=count)

    def _run(self, parts: list[Any]) -> list[np.ndarray]:
        result = self._predict(rows.stacked(parts))
        ends = list(accumulate(part.shape[0] for part in parts))
        if len(result) != ends[-1]:
            raise ValueError(f"xgboost gave {len(result)} predictions for {ends[-1]} rows")
        return [result[start:end] for start, end in zip([0, *ends], ends)]


def matrix_of(given: Any, **more: Any) -> Any:
    return xgb.DMatrix(given, missing=np.nan, nthread=1, **more)


def load(path: Path) -> Model:
    found = provenance.read(path)
    saved_by = found.versions.get("xgboost", "")
    require_readable(path.name, saved_by)
    try:
        content = path.read_bytes()
        booster = pickle.loads(content, encoding="latin1") if found.is_pickle else _read(content)
        booster.set_param("nthread", 1)
        model = Model(booster)
    except Exception as error:
        cause = text_of(error).partition("Stack trace")[0].strip()[:300] or type(error).__name__
        advice = "It may be damaged."
        if saved_by and release.numbers(saved_by)[:2] != LIBRARY[:2]:
            advice = (
                f"It was saved by {saved_by}, which rehost uses unless {_OVERRIDES} names another."
            )
        raise LoadError(
            f"xgboost {xgb.__version__} cannot read {path.name}. {advice} {cause}"
        ) from None
    model.is_pickled = found.is_pickle
    return model


def require_readable(name: str, saved_by: str) -> None:
    if LIBRARY < release.LIST_SCORES <= release.numbers(saved_by):
        raise LoadError(
            f"{name} was saved by xgboost {saved_by}, and {xgb.__version__} would predict wrongly "
            f"from it. rehost uses the former unless {_OVERRIDES} names another."
        )


def _read(content: bytes) -> Any:
    """Load a Booster from bytes, because xgboost would infer a file's format from its name."""
    booster = xgb.Booster()
    if LIBRARY >= (1, 2):
        booster.load_model(bytearray(content))
        return booster
    suffix = ".json" if content.lstrip().startswith(b"{") else ".bin"
    # Releases before 1.2 load reliably only from a file.
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        Path(file.name).write_bytes(content)
        booster.load_model(file.name)
    return booster
