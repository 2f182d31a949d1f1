"""Stacks the rows of concurrent calls, for the estimators known to treat each row alone."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ...batching.stacking import Stacking
from ..guard import overriding

_DEFAULT_MAX_ROWS = 1024
_METHODS = ("predict", "predict_proba", "decision_function")

# These give identical results in a batch: they compare or scale single values, or go row by row.
_EXACT = {
    "DecisionTreeClassifier", "DecisionTreeRegressor", "ExtraTreesClassifier",
    "ExtraTreesRegressor", "GradientBoostingClassifier", "GradientBoostingRegressor",
    "HistGradientBoostingClassifier", "HistGradientBoostingRegressor", "IsolationForest",
    "RandomForestClassifier", "RandomForestRegressor", "XGBClassifier", "XGBRegressor",
    "DummyClassifier", "DummyRegressor", "GaussianNB",
    "Binarizer", "KBinsDiscretizer", "MaxAbsScaler", "MinMaxScaler", "Normalizer", "OneHotEncoder",
    "OrdinalEncoder", "PolynomialFeatures", "PowerTransformer", "RobustScaler", "SelectKBest",
    "SimpleImputer", "StandardScaler", "VarianceThreshold",
}  # fmt: skip
# A matrix product rounds differently for one row than for many, which in float32 can show.
_PRODUCTS = {
    "BayesianRidge", "ElasticNet", "ElasticNetCV", "HuberRegressor", "Lasso", "LassoCV",
    "LinearRegression", "LinearSVC", "LinearSVR", "LogisticRegression", "LogisticRegressionCV",
    "MLPClassifier", "MLPRegressor", "MultinomialNB", "PCA", "Ridge", "RidgeClassifier", "RidgeCV",
    "SGDClassifier", "SGDRegressor", "SVC", "SVR", "TruncatedSVD",
}  # fmt: skip
# These are row-wise if the estimators in the named attribute are.
_PARTS = {
    "AdaBoostClassifier": "estimators_",
    "AdaBoostRegressor": "estimators_",
    "BaggingClassifier": "estimators_",
    "BaggingRegressor": "estimators_",
    "ColumnTransformer": "transformers_",
    "FeatureUnion": "transformer_list",
    "GradientBoostingClassifier": "init_",
    "GradientBoostingRegressor": "init_",
    "GridSearchCV": "best_estimator_",
    "MultiOutputClassifier": "estimators_",
    "MultiOutputRegressor": "estimators_",
    "OneVsRestClassifier": "estimators_",
    "Pipeline": "steps",
    "RandomizedSearchCV": "best_estimator_",
    "VotingClassifier": "estimators_",
    "VotingRegressor": "estimators_",
}


def stack_calls(model: Any, max_rows: int | None) -> str | None:
    """Batches the estimator's calls. Returns a description, or None if it cannot."""
    names = [name for name in _METHODS if is_row_wise(model) and hasattr(model, name)]
    max_rows = max_rows or _DEFAULT_MAX_ROWS
    for name in names:
        method = overriding.current_method(model, name)
        overriding.override(model, name, Stacking(method, max_rows, partial(is_row_wise, model)))
    return f"stacked: up to {max_rows} rows of equal shape share a call" if names else None


def is_row_wise(model: Any) -> bool:
    if model is None or isinstance(model, str):  # As in "passthrough".
        return True
    kind, module = type(model).__name__, str(type(model).__module__)
    if not module.startswith(("sklearn.", "xgboost.")) or not hasattr(model, "get_params"):
        return False
    held = vars(model)
    if held.keys() & {"transform", *_METHODS}:
        return False
    if kind in _PARTS:
        parts = held.get(_PARTS[kind], object())
        parts = parts if isinstance(parts, (list, tuple)) else [parts]
        return all(is_row_wise(each[1] if isinstance(each, tuple) else each) for each in parts)
    if kind in _PRODUCTS:
        values = [*held.values(), *held.get("coefs_", ())]
        is_single = any(getattr(each, "dtype", None) == np.float32 for each in values)
        return not (is_single or callable(held.get("kernel")))
    if kind == "FunctionTransformer":
        return held["func"] is None or isinstance(held["func"], np.ufunc)
    return kind in _EXACT and held.get("strategy", "") not in ("stratified", "uniform")
