"""Models that MLflow 1, 2 and 3 saved, in real workers beside the servers of those releases."""

import http.client
import json
import re
import shutil
from contextlib import closing
from dataclasses import dataclass

import pandas as pd
import pytest
from rehost.configs.transform import Transform
from rehost.deployments.jobs.transform import files, reading
from rehost.deployments.jobs.transform.scoring import Scorer
from support import CSV, JSON, mlflow_models, releases, write
from support.local import request
from support.workers import spawned, spawned_collection

ENV = {
    "SERVING_MODEL_CONFIG": '{"changed": 2}',
    "PREDICTIONS_WRAPPER_ATTR_NAME": "wrapped",
    "TOKEN": 'a-"privé"-value',
}
PARQUET = "application/vnd.apache.parquet"
ROW = {"n": 1, "x": 2.5, "flag": True, "code": "a"}
SPLIT = {"columns": ["b", "a"], "index": [7], "data": [[1, 2.5]]}
POINTS = [[0.3, -1.0], [0.1, 0.2]]


@dataclass
class Pair:
    release: str
    folder: object
    ports: dict
    collection: object

    def ours(self, model, body=b"", kind=JSON, **fields):
        target = {"x-amzn-sagemaker-target-model": f"{model}.tar.gz"}
        return self.collection(body, kind, headers=target, **fields)

    def theirs(self, model, body=b"", kind=JSON, method="POST", path="/invocations"):
        asked = request(body, kind)
        with closing(http.client.HTTPConnection("127.0.0.1", self.ports[model])) as connection:
            connection.request(method, path, asked.body, asked.headers)
            reply = connection.getresponse()
            return reply.status, reply.getheader("content-type"), reply.read()

    def records(self, *rows, **more):
        return list(rows) if self.release < "2" else {"dataframe_records": list(rows), **more}

    def agreed(self, model, body, kind=JSON):
        """The status, and the prediction or the error, once both servers have given the same."""
        status, content_type, content = self.theirs(model, body, kind)
        ours = self.ours(model, body, kind)
        assert (ours.status, ours.content_type) == (status, content_type), (body, ours.text)
        assert _comparable(ours.body) == _comparable(content), body
        if status != 200:
            return status, ours.text
        value = ours.json
        return status, value.get("predictions", value.get("wrapped", value))


def _comparable(body):
    """Without what differs between processes: paths in a trace, and the order of a set."""
    text = re.sub(r', "stack_trace": ".*"', "", body.decode())
    return re.sub(r"[{\[]'\w+'(, '\w+')+[}\]]", lambda found: str(sorted(found[0])), text)


@pytest.fixture(scope="module", params=mlflow_models.RELEASES)
def pair(request, tmp_path_factory):
    saved, packed = tmp_path_factory.mktemp("saved"), tmp_path_factory.mktemp("packed")
    with mlflow_models.served(request.param, saved, ENV) as ports:
        for name in ports:
            shutil.make_archive(packed / name, "gztar", saved / name)
        with spawned_collection(packed, env=ENV | releases.PIP) as collection:
            yield Pair(request.param, saved, ports, collection)


def test_each_form_of_request_gets_the_real_servers_answer(pair):
    parquet = pd.DataFrame([ROW]).to_parquet()
    bodies = [
        *[(body, JSON) for body in (
            [ROW], SPLIT, {"dataframe_split": SPLIT}, {"dataframe_records": [ROW, ROW]},
            {"inputs": POINTS}, {"instances": POINTS}, {"inputs": [ROW]}, {"instances": [ROW]},
            {"inputs": {"a": [1, 2]}}, {"inputs": [1], "instances": [1]}, {"inputs": "é"},
            {"prompt": "hello", "scale": 2}, {"messages": [{"role": "user", "content": "a"}]},
            {"dataframe_records": [ROW] * 2000}, [ROW] * 2000, {}, 7, b"", b"{", b'{"inputs": [NaN]}',
            b'\xef\xbb\xbf{"inputs": [1]}',
        )],
        ([ROW], f"{JSON}; format=pandas-records"), (SPLIT, f"{JSON}; format=pandas-split"),
        (SPLIT, "application/json-numpy-split"), ({"inputs": [1]}, f"{JSON}; charset=UTF-8"),
        ({"inputs": [1]}, f"{JSON}; charset=latin-1"), ({"inputs": [1]}, "Application/JSON"),
        ("n,x,flag,code\n1,2.5,true,a\n", CSV), ("\ufeffn,x,flag,code\r\n1,2,False,é\r\n\r\n", CSV),
        ("", CSV), ('a,"b\n1', CSV), ("1", "text/plain"), (parquet, PARQUET), (b"PAR1", PARQUET),
    ]  # fmt: skip
    statuses = {pair.agreed(name, *each)[0] for name in ("plain", "signed") for each in bodies}
    assert statuses >= {200, 400, 415}


