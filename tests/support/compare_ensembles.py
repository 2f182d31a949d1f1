"""Compares the fast paths with whatever scikit-learn is installed, bit for bit."""

import copy
import pickle
import types

import numpy as np
import sklearn
from rehost.handlers import acceleration
from rehost.handlers.acceleration.guard import spot_checks
from rehost.handlers.acceleration.tabular import forest_copy
from sklearn import ensemble
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

if sklearn.__version__.startswith("0."):
    from sklearn.experimental import enable_hist_gradient_boosting  # noqa: F401

OPTIONS = types.SimpleNamespace(accelerate=True, batch=types.SimpleNamespace(max_size=None))
chance = np.random.RandomState(0)
X, ROWS = chance.randn(300, 5), chance.randn(40, 5)
X[:, 4], ROWS[:, 4] = chance.randint(6, size=300), chance.randint(8, size=40)
SCORE = X[:, :4] @ [1, -2, 0.5, 1] + X[:, 4] % 2 * 3 + chance.randn(300)
LABELS = [SCORE > 0, np.array(["a", "b", "c"])[np.digitize(SCORE, [0, 2])]]


def fitted():
    categories = {} if sklearn.__version__.startswith("0.23") else {"categorical_features": [4]}
    for family, options in [
        ("RandomForest", {"n_estimators": 13, "min_samples_leaf": 3}),
        ("ExtraTrees", {"n_estimators": 20, "max_depth": 4}),
        ("HistGradientBoosting", {"max_iter": 1}),
        ("HistGradientBoosting", {"max_iter": 13, **categories}),
    ]:
        yield getattr(ensemble, family + "Regressor")(**options).fit(X, SCORE)
        for labels in LABELS:
            yield getattr(ensemble, family + "Classifier")(**options).fit(X, labels)
    yield make_pipeline(StandardScaler(), ensemble.RandomForestClassifier(7)).fit(X, LABELS[1])
    yield ensemble.RandomForestRegressor(5).fit(X, np.c_[SCORE, -SCORE])


def answers(model):
    holes = np.where(ROWS > 1.5, np.nan, ROWS)
    inputs = [ROWS[:1], ROWS, ROWS.astype("f4"), ROWS[:2].tolist(), holes, ROWS[:, :3], ROWS[:0]]
    for name in ("predict", "predict_proba", "decision_function"):
        for rows in [*inputs, np.tile(ROWS, (250, 1))] if hasattr(model, name) else ():
            try:
                found = getattr(model, name)(rows)
                yield found.dtype, found.shape, found.tobytes()
            except ValueError as error:
                yield str(error)


def halve_a_tree(model):
    model = model[-1] if hasattr(model, "steps") else model
    if hasattr(model, "estimators_"):
        model.estimators_[0].tree_.threshold[:] /= 2
    else:
        model._predictors[0][0].nodes["value"] /= 2


def main():
    for stock in fitted():
        fast, before = copy.deepcopy(stock), list(answers(stock))
        speedup = acceleration.accelerate(fast, OPTIONS)
        assert "all trees in one step" in speedup.notes[0] and speedup.batching, stock
        assert list(answers(fast)) == before, stock
        saved = pickle.loads(pickle.dumps(fast))
        for model in (fast, stock):
            halve_a_tree(model)
        assert list(answers(fast)) == list(answers(stock)) != before, stock
        assert list(answers(saved)) == before, stock


if __name__ == "__main__":
    spot_checks.SpotChecks.wants_check = lambda _: False  # A checked call gets the stock answer.
    for forest_copy._QUIET_CALLS in (1000, 0):  # Tree by tree, and then joined.
        main()
