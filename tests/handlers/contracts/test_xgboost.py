import base64
import json
import math
import pickle
import re
import shutil
import struct
import subprocess

import numpy as np
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from rehost.configs import LoadError
from rehost.handlers import RequestError
from rehost.handlers.contracts.xgboost import boosters, recordio, rows
from support import ASSETS, CSV, JSON, REPOSITORY, close_to, releases, write
from support.local import planned, request

GOLDEN = REPOSITORY / "tests/golden/xgboost"
CASES = list(map(json.loads, (GOLDEN / "cases.jsonl").read_text().splitlines()))
BINARY = GOLDEN / "models/binary-json"
LIBSVM, RECORDIO = "text/libsvm", "application/x-recordio-protobuf"
TWO_ROWS, SCORES = "0.5,-1.2,0.3,2.0\n-1.5,0.8,-0.4,-0.7", [0.8448485, 0.1515621]
LOADS_BOOSTER = (
    "import xgboost\ndef model_fn(d): return xgboost.Booster(model_file=d + '/m.json')\n"
)
_NUMBER = re.compile(r"-?\d+\.\d+")


def numbers(answer):
    assert answer.status == 200, answer.body
    return list(map(float, _NUMBER.findall(answer.text)))


def assert_as_recorded(model, case):
    body = base64.b64decode(case["body"]) if case.get("body_encoding") else case["body"]
    answer = model(body, case["content_type"], case["accept"])
    assert answer.status == case["status"], answer.body
    if answer.status < 300:
        assert answer.content_type == case["response_content_type"]
        assert _NUMBER.sub("#", answer.text) == _NUMBER.sub("#", case["response"])
        found, expected = (
            list(map(float, _NUMBER.findall(t))) for t in (answer.text, case["response"])
        )
        assert found == close_to(expected, 1e-6)


@pytest.fixture
def serve(load):
    """On the server's xgboost, with the replies of this image."""

    def serve(source=BINARY, image="1.7-1", **env):
        return load(source, image=f"sagemaker-xgboost:{image}", libraries="server", env=env)

    return serve


def trained(objective, labels, **more):
    data = np.random.default_rng(0).normal(size=(200, 4))
    matrix = xgboost.DMatrix(data, labels(data))
    return xgboost.train({"objective": objective, **more}, matrix, 4)


@pytest.mark.parametrize(
    "case", [c for c in CASES if not re.search("legacy|pickle", c["id"])], ids=lambda c: c["id"]
)
def test_the_containers_answers_on_the_servers_xgboost(serve, case):
    assert_as_recorded(serve(GOLDEN / case["model"], case["image"], **case["env"]), case)


@pytest.mark.parametrize("image", ["1.7-1", "1.2-1"])
def test_the_containers_answers_on_its_own_xgboost(spawn, image):
    models = {}
    for case in (each for each in CASES if each["image"] == image):
        if (key := (case["model"], str(case["env"]))) not in models:
            env = releases.PIP | case["env"]
            models[key] = spawn(GOLDEN / case["model"], image=f"sagemaker-xgboost:{image}", env=env)
        assert_as_recorded(models[key], case)
        assert models[key].description["libraries"]["xgboost"].startswith(image[:3])


def test_batched_requests_get_their_own_answers_and_a_bad_one_fails_alone(serve):
    model, chance = serve(), np.random.default_rng(0)
    good = []
    for values in chance.normal(size=(12, 3, 4)).round(2):
        good.append(request("\n".join(",".join(map(str, row)) for row in values), CSV, JSON))
        good.append(request(f"1 1:{values[0, 0]} 2:{values[0, 1]}", LIBSVM))
        good.append(request(str(values[0, 0]), CSV))
    bad = [
        request("1,2,3,4,5", CSV),
        request("4:1", LIBSVM),
        request("1,inf", CSV),
        request("1,2", None),
    ]
    answers = model.together([*good[:5], *bad, *good[5:]])
    assert [answer.status for answer in answers[5:9]] == [400, 400, 415, 415]
    assert [a.body for a in answers[:5] + answers[9:]] == [
        model.together([r])[0].body for r in good
    ]
    assert model.handler.batched