def test_each_kind_of_result_is_written_as_the_real_server_writes_it(pair):
    def result(order):
        return pair.agreed("plain", pair.records({"do": order}))

    assert str(result("array")) == "(200, [[0.10000000149011612, nan]])"
    assert result("frame") == (200, [{"a": 1}, {"a": 2}])
    assert result("series") == (200, [{"0": 1}])
    assert result("bytes") == (200, ["YWJj\n"])
    assert result("refuse")[0] == (400 if pair.release < "2" else 500)
    config = None if pair.release < "2" else {"kept": 1, "changed": 2}
    assert result("facts") == (200, ["code", "artifact", config])


def test_the_quiet_rules_of_each_release_are_kept(pair):
    def seen(model, body, kind=JSON):
        status, value = pair.agreed(model, body, kind)
        return value if status == 200 else status

    def row(**changes):
        return seen("signed", pair.records(ROW | changes))["rows"][0]

    backwards = dict(reversed((ROW | {"more": 0}).items()))
    assert seen("signed", pair.records(backwards))["rows"] == [["1", "2.5", "True", "a"]]
    assert seen("plain", pair.records(backwards))["rows"] == [["0", "a", "True", "2.5", "1"]]
    assert seen("signed", pair.records({"n": 1})) == 400
    assert (row(n=1.9)[0], row(flag="false")[2]) == ("1", "True")
    assert (row(flag=None)[2] == "False") == (pair.release < "3")
    assert seen("signed", "n,x,flag,code\n1.9,2,true,a", CSV) == 400
    padded = "n,x,flag,code\n1,2,true,007"
    assert [seen(name, padded, CSV)["rows"][0][3] for name in ("signed", "plain")] == ["007", "7"]
    assert seen("plain", "1,2\n3,4", CSV)["rows"] == [["3", "4"]]
    dated = seen("plain", pair.records({"date": "2024-01-02"}))
    assert dated["columns"][0][1].startswith("datetime") == (pair.release < "2")
    if pair.release > "2":
        assert seen("signed", pair.records(ROW, params={"other": 1}))["params"] == {"scale": 1.5}
        assert seen("signed", pair.records(ROW, params={"scale": 3}))["params"] == {"scale": 3}
        assert seen("signed", pair.records(ROW, params={"scale": "a"})) == 400


def test_flavors_answer_by_their_own_method(pair):
    if pair.release < "2":
        # The forest's fast path is checked against the stock one at first, so this goes past that.
        for step in range(40):
            status, shares = pair.agreed("flavor", {"inputs": [[step / 20 - 1, 0.1], *POINTS]})
            assert (status, sum(shares[0])) == (200, pytest.approx(1))
    elif pair.release < "3":
        assert pair.agreed("flavor", {"inputs": ["a", "b"]}) == (200, ["A", "B"])
    else:
        assert pair.agreed("flavor", {"inputs": [[2, -2], [-2, 2]]}) == (200, [1, 0])
    assert pair.agreed("flavor", {"inputs": [[1, 2, 3]]})[0] == 400


def test_a_fault_has_the_real_status_and_names_its_cause_but_no_secret(pair):
    faults = [({"do": "object"}, JSON, "JSON serializable"), (ROW, None, "no Content-Type")]
    for row, kind, cause in faults:
        ours = pair.ours("plain", pair.records(row), kind)
        assert ours.status == pair.theirs("plain", pair.records(row), kind)[0] == 500
        assert cause in ours.text
    body = pair.records({"do": "raise"})
    ours, (status, _, theirs) = pair.ours("plain", body), pair.theirs("plain", body)
    assert ours.status == status == 400 and "priv" not in ours.text
    assert ("failed with ***" in ours.text) == (b"priv" in theirs)


