"""Predicts with scikit-learn's ensembles, without the overhead of a Python call for each tree.

scikit-learn's own code still walks the trees, and they are summed in the same order, so results are
bit-identical. Classic gradient boosting has no such overhead, and needs no fast path.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, chain, repeat
from operator import contains
from typing import Any

import numpy as np

from ...errors import summary
from ..guard import overriding
from ..guard.spot_checks import SpotChecks
from ..suitability import OnDisabled
from . import joining
from .forest_copy import Leaves, dicts_of

_FORESTS = {
    "ExtraTreesClassifier": "predict_proba",
    "ExtraTreesRegressor": "predict",
    "RandomForestClassifier": "predict_proba",
    "RandomForestRegressor": "predict",
}
_BOOSTED = ("HistGradientBoostingClassifier", "HistGradientBoostingRegressor")
# With more values than this in one call, Python's cost for each tree no longer matters.
_MAX_VALUES = 1 << 19


def install(model: Any, on_disabled: OnDisabled) -> bool:
    """Installs the fast path, and returns True, if the model is a fitted ensemble that has one."""
    kind = type(model).__name__
    if not type(model).__module__.startswith("sklearn.ensemble."):
        return False
    if kind not in (*_FORESTS, *_BOOSTED):
        return False
    name, checks = _FORESTS.get(kind, "_raw_predict"), SpotChecks(on_disabled)
    try:
        fast = _Forest(model, name) if kind in _FORESTS else _Boosted(model)
        stock = overriding.stock_method(model, name)
    except AttributeError:  # It is not fitted, or this scikit-learn has other private names.
        return False

    def predict(*values: Any, **named: Any) -> Any:
        is_plain = len(values) == 1 and not (named or checks.is_off)
        try:
            found = fast(values[0]) if is_plain else None
        except Exception as error:
            # If the input is at fault, this raises too. Otherwise a private attribute has changed.
            expected = stock(*values)
            checks.turn_off(f"it does not fit this scikit-learn ({summary(error)})")
            return expected
        if found is None:
            return stock(*values, **named)
        if checks.wants_check():
            expected = stock(*values)
            # With `n_jobs`, scikit-learn adds the trees in any order.
            checks.note(
                np.shape(expected) == found.shape and np.allclose(found, expected, 1e-12, 0)
            )
            return expected
        return found

    overriding.override(model, name, predict)
    return True


class _Forest:
    def __init__(self, forest: Any, name: str) -> None:
        self._forest, self._name, self._kind = forest, name, type(forest.estimators_[0])
        self._method = getattr(self._kind, name)
        # Before 1.4, a leaf holds counts.
        self._normalizes = "normalizer" in self._method.__code__.co_varnames
        self._leaves = Leaves()

    def __call__(self, given: Any) -> np.ndarray | None:
        forest, trees = self._forest, self._forest.estimators_
        width = forest.n_classes_ if self._name == "predict_proba" else 1
        count = len(given) if isinstance(given, list) else [*getattr(given, "shape", ()), 0][0]
        if forest.n_outputs_ != 1 or not 0 < count * len(trees) * width <= _MAX_VALUES:
            return None
        if not _are_stock(trees, self._kind, self._name, self._method):
            return None
        each = self._leaves(trees, self._validated(given))
        if self._normalizes:
            totals = each.sum(axis=2, keepdims=True)
            each /= np.where(totals == 0, 1, totals)
        mean = _sum_in_order(each) / len(trees)
        return mean if self._name == "predict_proba" else mean[:, 0]

    def _validated(self, given: Any) -> Any:
        """Skip scikit-learn's validation, a third of a call's time, if it would change nothing."""
        forest = self._forest
        is_clean = (
            type(given) is np.ndarray
            and given.dtype == np.float32
            and given.shape[1:] == (vars(forest).get("n_features_in_"),)
            and not vars(forest).keys() & {"feature_names_in_", "_validate_X_predict"}
            and np.isfinite(given).all()
        )
        return given if is_clean else forest._validate_X_predict(given)


class _Boosted:
    """Predicts with a shallow copy of the model, in which each class's trees are joined in one."""

    def __init__(self, model: Any) -> None:
        self._model, self._kind = model, type(model._predictors[0][0])
        self._method = self._kind.predict
        self._content: list[bytes] = []
        self._joined: list[_Joined] = []

    def __call__(self, given: Any) -> np.ndarray | None:
        model = self._model
        trees = list(chain.from_iterable(model._predictors))
        if getattr(model, "_in_fit", False):
            return None
        if not _are_stock(trees, self._kind, "predict", self._method):
            return None
        # The joined trees are copies, and are made anew after any change.
        baseline = np.ravel(model._baseline_prediction)
        arrays = chain([baseline], *map(dict.values, map(vars, trees)))
        content = list(map(np.ndarray.tobytes, arrays))
        if content != self._content:
            self._joined = list(map(_Joined, zip(*model._predictors), baseline))
            self._content = content
        twin = object.__new__(type(model))
        zeros = np.zeros_like(model._baseline_prediction)
        vars(twin).update(vars(model), _predictors=[self._joined], _baseline_prediction=zeros)
        return twin._raw_predict(given)


class _Joined:
    def __init__(self, trees: Sequence[Any], baseline: float) -> None:
        self._trees, self._baseline = trees, baseline
        self._tree = object.__new__(type(trees[0]))
        selectors = np.zeros(len(trees) - 1, trees[0].nodes.dtype)
        parts = [tree.nodes.copy() for tree in trees]
        starts = list(accumulate([len(selectors), *map(len, parts)]))
        for part, start in zip(parts, starts):
            part["left"] += start
            part["right"] += start
        for name in vars(trees[0]).keys() - {"nodes"}:  # The categories that go left.
            sets = [getattr(tree, name) for tree in trees]
            setattr(self._tree, name, np.concatenate(sets))
            for part, start in zip(parts, accumulate([0, *map(len, sets)])):
                part["bitset_idx"] += start if name == "raw_left_cat_bitsets" else 0
        fields = trees[0].nodes.dtype.names
        threshold = "num_threshold" if "num_threshold" in fields else "threshold"
        joining.write_selector_nodes(selectors, starts[:-1], (threshold, "left", "right"))
        self._tree.nodes = np.concatenate([selectors, *parts]).astype(selectors.dtype)

    def predict(self, X: np.ndarray, **options: Any) -> np.ndarray:
        count, (rows, width) = len(self._trees), X.shape
        if count * rows * width > _MAX_VALUES:
            each = (tree.predict(X, **options) for tree in self._trees)
            return reduce(np.add, each, np.full(rows, self._baseline))
        self._tree.nodes["feature_idx"][: count - 1] = width
        each = self._tree.predict(joining.for_each_tree(X, count), **options).reshape(count, rows)
        each[0] += self._baseline
        return _sum_in_order(each)


def _are_stock(trees: Sequence[Any], kind: type, name: str, method: Any) -> bool:
    return (
        set(map(type, trees)) == {kind}
        and kind.__module__.startswith("sklearn.")
        and getattr(kind, name) is method
        and not any(map(contains, dicts_of(trees), repeat(name)))
    )


def _sum_in_order(each: np.ndarray) -> np.ndarray:
    """Add the values one by one. `sum` may use pairwise summation, which rounds differently."""
    return np.cumsum(each, axis=0)[-1] + 0.0
