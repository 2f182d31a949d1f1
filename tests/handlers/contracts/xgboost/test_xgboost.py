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
from rehost.handlers.contracts.xgboost import boosters, release, rows
from support import ASSETS, CSV, JSON, REPOSITORY, close_to, releases, write
from support.local import planned, request

GOLDEN = REPOSITORY / "tests/golden/xgboost"
CASES = list(map(json.loads, (GOLDEN / "cases.jsonl").read_text().splitlines()))
INPUTS = REPOSITORY / "tests/inputs"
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
        TWO_ROWS.replace("\n", "\r"),
    ],
)
def test_csv_as_people_save_it(serve, body):
    assert numbers(serve()(body, "Text/CSV; charset=utf-8")) == close_to(SCORES, 1e-6)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (TWO_ROWS.encode("utf-16"), "charset=utf-16"),
        (TWO_ROWS + "\n,,,", "Line 3 of the CSV has only empty cells"),
        ("1\n\n2", "Line 2 of the CSV has only empty cells"),
        (TWO_ROWS.replace("\n", ",\n") + ",", "separator at the end"),
    ],
)
def test_csv_that_is_ambiguous_names_the_cause(serve, body, cause):
    answer = serve()(body, CSV)
    assert (answer.status in (400, 415), cause in answer.text) == (True, True), answer.text


def test_absent_features_are_missing_and_not_zero(serve):
    booster = xgboost.Booster(model_file=BINARY / "xgboost-model.json")
    missing, zero = (
        booster.predict(xgboost.DMatrix([[gap, 0.8, gap, gap]]))[0] for gap in (np.nan, 0)
    )
    assert abs(missing - zero) > 0.01
    model = serve()
    for body in (",0.8,,", "nan,0.8", "\t0.8\t\t", "\t0.8\t\t\t\r\n", "\t0.8", ";0,8;;"):
        assert numbers(model(body, CSV)) == close_to([missing], 1e-6)
    for body in ("\t0.8\t\t\n\t0.8\t\t\n", ",0.8\r,0.8"):
        assert numbers(model(body, CSV)) == close_to([missing] * 2, 1e-6)
    for body, kind in (("1:0.8", LIBSVM), ("0 1:0.8", None)):
        assert numbers(model(body, kind)) == close_to([missing], 1e-6)
    assert numbers(model("0:0 1:0.8 2:0 3:0", LIBSVM)) == close_to([zero], 1e-6)
    assert numbers(serve(image="3.2-0")("2:0.8", LIBSVM)) == close_to([missing], 1e-6)


def test_early_stopping_counts_only_in_the_images_that_heeded_it(serve):
    early = GOLDEN / "models/early-stopped"
    booster = xgboost.Booster(model_file=early / "xgboost-model.json")
    every_round = booster.predict(xgboost.DMatrix(rows.from_csv(TWO_ROWS, CSV))).tolist()
    assert numbers(serve(early, "3.0-5")(TWO_ROWS, CSV)) == close_to(every_round, 1e-6)
    assert numbers(serve(early)(TWO_ROWS, CSV)) != close_to(every_round, 1e-3)


def test_the_best_round_counts_only_where_the_container_could_see_it(serve, tmp_path):
    booster = trained("reg:squarederror", lambda x: x[:, 0])
    matrix = xgboost.DMatrix(rows.from_csv(TWO_ROWS, CSV))
    best, whole = (booster.predict(matrix, iteration_range=(0, n)).tolist() for n in (2, 4))
    booster.set_attr(best_iteration="1")  # From 2.0 xgboost writes no best_ntree_limit.
    saved = write(tmp_path / "json", {"xgboost-model": bytes(booster.save_raw("json"))})
    assert numbers(serve(saved, "1.7-1")(TWO_ROWS, CSV)) == close_to(whole, 1e-6)
    booster.best_ntree_limit = 2  # A pickle of 1.x keeps this, in any image.
    pickled = write(tmp_path / "pickle", {"xgboost-model": pickle.dumps(booster)})
    assert numbers(serve(pickled, "3.2-0")(TWO_ROWS, CSV)) == close_to(best, 1e-6)


