"""Requests and replies, against the answers of a real Triton 2.51."""

import base64
import gzip
import json
import struct
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from rehost.handlers.contracts.triton.tensors import DTYPES
from support import write
from support.local import loaded, request
from support.over_http import over_http
from support.triton import DEFAULT, GOLDEN, body, outputs, python_model, tensor

CASES = [json.loads(line) for line in (GOLDEN / "cases.jsonl").read_text().splitlines()]
# Triton calls these its own fault.
CALLERS_FAULTS = {"gzip", "bad-count", "bad-fraction", "bad-syntax"}
BINARY = "application/vnd.sagemaker-triton.binary+json;json-header-size="
QUICK = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def content(case, key):
    text = case.get(key, "")
    return base64.b64decode(text) if f"{key}_encoding" in case else text.encode()


def parsed(reply):
    """The JSON in its order, and the bytes after it. Triton spells some doubles differently."""
    head, end = json.JSONDecoder(object_pairs_hook=list).raw_decode(reply.decode("latin-1"))
    return head, reply[end:]


class TestGolden:
    @pytest.fixture(scope="class")
    def model(self):
        with loaded(GOLDEN / "repository", env={DEFAULT: "double"}) as model:
            yield model

    @pytest.fixture(scope="class")
    def address(self, model):
        with over_http(model) as url:
            yield url.removeprefix("http://")

    @pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
    def test_the_answer_is_tritons(self, address, case):
        with closing(HTTPConnection(address)) as connection:
            connection.request(case["method"], case["path"], content(case, "body"), case["headers"])
            answer = connection.getresponse()
            found, expected = answer.read(), content(case, "response")
        assert answer.status == (400 if case["id"] in CALLERS_FAULTS else case["status"])
        if answer.status != 200 or case["id"] == "server":
            assert json.loads(found).keys() >= json.loads(expected).keys()
        elif case["id"] != "ping":
            assert parsed(found) == parsed(expected)
            for name in case["response_headers"].keys() - {"Transfer-Encoding"}:
                assert answer.headers[name] == case["response_headers"][name]

    def test_a_request_that_raises_harms_no_other_in_its_batch(self, model):
        rows = [[1, 2, 3], [-1, 0, 0], [-2, 0, 0], [4, 5, 6]]
        answers = model.together([request(body({"X": [x]}, outputs=[{"name": "Y"}])) for x in rows])
        assert [each.status for each in answers] == [200, 500, 400, 200]
        assert [outputs(answers[at])["Y"] for at in (0, 3)] == [[[2, 4, 6]], [[8, 10, 12]]]

    def test_an_ensemble_has_the_labels_of_its_member(self, model):
        asked = [{"name": "OUT", "parameters": {"classification": 9}}]
        sent = body({"IN": np.array([["a b"]], object)}, outputs=asked)
        expected = ["6.000000:0:cat", "2.000000:1:dog", "0.200000:2:fox"]
        assert outputs(model(sent, path="/v2/models/chain/infer")) == {"OUT": [expected]}

    def test_only_the_latest_version_is_loaded(self, model):
        sent = body({"X": [[1, 2, 3]]}, outputs=[{"name": "Y"}], id="mine")
        assert model(sent, path="/v2/models/double/versions/2/infer").json["id"] == "mine"
        assert model(sent, path="/v2/models/double/versions/1/infer").status == 404
        assert model(sent, path="/v2/models/double/versions/x/infer").status == 400

    def test_rehosts_name_stands_for_the_default_model(self, model):
        assert model(method="GET", path="/v2/models/test").json["name"] == "double"
        assert model(method="GET", path="/v2/health/ready").status == 200
        assert model(method="GET", path="/v2/models/double/infer").status == 405