@pytest.mark.parametrize("path", ["/version", "/health"])
def test_the_other_routes_answer_as_the_real_ones(pair, path):
    ours = pair.ours("plain", method="GET", path=path)
    real = pair.theirs("plain", method="GET", path=path)
    assert (ours.status, ours.content_type, ours.body) == real
    assert ours.text == (pair.release if path == "/version" else "\n")


def test_requests_at_the_same_moment_are_not_joined(pair):
    target = {"x-amzn-sagemaker-target-model": "plain.tar.gz"}
    asked = [request(pair.records(*[{"do": "count"}] * n), headers=target) for n in range(1, 9)]
    counts = [list(each.json.values()) for each in pair.collection.together(asked)]
    assert counts == [[[n]] for n in range(1, 9)]


def test_a_small_body_cannot_fill_the_memory(pair):
    count = 20_000
    ragged = {"data": [[0] * count, *[[]] * count]}
    bodies = [
        (pair.records(*({str(n): 0} for n in range(count))), JSON),
        ({"dataframe_split": ragged}, JSON),
        ({"index": [0] * count, "columns": [0] * count, "data": 0}, JSON),
        ({"inputs": {"a": ["a" * count, *[""] * count]}}, JSON),
        ('"a\n",' + "," * count + "\n1" * count, CSV),
    ]
    for body in bodies:
        answer = pair.ours("plain", *body)
        assert (answer.status, "expands" in json.loads(answer.body)["message"]) == (413, True)
    assert pair.ours("plain", {"inputs": {"a": ["a" * count], "b": [0] * count}}).status == 200


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    folder = mlflow_models.write_model(tmp_path_factory.mktemp("sums"))
    with spawned(folder, env=releases.PIP | {"SAGEMAKER_BATCH": "true"}) as model:
        yield model


def transformed(model, folder, content, size=1, **settings):
    """The sums in a file's output, or why it has none."""
    given = {"input": str(write(folder, {"a.csv": content})), "output": "out", "content_type": CSV}
    job = Transform.parse({**given, "split_type": "Line", "assemble_with": "Line", **settings})
    inputs = [files.identified(each) for each in files.listed(job)]
    pieces = [piece for parcel in reading.parcels(inputs, job, size) for piece in parcel]
    model.run(Scorer([model.running], job).score(pieces)).result(100)
    if failure := next((each.failure for each in pieces if each.failure), None):
        return failure[0]
    replies = b"".join(each.data for each in pieces).splitlines()
    return [row["0"] for reply in replies for row in json.loads(reply)["predictions"]]


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({}, 3),
        ({"split_type": "None"}, 3),
        ({"max_payload_mb": 20 / 2**20}, 3),
        ({"batch_strategy": "SingleRecord"}, 3),
        ({"batch_strategy": "SingleRecord", "size": 30}, 3),
        ({"batch_strategy": "SingleRecord", "input_filter": "$[1:]"}, 2),
        ({"max_payload_mb": 20 / 2**20, "input_filter": "$[1:]"}, 2),
    ],
)
@pytest.mark.parametrize("start", ["a,b\n", "\ufeff\r\na,b\r\n\r\n"])
def test_a_transform_scores_every_row_of_a_csv_file(sums, tmp_path, start, settings, factor):
    content = start + "".join(f"{n},{2 * n}\n" for n in range(20))
    found = transformed(sums, tmp_path, content.encode(), **settings)
    assert found == [factor * n for n in range(20)]


@pytest.mark.parametrize(
    "settings", [{}, {"split_type": "None"}, {"batch_strategy": "SingleRecord"}]
)
def test_a_transform_refuses_a_csv_file_with_no_header(sums, tmp_path, settings):
    assert "line of column names" in transformed(sums, tmp_path, "0,1\n3,4\n", **settings)
    assert transformed(sums, tmp_path, "0,1,2\n3,4,5\n", **settings) == [12]


def test_the_description_names_the_release(sums):
    assert (sums.description["contract"], sums.description["mlflow"]) == ("mlflow", "3.19.0")
