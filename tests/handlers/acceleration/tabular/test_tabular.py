import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.handlers import RequestError, acceleration
from rehost.handlers.acceleration.tabular import estimators, trees
from rehost.handlers.batching.stacking import Stacking
from rehost.handlers.codecs import tables
from sklearn import compose, dummy, ensemble, linear_model, neighbors, preprocessing
from sklearn.pipeline import make_pipeline
from sklearn.utils import all_estimators
from support import CSV, REPOSITORY, releases, write
from support.compare_ensembles import LABELS, OPTIONS, ROWS, SCORE, X
from support.local import request

PROGRAM = REPOSITORY / "tests/support/compare_ensembles.py"
LOADER = "import pickle\ndef model_fn(model_dir): return pickle.load(open('model.pkl', 'rb'))\n"


def forest():
    return ensemble.RandomForestClassifier(9, random_state=0).fit(X, LABELS[1])


def lines(count):
    return [request(",".join(map(str, row)), CSV) for row in ROWS[:count]]


@pytest.fixture
def stacks(monkeypatch):
    """The number of requests in each call of a model."""
    seen, real = [], Stacking._run
    monkeypatch.setattr(
        Stacking, "_run", lambda self, inputs: seen.append(len(inputs)) or real(self, inputs)
    )
    return seen


def test_every_bit_is_the_stock_models():
    subprocess.run([sys.executable, PROGRAM], check=True)


@pytest.mark.parametrize("image", [name for name in releases.IMAGES if "scikit" in name])
def test_on_the_images_releases(spawn, tmp_path, image):
    code = f"""
import runpy
def model_fn(d): runpy.run_path({str(PROGRAM)!r}, run_name="__main__")
def predict_fn(data, model): return data
"""
    model = spawn(write(tmp_path, {"inference.py": code}), image=image, env=releases.PIP)
    assert f"=={model.description['libraries']['scikit-learn']} " in releases.IMAGES[image][1]


def test_no_tree_is_called_from_python(monkeypatch):
    model = forest()
    acceleration.accelerate(model, OPTIONS)
    model.predict(ROWS)  # The first call is compared.
    monkeypatch.setattr(ensemble._forest, "_accumulate_prediction", None)
    assert model.predict(ROWS).shape == (40,)


def test_a_forest_refuses_the_rows_that_the_stock_one_does():
    fast, stock, rows = forest(), forest(), ROWS.astype(np.float32)
    acceleration.accelerate(fast, OPTIONS)
    fast.predict(rows)  # The first call is compared.
    for odd in (rows[::-2], np.asfortranarray(rows)):
        assert np.array_equal(fast.predict_proba(odd), stock.predict_proba(odd))
    for bad in (rows[:, 1:], np.hstack([rows, rows]), rows[0], rows[None], rows + np.inf):
        with pytest.raises(ValueError) as refusal:
            stock.predict(bad)
        with pytest.raises(ValueError, match=re.escape(str(refusal.value)[:30])):
            fast.predict(bad)


def test_a_patched_tree_is_heard_and_a_hidden_change_is_caught(monkeypatch):
    model = forest()
    speedup = acceleration.accelerate(model, OPTIONS)
    before = model.predict_proba(ROWS)
    model.estimators_[0].predict_proba = lambda rows, check_input: np.full((len(rows), 3), 99.0)
    assert model.predict_proba(ROWS).min() >= 11
    del model.estimators_[0].predict_proba
    monkeypatch.setattr(trees, "_sum_in_order", lambda each: each[0])
    for _ in range(3):
        found = model.predict_proba(ROWS)
    assert (found == before).all() and "gone back to the stock path" in speedup.notes[0]


def test_the_default_hooks_batch_unasked_and_a_bad_row_fails_alone(script, stacks):
    model = script(LOADER, {"model.pkl": pickle.dumps(forest())})
    *good, bad = model.together([*lines(20), request("1,2,3,4,inf", CSV)])
    assert [each.json[0] for each in good] == forest().predict(ROWS[:20].astype("f4")).tolist()
    assert (bad.status, stacks[0]) == (400, 21)