@pytest.mark.parametrize(
    "body",
    [
        TWO_ROWS.replace(",", ";"),
        TWO_ROWS.replace(",", "\t") + "\n",
        TWO_ROWS.replace(",", " "),
        TWO_ROWS.replace(",", ", ").replace("\n", "\r\n"),
        "\ufeff" + TWO_ROWS.replace("\n", "\n\n"),
        TWO_ROWS.replace(",", ";").replace(".", ","),
        re.sub(r"[-.\d]+", r'"\g<0>"', TWO_ROWS),
        TWO_ROWS.encode("utf-16"),
    ],
)
def test_csv_as_people_save_it(serve, body):
    assert numbers(serve()(body, "Text/CSV; charset=utf-8")) == close_to(SCORES, 1e-6)


def test_absent_features_are_missing_and_not_zero(serve):
    booster = xgboost.Booster(model_file=BINARY / "xgboost-model.json")
    missing, zero = (
        booster.predict(xgboost.DMatrix([[gap, 0.8, gap, gap]]))[0] for gap in (np.nan, 0)
    )
    assert abs(missing - zero) > 0.01
    model = serve()
    for body, kind in ((",0.8,,", CSV), ("nan,0.8", CSV), ("1:0.8", LIBSVM), ("0 1:0.8", None)):
        assert numbers(model(body, kind)) == close_to([missing], 1e-6)
    assert numbers(model("0:0 1:0.8 2:0 3:0", LIBSVM)) == close_to([zero], 1e-6)
    assert numbers(serve(image="3.2-0")("2:0.8", LIBSVM)) == close_to([missing], 1e-6)


def test_early_stopping_counts_only_in_the_images_that_heeded_it(serve):
    early = GOLDEN / "models/early-stopped"
    booster = xgboost.Booster(model_file=early / "xgboost-model.json")
    every_round = booster.predict(xgboost.DMatrix(rows.from_csv(TWO_ROWS, CSV))).tolist()
    assert numbers(serve(early, "3.0-5")(TWO_ROWS, CSV)) == close_to(every_round, 1e-6)
    assert numbers(serve(early)(TWO_ROWS, CSV)) != close_to(every_round, 1e-3)


@pytest.mark.parametrize(
    "parameters",
    [
        {"objective": "binary:logistic"},
        {"objective": "multi:softprob", "num_class": 3},
        {"objective": "multi:softmax", "num_class": 3},
        {"objective": "count:poisson", "num_parallel_tree": 3},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]},
        {"booster": "dart", "rate_drop": 0.3},
        {"booster": "gblinear"},
    ],
)
def test_predicting_in_place_gives_the_same_bits(parameters):
    data = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    labels = data[:, 0] > data[:, 1]
    data[data > 1] = np.nan
    booster = xgboost.train(parameters, xgboost.DMatrix(data, labels), 8)
    booster.set_attr(best_iteration="4")
    whole, stopped = boosters.Model(booster), boosters.Model(booster)
    stopped.stop_at_best_round((1, 7))
    for model in whole, stopped:
        for given_rows in data[:1], data, data[:, ::-1]:
            (found,) = boosters.predict_each([model], given_rows)
            assert np.array_equal(found, model.predict(boosters.matrix_of(given_rows)))


def test_an_ensemble_votes_for_each_row_and_the_smallest_label_wins_a_tie(serve):
    folder, data = (
        GOLDEN / "models/ensemble-softmax",
        np.random.default_rng(1).normal(size=(300, 4)).round(2),
    )
    each = [
        xgboost.Booster(model_file=path).predict(xgboost.DMatrix(data))
        for path in sorted(folder.iterdir())
    ]
    votes = np.array(each, int).T
    assert any(len(set(row)) == 3 for row in votes)
    body = "\n".join(",".join(map(str, row)) for row in data)
    assert numbers(serve(folder)(body, CSV)) == [np.bincount(row).argmax() for row in votes]
    assert (
        numbers(serve(folder, SAGEMAKER_INFERENCE_ENSEMBLE="false")(body, CSV)) == each[0].tolist()
    )