def test_without_an_image_libsvm_is_answered_only_where_the_images_agree(load, serve):
    model = load(BINARY, libraries="server")
    answer = model("1:0.9 2:0.1", LIBSVM)
    assert (answer.status, "`image`" in answer.text) == (400, True)
    assert model("0:0.9 1:0.1", LIBSVM).text == model("0.9,0.1", CSV).text
    assert serve(image="3.2-0")("1:0.9 2:0.1", LIBSVM).text == model("0.9,0.1", CSV).text
    assert serve(image="3.0-5")("1:0.9 2:0.1", LIBSVM).text == model(",0.9,0.1", CSV).text
    for name in "binary-legacy-1.7", "binary-pickle-1.2":  # Image 3.2-0 cannot read these.
        assert release.shifts_libsvm(planned(GOLDEN / "models" / name).archive) is False


def test_without_an_image_a_scripts_libsvm_is_answered_only_where_they_agree(load):
    model = load(GOLDEN / "models/script", libraries="server")
    assert model("1 0:0.5 1:-1.2 2:0.3 3:2.0", LIBSVM).json == close_to(SCORES[:1])
    for body in "1 1:0.5 2:-1.2", "1 0:0.5 2:0.3", "0:0.5 1:-1.2", "0:1 0:0.5 1:-1.2":
        answer = model(body, LIBSVM)
        assert (answer.status, "`image`" in answer.text) == (400, True), body


SAVES_WITH_1_7 = """
import numpy as np, os, pickle, xgboost as xgb
data = np.random.default_rng(0).normal(size=(90, 4))
settings = {"objective": "multi:softprob", "num_class": 3, "nthread": 1}
booster = xgb.train(settings, xgb.DMatrix(data, np.arange(90) % 3), 4)
for folder, best in ("whole", 3), ("early", 2):
    booster.set_attr(best_iteration=str(best), best_ntree_limit=str(best + 1), best_score="0.5")
    for form in "deprecated", "json", "ubj", "pickle":
        os.makedirs(f"{folder}-{form}")
        with open(f"{folder}-{form}/xgboost-model", "wb") as file:
            file.write(pickle.dumps(booster) if form == "pickle" else booster.save_raw(form))
"""


def test_without_an_image_settings_on_which_the_images_disagree_are_refused(tmp_path):
    python = releases.folder_of("sagemaker-xgboost:1.7-1") / "bin/python"
    subprocess.run([python, "-I", "-c", SAVES_WITH_1_7], cwd=tmp_path, check=True)
    for form in "deprecated", "json", "ubj":
        planned(tmp_path / f"whole-{form}")
        planned(tmp_path / f"early-{form}", image="sagemaker-xgboost:1.7-1")
        with pytest.raises(LoadError, match="stopped early.*`image`"):
            planned(tmp_path / f"early-{form}")
    planned(tmp_path / "early-pickle")

    for form in "deprecated", "json":
        shutil.copy(tmp_path / f"whole-{form}/xgboost-model", tmp_path / f"whole-{form}/another")
    planned(tmp_path / "whole-json")  # Only images with ensembles can read it.
    planned(tmp_path / "whole-deprecated", env={"SAGEMAKER_INFERENCE_ENSEMBLE": "true"})
    with pytest.raises(LoadError, match="several models.*`image`"):
        planned(tmp_path / "whole-deprecated")

    with pytest.raises(LoadError, match="SAGEMAKER_INFERENCE_OUTPUT.*`image`"):
        planned(INPUTS / "xgb_protocol0", env={"SAGEMAKER_INFERENCE_OUTPUT": "predicted_label"})


def test_a_pickle_of_protocol_0_is_served(spawn):
    case = json.loads((INPUTS / "xgb_protocol0.expected.json").read_text())
    body = "\n".join(",".join(map(str, row)) for row in case["rows"])
    model = spawn(INPUTS / "xgb_protocol0", env=releases.PIP)
    assert numbers(model(body, CSV)) == close_to(case["expected"], 1e-6)