class TestBodies:
    @pytest.fixture(scope="class")
    def model(self, tmp_path_factory):
        """Echoes any of its inputs, each of which is named after its type."""
        config = "".join(
            tensor(side, name, name.replace("BYTES", "STRING"), [-1, -1], more)
            for name in DTYPES
            for side, more in [("input", "optional: true"), ("output", "")]
        )
        files = {
            "echo/config.pbtxt": config,
            "echo/1/model.py": """
                import triton_python_backend_utils as pb
                class TritonPythonModel:
                    def execute(self, requests):
                        return [pb.InferenceResponse(each.inputs()) for each in requests]
            """,
            **python_model("one", "y(x * 2)"),
        }
        folder = write(tmp_path_factory.mktemp("echo"), files)
        with loaded(folder, env={DEFAULT: "echo"}, max_body_mb=1) as model:
            yield model

    @staticmethod
    def binary(model, name, shape, data, size=None):
        size = {"binary_data_size": len(data) if size is None else size}
        entry = {"name": name, "datatype": name, "shape": shape, "parameters": size}
        head = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}})
        return model(head.encode() + data, f"{BINARY}{len(head)}")

    @QUICK
    @given(
        st_numpy.arrays(
            st.sampled_from([dtype for dtype in DTYPES.values() if dtype.kind != "O"]),
            st_numpy.array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=3),
        )
    )
    def test_any_numbers_come_back_exactly(self, model, values):
        name = next(name for name, dtype in DTYPES.items() if dtype == values.dtype)
        answer = self.binary(model, name, values.shape, values.tobytes())
        head = answer.body.removesuffix(values.tobytes())
        assert json.loads(head)["outputs"][0]["parameters"] == {"binary_data_size": values.nbytes}
        if name != "FP16":
            (found,) = model(body({name: values})).json["outputs"]
            back = np.array(found["data"], values.dtype).reshape(found["shape"])
            np.testing.assert_array_equal(back, values, strict=True)

    @QUICK
    @given(st.lists(st.binary(max_size=5), min_size=1, max_size=4), st.binary(max_size=12))
    def test_any_bytes_come_back_exactly_and_noise_gets_400(self, model, items, noise):
        data = b"".join(struct.pack("<I", len(each)) + each for each in items)
        assert self.binary(model, "BYTES", [1, len(items)], data).body.endswith(b"}" + data)
        expected = 400 if noise else 200
        assert self.binary(model, "BYTES", [1, len(items)], data + noise).status == expected

    @QUICK
    @given(
        st.sampled_from(["id", "parameters", "inputs", "outputs", "name", "shape", "data"]),
        st.recursive(
            st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
            lambda inner: (
                st.lists(inner, max_size=2)
                | st.dictionaries(st.sampled_from(["name", "parameters", "timeout"]), inner)
            ),
            max_leaves=4,
        ),
    )
    def test_no_value_of_any_key_is_taken_for_the_servers_fault(self, model, key, value):
        entry = {"name": "INT8", "datatype": "INT8", "shape": [1, 1], "data": [1]}
        for sent in ({"inputs": [entry], key: value}, {"inputs": [entry | {key: value}]}):
            assert model(sent).status in (200, 400)

    @pytest.mark.parametrize(
        ("name", "shape", "data", "cause"),
        [
            ("UINT8", [1, 1], [256], "cannot hold"),
            ("UINT64", [1, 1], [-1], "cannot hold"),
            ("FP32", [1, 1], [True], "must be numbers"),
            ("FP32", [1, 1], ["1"], "must be numbers"),
            ("FP32", [1, 1], [None], "must be numbers"),
            ("BOOL", [1, 1], [1], "true or false"),
            ("FP16", [1, 1], [1], "only be sent as binary"),
            ("BYTES", [1, 1], ["\ud800"], "cannot hold"),
            ("FP32", [10**9, 10**9], [1], "has only 1"),
            ("FP32", [10**9, 0], [], "too long"),
            ("FP32", [-1, 1], [1], "whole numbers from 0"),
            ("FP32", [1], [1], "the shape [-1, -1]"),
        ],
    )
    def test_a_bad_tensor_gets_400_with_its_cause(self, model, name, shape, data, cause):
        answer = model({"inputs": [{"name": name, "datatype": name, "shape": shape, "data": data}]})
        assert (answer.status, cause in answer.text) == (400, True), answer.text

    def test_nested_data_and_a_byte_order_mark_are_read(self, model):
        entry = {"name": "INT32", "datatype": "INT32", "shape": [2, 2], "data": [[1, 2], [3, [4]]]}
        sent = json.dumps({"inputs": [entry]}).encode("utf-8-sig")
        assert outputs(model(sent)) == {"INT32": [[1, 2], [3, 4]]}

    def test_what_json_cannot_carry_and_shared_memory_are_refused(self, model):
        entry = {"name": "BYTES", "datatype": "BYTES", "shape": [1, 1]}
        head = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": 5}}]})
        assert "not UTF-8" in model(head.encode() + b"\1\0\0\0\xff", f"{BINARY}{len(head)}").text
        shared = {"inputs": [entry | {"parameters": {"shared_memory_region": "a"}}]}
        assert "shared_memory_region is not supported" in model(shared).text
        assert "lacks 4 bytes" in self.binary(model, "FP32", [1, 1], b"", size=4).text
        assert model(b"{}", f"{BINARY}3").status == 400

    def test_classes_of_integers_keep_ties_in_order(self, model):
        asked = [{"name": "UINT8", "parameters": {"classification": 3}}]
        sent = body({"UINT8": np.array([[0, 7], [255, 7]], "u1")}, outputs=asked)
        assert outputs(model(sent)) == {"UINT8": ["255:2", "7:1", "7:3"]}

    def test_a_body_with_no_json_is_the_only_inputs_data(self, model):
        values, headers = np.array([1, 2, 3], "f4"), {"Inference-Header-Content-Length": "0"}
        answer = model(values.tobytes(), headers=headers, path="/v2/models/one/infer")
        assert answer.body.endswith((values * 2).tobytes())
        assert model(values.tobytes(), headers=headers).status == 400

    def test_a_compressed_body_cannot_expand_past_max_body_mb(self, model):
        options = {"headers": {"Content-Encoding": "gzip"}, "path": "/v2/models/one/infer"}
        packed = gzip.compress(body({"X": [4]}).encode())
        assert outputs(model(packed, **options)) == {"Y": [8]}
        assert model(packed[:-4], **options).status == 400
        assert model(gzip.compress(b" " * 2**21), **options).status == 413


@pytest.mark.parametrize("kind", ["generate", "generate_stream"])
def test_invocations_can_be_generate(tmp_path, kind):
    files = python_model("m", "y(x * json.loads(request.parameters())['k'])")
    with loaded(write(tmp_path, files), env={"SAGEMAKER_TRITON_INFERENCE_TYPE": kind}) as model:
        reply = b'{"Y":[3.0,6.0],"model_name":"m","model_version":"1"}'
        expected = reply if kind == "generate" else b"data: " + reply + b"\n\n"
        assert model({"X": [1, 2], "parameters": {"k": 3}}).body == expected
        assert model({"X": 2, "k": 2}).body.count(b'"Y":4.0') == 1
        assert "is taken as a parameter" in model({"Z": [1]}).text
        assert "given twice" in model({"X": 1, "parameters": {"X": 2}}).text
