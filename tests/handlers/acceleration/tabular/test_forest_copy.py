import copy
import pickle

import numpy as np
import pytest
from rehost.handlers import acceleration
from rehost.handlers.acceleration.guard import spot_checks
from rehost.handlers.acceleration.tabular import forest_copy, trees
from sklearn import ensemble, exceptions, tree
from support.compare_ensembles import LABELS, OPTIONS, ROWS, X


@pytest.fixture
def joined_calls(monkeypatch):
    monkeypatch.setattr(spot_checks.SpotChecks, "wants_check", lambda _: False)
    seen, real = [], forest_copy._Joined.predict
    monkeypatch.setattr(forest_copy._Joined, "predict", lambda *a: seen.append(1) or real(*a))
    return seen


def pair(trees=9):
    stock = ensemble.RandomForestClassifier(trees, random_state=0).fit(X, LABELS[1])
    fast = copy.deepcopy(stock)
    acceleration.accelerate(fast, OPTIONS)
    return fast, stock


def settle(model):
    for _ in range(2 * forest_copy._QUIET_CALLS + 2):  # Enough for a second copy.
        model.predict(ROWS[:1])
    return model.predict_proba(ROWS).tobytes()


@pytest.mark.parametrize("trees", [1, 2, 3, 16, 17])
def test_a_forest_that_is_left_alone_is_walked_in_one_call(joined_calls, trees):
    fast, stock = pair(trees)
    assert settle(fast) == stock.predict_proba(ROWS).tobytes()
    assert joined_calls


CHANGES = {
    "threshold": lambda f: f.estimators_[3].tree_.threshold.fill(0),
    "value": lambda f: f[8].tree_.value.fill(1),
    "through a copy": lambda f: copy.copy(f[0]).tree_.threshold.fill(0),
    "through vars": lambda f: vars(f[3])["tree_"].threshold.fill(0),
    "through __dict__": lambda f: f[8].__dict__["tree_"].value.fill(1),
    "through __getstate__": lambda f: f[8].__getstate__()["tree_"].value.fill(1),
    "assigned": lambda f: setattr(f[0], "tree_", copy.deepcopy(f[1].tree_)),
    "state": lambda f: f[0].tree_.__setstate__(f[1].tree_.__getstate__()),
    "swap": lambda f: vars(f[0]).update(vars(f[1])),
    "order": lambda f: f.estimators_.insert(0, f[4]),
    "drop": lambda f: f.estimators_.pop(),
    "refit one": lambda f: f[2].fit(X[::-1], np.unique(LABELS[1], return_inverse=True)[1]),
    "refit": lambda f: f.fit(X[::-1], LABELS[1]),
    "grow": lambda f: f.set_params(warm_start=True, n_estimators=12).fit(X, LABELS[1]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_at_once(joined_calls, change):
    fast, stock = pair()
    CHANGES[change](stock)
    expected, before = stock.predict_proba(ROWS).tobytes(), settle(fast)
    assert joined_calls
    CHANGES[change](fast)
    assert fast.predict_proba(ROWS).tobytes() == settle(fast) == expected != before


@pytest.mark.parametrize("part", [lambda tree: tree, lambda tree: tree.value[1:]])
def test_what_a_script_holds_on_to_stays_live(joined_calls, part):
    fast, stock = pair()
    settle(fast)
    held = [part(each[0].tree_) for each in (fast, stock)]
    before = settle(fast)
    for each in held:
        getattr(each, "value", each).fill(1)
    assert fast.predict_proba(ROWS).tobytes() == stock.predict_proba(ROWS).tobytes() != before


def test_a_dict_that_a_script_holds_on_to_stays_live(joined_calls):
    fast, stock = pair()
    held = [vars(each[0]) for each in (fast, stock)]
    before = settle(fast)
    for each in held:
        each["tree_"].value.fill(1)
    assert fast.predict_proba(ROWS).tobytes() == stock.predict_proba(ROWS).tobytes() != before


def test_a_renamed_private_attribute_leaves_the_stock_path(monkeypatch):
    """As if the next release had another name for `_baseline_prediction`."""
    kind = ensemble.HistGradientBoostingClassifier
    model = kind(max_iter=3).fit(X, LABELS[1])
    expected, stock_method = model.predict_proba(ROWS), kind._raw_predict
    vars(model)["_start"] = vars(model).pop("_baseline_prediction")

    def renamed(self, rows):
        old = object.__new__(kind)
        vars(old).update(vars(self), _baseline_prediction=self._start)
        return stock_method(old, rows)

    monkeypatch.setattr(kind, "_raw_predict", renamed)
    reasons = []
    assert trees.install(model, reasons.append)
    for _ in range(2):
        assert model.predict_proba(ROWS).tobytes() == expected.tobytes()
    assert len(reasons) == 1 and "_baseline_prediction" in reasons[0]


def test_a_bad_input_leaves_the_fast_path_on(joined_calls):
    fast, _ = pair()
    with pytest.raises(ValueError, match="features"):
        fast.predict(ROWS[:, :1])
    settle(fast)
    assert joined_calls


def test_a_script_that_keeps_reading_its_trees_pays_for_no_copy(joined_calls):
    fast, _ = pair()
    for _ in range(3 * forest_copy._QUIET_CALLS):
        fast.predict(ROWS[:1])
        assert fast[0].get_depth()
    assert not joined_calls


def test_a_script_that_reads_its_trees_now_and_then_pays_for_one_copy(monkeypatch, joined_calls):
    copies, real = [], forest_copy._Joined.__init__
    monkeypatch.setattr(forest_copy._Joined, "__init__", lambda *a: copies.append(real(*a)))
    fast, _ = pair()
    for _ in range(4):
        for _ in range(forest_copy._QUIET_CALLS + 6):
            fast.predict(ROWS[:1])
        assert fast[0].get_depth()
    assert len(copies) == 1


def test_the_checks_against_the_stock_model_cost_few_joined_calls(monkeypatch):
    seen, real = [], forest_copy._Joined.predict
    monkeypatch.setattr(forest_copy._Joined, "predict", lambda *a: seen.append(1) or real(*a))
    (fast, _), row = pair(), ROWS[:1].astype(np.float32)
    for _ in range(10_000):
        fast.predict_proba(row)
    assert len(seen) > 9_300


def test_trees_behave_as_they_did(joined_calls):
    fast, _ = pair()
    assert settle(fast) == pickle.loads(pickle.dumps(fast)).predict_proba(ROWS).tobytes()
    assert not hasattr(tree.DecisionTreeClassifier(), "tree_")
    with pytest.raises(exceptions.NotFittedError):
        tree.DecisionTreeClassifier().predict(ROWS)
    del fast[0].tree_
    assert not hasattr(fast[0], "tree_")