def test_both_ways_out_for_a_pickled_classifier_work(load, tmp_path):
    source = INPUTS / "xgb_wrapper_pickle"
    with pytest.raises(LoadError, match="contract: sklearn.*get_booster") as raised:
        planned(source)
    classifier = pickle.loads((source / "model.pkl").read_bytes())
    data = np.random.default_rng(0).random((8, classifier.n_features_in_)).round(2)
    body = "\n".join(",".join(map(str, row)) for row in data)

    script = "\n".join(re.findall(r"`((?:import|def) .*?)`", str(raised.value)))
    folder = write(shutil.copytree(source, tmp_path / "a"), {"code/inference.py": script})
    model = load(folder, contract="sklearn", libraries="server")
    assert model(body, CSV).json == classifier.predict(data).tolist()
    with pytest.raises(LoadError, match="cannot take the DMatrix"):
        load(folder, contract="xgboost", libraries="server")

    classifier.get_booster().save_model(write(tmp_path / "b", {}) / "xgboost-model")
    found = numbers(load(tmp_path / "b", libraries="server")(body, CSV))
    assert found == close_to(classifier.predict_proba(data)[:, 1].tolist(), 1e-6)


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
    booster.set_attr(best_iteration="4", best_ntree_limit="5")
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
        assert rows.from_recordio(body).ndim == 2
    except RequestError as error:
        assert error.status == 400


@given(st.text("0123456789:,;. -e\n\tnaif", min_size=1, max_size=30))
def test_any_text_is_rows_or_a_clear_error(text):
    for read in (
        lambda: rows.from_csv(text, CSV),
        lambda: rows.counted_from_one(rows.from_libsvm(text)),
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
    assert "not README.md" in " ".join(planned(stray).plan.warnings)
    assert numbers(load(stray, libraries="server")(TWO_ROWS, CSV)) == close_to(SCORES)


def test_a_file_that_an_older_release_would_misread_is_refused(spawn, tmp_path):
    trained("reg:squarederror", lambda x: x[:, 0] + 50).save_model(tmp_path / "m.json")
    write(tmp_path, {"inference.py": LOADS_BOOSTER})
    for program in ("", "inference.py"):
        env = releases.PIP | {"SAGEMAKER_PROGRAM": program}
        with pytest.raises(
            LoadError, match="saved by xgboost 3.2.0, and 1.7.4 would predict wrongly"
        ):
            spawn(tmp_path, image="sagemaker-xgboost:1.7-1", env=env)


def test_planning_tells_which_files_an_images_xgboost_cannot_read(tmp_path):
    trained("reg:squarederror", lambda x: x[:, 0]).save_model(tmp_path / "m.json")
    for source, good, bad in [
        (tmp_path, "3.2-0", "3.0-5"),
        (GOLDEN / "models/binary-legacy-1.7", "3.0-5", "3.2-0"),
        (GOLDEN / "models/binary-pickle-1.2", "3.0-5", "3.2-0"),
        (INPUTS / "xgb_protocol0", "0.90-2", "1.7-1"),
    ]:
        assert not planned(source, image=f"sagemaker-xgboost:{good}").plan.recipe.report.problems
        (problem,) = planned(source, image=f"sagemaker-xgboost:{bad}").plan.recipe.report.problems
        assert f"image {bad} cannot read" in problem


def test_a_script_with_the_containers_imports(serve, tmp_path):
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
    folder = write(tmp_path, {"code/inference.py": LOADS_BOOSTER + code})
    assert planned(folder).plan.contract == "xgboost"
    model = serve(folder, SAGEMAKER_PROGRAM="inference.py")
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


def test_an_image_runs_a_script_only_if_it_is_named(load, serve, tmp_path):
    folder = GOLDEN / "models/script"
    image = {"image": "sagemaker-xgboost:1.7-1", "libraries": "server"}
    for model in (
        serve(folder),
        serve(folder, SAGEMAKER_SUBMIT_DIRECTORY=str(folder / "code")),
        load(folder, libraries="server", env={"SAGEMAKER_PROGRAM": ""}),
    ):
        assert model(TWO_ROWS, CSV).text.count("\n") == 2
    for model in (
        serve(folder, SAGEMAKER_PROGRAM="inference.py"),
        load(folder, script=str(folder / "code"), **image),
        load(folder, libraries="server"),
    ):
        assert model(TWO_ROWS, CSV).json == close_to(SCORES)
    with pytest.raises(LoadError, match="set SAGEMAKER_PROGRAM to inference.py"):
        planned(write(tmp_path, {"code/inference.py": LOADS_BOOSTER, "m.txt": ""}), **image)