def test_reply_shapes(serve):
    several, row = GOLDEN / "models/softprob-ubj", "0.5,-1.2,0.3,2.0"

    def shape(model, accept=None):
        answer = model(f"{row}\n{row}", CSV, accept)
        return _NUMBER.sub("#", answer.text), answer.content_type.partition(";")[0]

    assert shape(serve(several, "1.0-1"), JSON) == ("[#, #, #],[#, #, #]", CSV)
    assert shape(serve(), "application/jsonlines")[0] == '{"score": #}\n{"score": #}\n'
    assert shape(serve(SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT=JSON), "*/*")[1] == JSON
    assert shape(serve(SAGEMAKER_MULTI_MODEL="true")) == ("[#, #]", JSON)
    selecting = serve(SAGEMAKER_INFERENCE_OUTPUT="Raw_Scores,typo,probability,predicted_label")
    (found,) = selecting(row, CSV, JSON).json["predictions"]
    assert math.isnan(found.pop("typo"))
    assert found == close_to(
        {"predicted_label": 1, "probability": SCORES[0], "raw_scores": [1 - SCORES[0], SCORES[0]]}
    )


def test_recordio_as_sagemakers_own_library_writes_and_reads_it(serve, tmp_path):
    code = """
import io, sys, numpy, scipy.sparse
from sagemaker.amazon import common
data = numpy.array([[0.5, -1.2, 0.3, 2.0], [-1.5, 0.8, -0.4, -0.7]])
for name, write, value in [
    ("dense", common.write_numpy_to_dense_tensor, data),
    ("whole", common.write_numpy_to_dense_tensor, numpy.array([[-1, 2, 0, -3]])),
    ("sparse", common.write_spmatrix_to_sparse_tensor, scipy.sparse.csr_matrix([[0, 0.8, 0, 0]], dtype="float32")),
]:
    with open(name, "wb") as file: write(file, value)
print([{k: list(v.float32_tensor.values) for k, v in r.label.items()} for r in common.read_records(open("reply", "rb"))])
"""
    model = serve(SAGEMAKER_INFERENCE_OUTPUT="predicted_label,probability")
    (tmp_path / "reply").write_bytes(model(TWO_ROWS, CSV, RECORDIO).body)
    printed = subprocess.check_output(
        [ASSETS / "sdk2/bin/python", "-c", code], cwd=tmp_path, text=True
    )
    assert json.loads(printed.splitlines()[-1].replace("'", '"')) == close_to(
        [{"predicted_label": [float(p > 0.5)], "probability": [p]} for p in SCORES]
    )
    for name, same in (("dense", TWO_ROWS), ("whole", "-1,2,0,-3"), ("sparse", ",0.8,,")):
        assert model((tmp_path / name).read_bytes(), RECORDIO).text == model(same, CSV).text


@given(st.binary(max_size=40), st.booleans())
def test_any_bytes_are_records_or_a_clear_error(content, is_framed):
    body = struct.pack("<II", 0xCED7230A, len(content)) + content if is_framed else content
    try:
        assert recordio.read(body).ndim == 2
    except RequestError as error:
        assert error.status == 400


@given(st.text("0123456789:,;. -e\n\tnaif", min_size=1, max_size=30))
def test_any_text_is_rows_or_a_clear_error(text):
    for read in (
        lambda: rows.from_csv(text, CSV),
        lambda: rows.from_libsvm(text, True),
        lambda: rows.from_libsvm_file(text)[0],
    ):
        try:
            assert read().ndim == 2
        except RequestError as error:
            assert error.status == 400