@pytest.mark.parametrize("merge", [False, True])
def test_a_scripts_frames_are_batched_with_merge(script, stacks, merge):
    frame = pd.DataFrame({"size": X[:, 0], "kind": LABELS[1]})
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), ["kind"]), remainder="passthrough"
    )
    stock = make_pipeline(columns, ensemble.RandomForestClassifier(5)).fit(frame, X[:, 1] > 0)
    code = """
import json, pandas, pickle
class Holder: pass
def model_fn(d):
    global HELD
    HELD = Holder()
    HELD.parts = {"model": pickle.load(open("model.pkl", "rb"))}
def input_fn(body, kind): return pandas.DataFrame([json.loads(body)])
def predict_fn(data, model): return HELD.parts["model"].predict_proba(data)
"""
    model = script(code, {"model.pkl": pickle.dumps(stock)}, batch={"merge": merge})
    answers = model.together([request(each) for each in frame[:9].to_dict("records")])
    assert [each.json[0] for each in answers] == stock.predict_proba(frame[:9]).tolist()
    assert max(stacks) == (9 if merge else 1)
    assert "all trees in one step" in model.description["acceleration"]


def centered(rows):
    return rows - rows.mean(axis=0)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(preprocessing.FunctionTransformer(centered), ensemble.ExtraTreesRegressor(3)),
        linear_model.Ridge(),  # in float32
        neighbors.KNeighborsRegressor(),
        dummy.DummyClassifier(strategy="uniform"),
    ],
)
def test_others_are_not_batched_unasked(script, model):
    saved = pickle.dumps(model.fit(X.astype("f4"), SCORE.round().astype("f4")))
    assert script(LOADER, {"model.pkl": saved}).description["batching"].startswith("not batched")


def test_every_listed_estimator_treats_rows_alone():
    known, rows = dict(all_estimators()), np.abs(ROWS[:, :4]).astype("f4")
    for name in sorted((estimators._EXACT | estimators._PRODUCTS) & known.keys()):
        options = {"handle_unknown": "ignore"} if name == "OneHotEncoder" else {}
        model = known[name](**options).fit(np.abs(X[:, :4]).round(), LABELS[0] * 1)
        assert estimators.is_row_wise(model), name
        step = getattr(model, "predict", None) or model.transform
        given = rows.round().clip(0, 2) if "Encoder" in name else rows
        whole, *parts = (step(each) for each in [given, *given[:, None]])
        whole, *parts = (
            each.toarray() if hasattr(each, "toarray") else each for each in [whole, *parts]
        )
        assert np.allclose(whole, np.concatenate(parts), rtol=0, atol=1e-9), name


def test_a_pipeline_has_only_the_methods_that_it_had():
    regressor = make_pipeline(linear_model.LinearRegression()).fit(X, SCORE)
    for model in (make_pipeline(forest()), regressor):
        acceleration.accelerate(model, OPTIONS)
    assert not hasattr(regressor, "predict_proba")
    assert not hasattr(make_pipeline(preprocessing.StandardScaler()), "predict")


@given(st.integers(0, 2**32))
def test_plain_numbers_are_read_as_by_the_full_reader(seed):
    chance = random.Random(seed)
    cells = ["1", "-2.5", "1e3", " 0.1 ", "9007199254740993", repr(chance.gauss(0, 1e-9))]
    cells += [".5", "3.", "+7", "-0", "1e999", "007", "", "1.2.3", "e", "1 2"]
    ends = ["\n", "\r\n", "\r", "\n\n", "\n \n"]
    weights, width = [9] * 6 + [1] * 10, chance.randint(1, 3)
    content = "".join(
        ",".join(chance.choices(cells, weights, k=width + (chance.random() < 0.05)))
        + chance.choices(ends, [9, 9, 1, 1, 1])[0]
        for _ in range(chance.randint(1, 3))
    )

    def read():
        try:
            both = tables.read_array(content, numeric=True), tables.read_numbers(content, None, "")
            return [(found.dtype, found.shape, found.tobytes()) for found in both]
        except RequestError as error:
            return error.message

    quick = read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "plain_numbers", lambda _: None)
        assert read() == quick


def test_in_a_worker_a_burst_with_bad_rows_gets_each_callers_own_answer(spawn, tmp_path):
    model = spawn(write(tmp_path, {"inference.py": LOADER, "model.pkl": pickle.dumps(forest())}))

    def burst():
        return [request("1,x", CSV), *lines(20), request("1,2", CSV)]

    alone = [model.together([each])[0] for each in burst()]
    assert [each.status for each in alone] == [400, *[200] * 20, 400]
    found = model.together(burst())
    assert [each.status for each in found] == [each.status for each in alone]
    assert [each.body for each in found[1:-1]] == [each.body for each in alone[1:-1]]
    model.until(requests=0)
