"""Requests and replies."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehost.handlers.contracts.built_in import rows as row_blocks
from support import CSV, JSON, NPY, REPOSITORY, built_in, close_to, parsed
from support.built_in import LINES, RECORDIO, csv, dense, sparse, sparse_row
from support.local import request

RECORDED = REPOSITORY.parent / "shared/golden/built-in"
ONES = ",".join("1" * 12)
VERBOSE = "application/json; verbose=true"


def items(answer):
    (found,) = answer.json.values()
    return found


def lines(body):
    return "\n".join(map(json.dumps, body["instances"]))


@pytest.mark.skipif(not RECORDED.exists(), reason="Other people's models are not in the project.")
def test_the_answers_of_the_real_service(load):
    cases = list(map(json.loads, (RECORDED / "cases.jsonl").read_text().splitlines()))
    assert cases
    for case in cases:
        model = load(RECORDED / case["model"], image=case["image"])
        answer = model(case["body"], case["content_type"], case["accept"])
        if case["as_recorded"]:
            assert answer.text == case["response"]
        else:
            assert answer.json == close_to(json.loads(case["response"]), 1e-6)


def test_every_form_of_a_request_gets_the_formulas_answer(kind, rows):
    expected = close_to(list(map(kind.answer, rows)), 1e-5)
    mixed = [*sparse(rows[:40])["instances"], *dense(rows[40:])["instances"]]
    in_data = [{"data": {"features": {"values": row}}, "id": 1} for row in rows.tolist()]
    for body in (dense(rows), sparse(rows), {"instances": mixed}, {"instances": in_data}):
        assert items(kind.call(body)) == expected
        assert items(kind.call(f"{lines(body)}\r\n\n", "application/JSONLINES")) == expected
    answer = kind.call(csv(rows), CSV)
    if kind.algorithm == "factorization-machines":
        assert answer.status == 415
    else:
        assert items(answer) == expected


def test_every_form_of_a_reply(kind, rows):
    plain = kind.call(dense(rows))
    key = "projections" if kind.algorithm == "pca" else "predictions"
    assert (plain.content_type, plain.text) == (JSON, json.dumps({key: items(plain)}))
    assert list(map(type, items(plain)[0].values())) == [
        float if isinstance(each, float) else type(each) for each in kind.answer(rows[0]).values()
    ]
    in_lines = kind.call(dense(rows), accept=LINES)
    assert (in_lines.content_type, in_lines.text.count("\n")) == (LINES, len(rows))
    assert list(map(json.loads, in_lines.text.splitlines())) == close_to(items(plain), 1e-14)
    table = kind.call(dense(rows), accept=CSV)
    if len(items(plain)[0]) > 1 and kind.algorithm != "kmeans":
        assert (table.status, "order of score and predicted_label" in table.text) == (406, True)
    else:
        assert parsed(table.body, CSV) == [np.hstack([*e.values()]).tolist() for e in items(plain)]
    assert kind.call(dense(rows), accept=NPY).status == 406


def test_a_row_gets_the_same_bits_alone_in_a_batch_and_in_blocks(kind, rows, monkeypatch):
    for form in (dense, sparse):
        whole = items(kind.call(form(rows)))
        assert [items(kind.call(form([row])))[0] for row in rows] == whole
        asked = [request(form(part)) for part in np.array_split(rows, 23)]
        asked[5:5] = [request(form([[1, 2]])), request(form([[3e38] * 12]))]
        answers = kind.call.together(asked)
        assert answers.pop(5).status == 400
        assert answers.pop(5).body == kind.call(form([[3e38] * 12])).body
        assert [item for each in answers for item in items(each)] == whole
        with monkeypatch.context() as patch:
            patch.setattr(row_blocks, "BLOCK", 50)
            assert items(kind.call(form(rows))) == whole


def test_numbers_of_any_size_are_written_as_python_writes_them(load, tmp_path):
    values = [sign * 1.1 * 10.0**power for power in range(-44, 38) for sign in (1, -1)] + [0, 1e-4]
    model = load(built_in.linear(tmp_path, [[1]], [0]))
    scores = [{"score": each} for each in np.array(values, np.float32).tolist()]
    assert model(dense(np.c_[values])).text == json.dumps({"predictions": scores})
    assert model("0.1\n1e-7", CSV, LINES).text == (
        '{"score":0.100000001490116}\n{"score":1.0000000116860974e-07}\n'
    )


def test_a_probability_is_never_below_the_floor(load, tmp_path):
    model = load(built_in.linear(tmp_path, [[1, -1]], [0, 0], "multiclass_classifier"))
    expected = {"score": [float(np.float32(1e-10)), 1.0], "predicted_label": 1}
    assert items(model("-1e30", CSV)) == [expected]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ("\ufeff1,2\r\n3,4\r\n\r\n", CSV),
        (" 1, +2\n3.,.4e1", CSV),
        ('"1","2"\r"3","4"', CSV),
        ("1,0;2\n3;4,0", CSV),
        ("1,2\n3,4".encode("utf-16"), "text/csv; charset=utf-16"),
        ("1,2\n3,4", "text/CSV; label_size=0"),
        ("9,1,2\n9,3,4", "text/csv;label_size=1"),
        ('\ufeff{"instances": [{"features": [1, 2]}, {"data": {"features": [3, 4]}}]}', JSON),
        ({"instances": [sparse_row([1, 0], [2, 1], 2), sparse_row([], [3, 4], 2)]}, JSON),
    ],
)
def test_bodies_as_people_save_them(load, tmp_path, body, content_type):
    model = load(built_in.small(tmp_path))
    assert items(model(body, content_type)) == [{"score": 5.5}, {"score": 11.5}]


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        ("", CSV, "empty"),
        ("1,2", CSV, "Row 1 has 2 features, and the model has 12"),
        (f"{ONES},1", CSV, "13 features"),
        (f"{ONES}\n1", CSV, "Line 2"),
        (ONES.replace("1", "a"), CSV, "not a number"),
        (ONES[1:], CSV, "missing"),
        (f"nan{ONES[1:]}", CSV, "NaN"),
        (f"1e39{ONES[1:]}", CSV, "too large for float32"),
        (ONES.replace("1", "3e38"), CSV, "overflows"),
        (ONES, RECORDIO, "not RecordIO"),
        ("{", JSON, "not valid JSON"),
        ([[1] * 12], JSON, "instances"),
        ({"instances": []}, JSON, "no rows"),
        ({"instances": [[1] * 12]}, JSON, "Row 1 is not"),
        ({"instances": [{"features": [1] * 11}, {"features": [1] * 13}]}, JSON, "11 features"),
        ({"instances": [{"features": [[1]] * 12}]}, JSON, "Row 1 is not"),
        ({"instances": [{"features": [None] * 12}]}, JSON, "Row 1 is not"),
        ({"instances": [{"features": [np.inf] * 12}]}, JSON, "infinite"),
        (dense([[1] * 12]) | {"configuration": {"k": 2}}, JSON, "configuration"),
        ({"features": [1] * 12, "configuration": {"k": 2}}, LINES, "configuration"),
        (sparse_row([12], [1], 12), LINES, "A key is 12"),
        (sparse_row([2**64 - 1], [1], 12), LINES, "A key is"),
        (sparse_row([-1], [1], 12), LINES, "Row 1 is not"),
        (sparse_row([1.5], [1], 12), LINES, "Row 1 is not"),
        (sparse_row([1], [1], 10**15), LINES, f"{10**15} features"),
        (sparse_row([1, 2], [1], 12), LINES, "more keys than values"),
        (sparse_row([1, 2, 1], [1, 1, 1], 12), LINES, "same key twice"),
    ],
)
def test_a_bad_body_gets_the_services_400_and_the_cause(models, body, content_type, cause):
    answer = models["kmeans"].call(body, content_type)
    assert (answer.status, answer.content_type) == (400, "text/plain; charset=utf-8")
    assert answer.text.startswith("unable to evaluate payload provided") and cause in answer.text


def test_an_unknown_content_type_gets_415(models):
    assert [models["pca"].call(ONES, each).status for each in (None, NPY)] == [415, 415]


_KEYS = st.sampled_from(["data", "features", "keys", "values", "shape", "configuration"])
_VALUES = st.recursive(
    st.none() | st.integers(-1, 12) | st.integers() | st.floats() | _KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(_VALUES, _VALUES, st.text("01,;.-e \n\r", max_size=30))
def test_any_body_gets_an_answer_or_400(models, row, other, table):
    model = models["pca"].call
    for each in (row, {"features": row}, sparse_row(row, other, 12), sparse_row([1], [1], row)):
        assert model({"instances": [each]}).status in (200, 400)
    assert model(table, CSV).status in (200, 400)


def test_the_default_accept(load, tmp_path):
    model = load(built_in.small(tmp_path), env={"SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": CSV})
    assert [model("1,2", CSV, each).text for each in (None, "*/*")] == ["5.5\n", "5.5\n"]
    assert items(model("1,2", CSV, JSON)) == [{"score": 5.5}]


def test_factorization_stays_sparse_with_a_billion_features(load, tmp_path):
    last = 10**9 - 1
    weights = [1, 2], [[1, 2], [3, 4]]
    folder = built_in.factorization(tmp_path, 0.5, *weights, rows=[5, last - 1], features=10**9)
    model = load(folder)
    # Features that training never saw have no stored weights.
    asked = [([5, last - 1], [1, 2]), ([0, 5, 6, last], [9, 1, 9, 9]), ([], [])]
    tracemalloc.start()
    answer = model({"instances": [sparse_row(*each, 10**9) for each in asked]})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ([each["score"] for each in items(answer)], peak < 1e6) == ([27.5, 1.5, 0.5], True)


def test_a_factorization_score_of_one_half_is_labelled_one(load, tmp_path):
    model = load(built_in.factorization(tmp_path, 0, [1], [[1]], "binary_classifier"))
    assert items(model(dense([[0]]))) == [{"score": 0.5, "predicted_label": 1}]


def test_a_small_sparse_body_cannot_grow_without_bound(load, tmp_path):
    body = {"instances": [sparse_row([], [], 100_000)] * 3000}
    assert load(built_in.kmeans(tmp_path / "k", np.ones((1, 100_000))))(body).status == 413
    wide = load(built_in.pca(tmp_path / "p", np.ones((1, 10_000))))
    assert wide("1\n" * 2000, CSV).status == 413


def neighbours(load, folder, **env):
    points, labels = [[0], [1], [3], [7], [20], [21], [22]], [9, 4, 4, 9, 2, 2, 2]
    return load(built_in.knn(folder, points, labels, 4), env=env)


def test_what_is_not_known_of_knn_refuses_only_the_requests_that_need_it(load, tmp_path):
    model = neighbours(load, tmp_path)
    asked = [request("21\n0", CSV), request("21", CSV), request("21", CSV, VERBOSE)]
    tied, clear, verbose = model.together(asked)
    assert (tied.status, "row 2" in tied.text, "REHOST_KNN_TIES" in tied.text) == (400, True, True)
    assert items(clear) == [{"predicted_label": 2.0}]
    assert (verbose.status, "REHOST_KNN_DISTANCES" in verbose.text) == (406, True)


@pytest.mark.parametrize(
    ("ties", "label", "unit", "distances"),
    [("smallest", 4, "squared", [1, 4, 16, 64]), ("nearest", 9, "euclidean", [1, 2, 4, 8])],
)
def test_knn_with_the_users_choices(load, tmp_path, ties, label, unit, distances):
    model = neighbours(load, tmp_path, REHOST_KNN_TIES=ties, REHOST_KNN_DISTANCES=unit)
    accepts = VERBOSE, JSON, "application/jsonlines;verbose=True"
    verbose, plain, in_lines = model.together([request("-1", CSV, each) for each in accepts])
    expected = {"predicted_label": label, "distances": distances, "labels": [9, 4, 4, 9]}
    assert items(verbose) == [expected] == [in_lines.json]
    assert items(plain) == [{"predicted_label": label}]