def test_files_that_cannot_be_served_say_why(serve, load, tmp_path):
    whole = (BINARY / "xgboost-model.json").read_bytes()
    wrapped = xgboost.XGBClassifier(n_estimators=1).fit([[0], [1]], [0, 1])
    for number, (files, reason) in enumerate([
        ({"xgboost-model": b"not a model"}, "not an XGBoost model in any format"),
        ({"xgboost-model": whole[:2000]}, "cannot read xgboost-model. It may be damaged"),
        ({"xgboost-model-0": whole, "xgboost-model-1": b""}, "xgboost-model-1 is not"),
        ({"xgboost-model": pickle.dumps(wrapped)}, "XGBClassifier.*save_model"),
    ]):  # fmt: skip
        with pytest.raises(LoadError, match=reason):
            load(write(tmp_path / str(number), files))
    with pytest.raises(LoadError, match="cannot read xgboost-model. It was saved by 1.7"):
        serve(GOLDEN / "models/binary-legacy-1.7")
    stray = write(tmp_path / "stray", {"xgboost-model": whole, "README.md": "hello"})
    assert "not README.md" in planned(stray).plan.warnings[0]
    assert numbers(load(stray)(TWO_ROWS, CSV)) == close_to(SCORES)


def test_a_file_that_an_older_release_would_misread_is_refused(spawn, tmp_path):
    trained("reg:squarederror", lambda x: x[:, 0] + 50).save_model(tmp_path / "m.json")
    for files in ({}, {"code/inference.py": LOADS_BOOSTER}):
        with pytest.raises(
            LoadError, match="saved by xgboost 3.2.0, and 1.7.4 would predict wrongly"
        ):
            spawn(write(tmp_path, files), image="sagemaker-xgboost:1.7-1", env=releases.PIP)


def test_a_script_with_the_containers_imports(load, tmp_path):
    code = """
import sagemaker_xgboost_container.encoder as xgb_encoders
from sagemaker_containers import entry_point
from sagemaker_xgboost_container import distributed
from sagemaker_xgboost_container.data_utils import get_dmatrix
def input_fn(body, kind):
    return xgb_encoders.libsvm_to_dmatrix(body) if "svm" in kind else xgb_encoders.decode(body, kind)
def predict_fn(matrix, model): return model.predict(matrix)
"""
    shutil.copy(BINARY / "xgboost-model.json", tmp_path / "m.json")
    model = load(write(tmp_path, {"code/inference.py": LOADS_BOOSTER + code}))
    assert model.description["contract"] == "xgboost"
    assert model(TWO_ROWS + "\n", CSV).json == close_to(SCORES)
    # The first item is the label, and narrow rows are widened.
    assert model("0:0.5 1:0.8", LIBSVM).json == model(",0.8,,", CSV).json
    assert model("[1]", JSON).status == 415


@pytest.mark.parametrize(
    ("code", "contract"),
    [
        ("", "xgboost"),
        ("def input_fn(b, c): return xgboost.DMatrix(b)", "xgboost"),
        ("def predict_fn(d, m): return m.predict(xgboost.DMatrix(d))", "sagemaker"),
        ("import joblib\ndef transform_fn(m, b, c, a): pass", "sklearn"),
    ],
)
def test_a_script_that_needs_no_default_of_this_container_keeps_its_contract(
    tmp_path, code, contract
):
    assert (
        planned(write(tmp_path, {"inference.py": LOADS_BOOSTER + code})).plan.contract == contract
    )


def test_another_librarys_booster_is_not_taken_for_xgboosts(tmp_path):
    code = "import lightgbm\ndef model_fn(d): return lightgbm.Booster()\ndef predict_fn(d, m): pass"
    assert planned(write(tmp_path, {"inference.py": code})).plan.contract == "sagemaker"


def test_an_empty_program_means_the_built_in_algorithm(serve):
    assert serve(GOLDEN / "models/script")(TWO_ROWS, CSV).json == close_to(SCORES)
    assert (
        serve(GOLDEN / "models/script", SAGEMAKER_PROGRAM="")(TWO_ROWS, CSV).text.count("\n") == 2
    )
