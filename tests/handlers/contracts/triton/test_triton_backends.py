"""ONNX, TorchScript, Python and ensemble models, and their batches."""

import io
import json

import numpy as np
import pytest
import torch
from rehost.configs import LoadError
from rehost.handlers.metrics import Metrics
from support import write
from support.local import loaded, request
from support.triton import (
    DEFAULT,
    X_TO_Y,
    body,
    ensemble,
    graph,
    outputs,
    python_model,
    script,
    small_model,
    step,
    tensor,
)

BATCHED = f"max_batch_size: 4 dynamic_batching {{}} {X_TO_Y}"


def infer(model, name, inputs, **more):
    return model(body(inputs, **more), path=f"/v2/models/{name}/infer")


def onnx_model(name, text, config=""):
    return {f"{name}/1/model.onnx": graph(text)} | (
        {f"{name}/config.pbtxt": config} if config else {}
    )


def text(*values):
    return np.array(values, object)


class TestOnnx:
    def test_rows_of_equal_shapes_are_joined_up_to_max_batch_size(self, tmp_path, monkeypatch):
        with loaded(write(tmp_path, {"net/3/model.onnx": graph()})) as model:
            config = model(method="GET", path="/v2/models/net/config").json
            assert (config["max_batch_size"], config["input"][0]["dims"]) == (4, [-1])
            net, shapes = model.handler.model("net"), []
            forward = net.forward
            monkeypatch.setattr(net, "forward", lambda x: shapes.append(x["X"].shape) or forward(x))
            rows = [[[1, 2]], [[3]], [[4, 5], [6, 7]], [[8, 9]] * 5, [[0, 1]], [[2, 2]]]
            answers = model.together([request(body({"X": each})) for each in rows])
            assert "max_batch_size, 4" in answers.pop(3).text
            del rows[3]
            assert list(map(outputs, answers)) == [
                {"Y": (np.array(x) * 2 + 1).tolist()} for x in rows
            ]
            assert max(shapes) == (4, 2)
            assert answers[0].json["model_version"] == "3"

    def test_a_graph_that_mixes_its_rows_answers_each_caller_as_if_alone(self, tmp_path):
        mixing = "g (float[N, 1] X) => (float[N, 1] Y) { Y = Softmax <axis = 0> (X) }"
        with loaded(write(tmp_path, onnx_model("m", mixing))) as model:
            answers = model.together([request(body({"X": [[x]]})) for x in range(3)])
            assert list(map(outputs, answers)) == [{"Y": [[1]]}] * 3

    def test_a_graph_that_quantizes_by_its_batch_is_never_joined(self, tmp_path):
        """The first batches have one range, so they would pass for exact."""
        rounding = """g (float[N, 2] X) => (float[N, 2] Y)
            { Q, scale, zero = DynamicQuantizeLinear(X) Y = DequantizeLinear(Q, scale, zero) }"""
        with loaded(write(tmp_path, onnx_model("m", rounding))) as model:
            for _ in range(5):
                model.together([request(body({"X": [[x, 255]]})) for x in (1, 2)])
            first, _ = model.together([request(body({"X": [[1, x]]})) for x in (255, 1e6)])
            assert outputs(first) == {"Y": [[1, 255]]}
            assert "m runs alone, as dynamic quantization" in model.description["batching"]

    def test_an_index_out_of_range_fails_only_its_own_request(self, tmp_path):
        lookup = "g (int64[N] X) => (float[N] Y) <float[2] table = {5, 6}> { Y = Gather(table, X) }"
        with loaded(write(tmp_path, onnx_model("m", lookup))) as model:
            answers = model.together([request(body({"X": np.array([[x]])})) for x in (1, 9, 0)])
            assert [each.status for each in answers] == [200, 500, 200]
            assert [outputs(each)["Y"] for each in answers[::2]] == [[[6]], [[5]]]

    def test_text_scalars_and_ragged_batches(self, tmp_path):
        ragged = """g (float[N] X, float[M] ENDS) => (float[N] Y, float[M] Z)
            { Y = Neg(X) Z = Identity(ENDS) }"""
        config = f"""max_batch_size: 4 dynamic_batching {{}}
            {tensor("input", "X", more="allow_ragged_batch: true")} {tensor("output", "Y")}
            {tensor("output", "Z", dims=[1], more="reshape {}")}
            batch_input {{ kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ENDS"
                           data_type: TYPE_FP32 source_input: "X" }}
            batch_output {{ target_name: "Y" source_input: "X" }}"""
        files = {
            **onnx_model("words", "g (string[2] X) => (string[2] Y) { Y = StringConcat(X, X) }"),
            **onnx_model("scalar", "g (float X) => (float Y) { Y = Neg(X) }"),
            **onnx_model("ragged", ragged, config),
        }
        with loaded(write(tmp_path, files), contract="triton") as model:
            assert outputs(infer(model, "words", {"X": text("é", "")})) == {"Y": ["éé", ""]}
            assert outputs(infer(model, "scalar", {"X": [2]})) == {"Y": [-2]}
            sent = [body({"X": x}) for x in ([[1, 2]], [[3, 4]], [[5]])]
            answers = model.together([request(x, path="/v2/models/ragged/infer") for x in sent])
            assert list(map(outputs, answers[1:])) == [
                {"Y": [[-3, -4]], "Z": [[2]]},
                {"Y": [[-5]], "Z": [[1]]},
            ]
            assert DEFAULT in model(sent[0]).text

    def test_without_dynamic_batching_nothing_is_joined(self, tmp_path):
        files = {
            "m/1/model.onnx/model.onnx": graph(),
            "m/config.pbtxt": f"max_batch_size: 8 {X_TO_Y}",
        }
        with loaded(write(tmp_path, files)) as model:
            assert not model.handler.batched
            assert outputs(model(body({"X": [[1]]}))) == {"Y": [[3]]}

    @pytest.mark.parametrize(
        ("config", "cause"),
        [
            (X_TO_Y, r"\[-1, -1\] in the graph"),
            (BATCHED.replace("FP32", "FP64"), "TYPE_FP32 .* in the graph"),
            (BATCHED.replace('"Y"', '"Z"'), "no output Z, only Y"),
            (BATCHED.replace('"X"', '"Z"'), "lacks the graph's input X"),
        ],
    )
    def test_a_config_that_contradicts_the_graph_fails_the_load(self, tmp_path, config, cause):
        write(small_model(tmp_path), {"affine/config.pbtxt": config})
        with pytest.raises(LoadError, match=cause), loaded(tmp_path):
            pass


class Pair(torch.nn.Module):
    def forward(self, a, b):
        return a - b, a.add_(1)


class ByDict(torch.nn.Module):
    def forward(self, given: dict[str, torch.Tensor]):
        return given["a"] - given["b"]


class Shouts(torch.nn.Module):
    def forward(self, words: list[str]) -> list[str]:
        return [each.upper() for each in words]


class TestTorchScript:
    @staticmethod
    def files(name, module, config):
        saved = io.BytesIO()
        torch.jit.save(torch.jit.script(module), saved)
        return {f"{name}/1/model.pt": saved.getvalue(), f"{name}/config.pbtxt": config}

    @pytest.fixture(scope="class")
    def model(self, tmp_path_factory):
        files = {}
        for name, module, inputs, made in [
            ("named", Pair(), "b a", "OUT__1 OUT__0"),
            ("numbered", Pair(), "x__1 y__0", "z y"),
            ("ordered", Pair(), "q p", "z y"),
            ("dict", ByDict(), "b a", "z"),
            ("too_many", ByDict(), "b a", "z y"),
        ]:
            config = "max_batch_size: 4 dynamic_batching {}"
            config += "".join(tensor("input", each) for each in inputs.split())
            config += "".join(tensor("output", each) for each in made.split())
            files |= self.files(name, module, config)
        words = X_TO_Y.replace("FP32", "STRING")
        files |= self.files("words", Shouts(), f'platform: "pytorch_libtorch" {words}')
        with loaded(write(tmp_path_factory.mktemp("torch"), files)) as model:
            yield model

    @pytest.mark.parametrize(
        ("name", "first", "second", "expected"),
        [
            ("named", "a", "b", {"OUT__0": [[4]], "OUT__1": [[6]]}),
            ("numbered", "y__0", "x__1", {"y": [[6]], "z": [[4]]}),
            ("ordered", "q", "p", {"y": [[6]], "z": [[4]]}),
            ("dict", "a", "b", {"z": [[4]]}),
        ],
    )
    def test_tensors_go_by_name_by_number_or_by_order(self, model, name, first, second, expected):
        found = outputs(infer(model, name, {second: [[1]], first: [[5]]}))
        assert list(found.items()) == list(expected.items())

    def test_a_model_that_writes_to_its_input_is_batched_and_tried_again_safely(self, model):
        pairs = [([[1, 2]], [[1, 1]]), ([[3, 4]], [[1, 1]]), ([[1, 2]], [[1, 1, 1]])]
        sent = [request(body({"q": q, "p": p}), path="/v2/models/ordered/infer") for q, p in pairs]
        *good, bad = model.together(sent)
        assert [outputs(each)["y"] for each in good] == [[[2, 3]], [[4, 5]]]
        assert (bad.status, "must match the size" in bad.text) == (500, True)

    def test_a_dynamically_quantized_model_is_never_joined(self, load, tmp_path):
        layer = torch.nn.Sequential(torch.nn.Linear(2, 2))
        files = self.files("plain", layer, BATCHED)
        files |= self.files("int8", torch.ao.quantization.quantize_dynamic(layer), BATCHED)
        batching = load(write(tmp_path, files)).description["batching"]
        assert "up to 4 rows of plain share a call; int8 runs alone" in batching

    def test_lists_of_strings_and_a_missing_output(self, model):
        assert outputs(infer(model, "words", {"X": text("a", "bc")})) == {"Y": ["A", "BC"]}
        assert "can be the output 'y'" in infer(model, "too_many", {"a": [[1]], "b": [[1]]}).text


CALL = """
def call(name, request, **more):
    return pb.InferenceRequest(model_name=name, requested_output_names=["Y"], inputs=request.inputs(), **more)
"""


class TestPython:
    def test_requests_arrive_as_a_list_only_with_dynamic_batching(self, tmp_path):
        counting = "y(x * 0 + len(requests))"
        ragged = BATCHED.replace("[-1]", "[-1] allow_ragged_batch: true", 1)
        files = {
            **python_model("joined", counting, BATCHED),
            **python_model("ragged", counting, ragged),
            **python_model("alone", counting, f"max_batch_size: 4 {X_TO_Y}"),
        }
        rows = [[[0]], [[0], [0]], [[0, 0]], [[0]], [[0]]]
        with loaded(write(tmp_path, files)) as model:
            for name, sizes in [
                ("joined", [3, 3, 1, 3, 1]),
                ("ragged", [3, 3, 3, 2, 2]),
                ("alone", [1] * 5),
            ]:
                sent = [request(body({"X": x}), path=f"/v2/models/{name}/infer") for x in rows]
                assert [outputs(each)["Y"][0][0] for each in model.together(sent)] == sizes

    def test_each_model_and_version_has_its_own_modules(self, tmp_path):
        """`late` is imported only within a request, after a call of the other model."""
        top = f"import helper\nfrom . import helper as dotted\n{CALL}"
        answer = "y([helper.N, dotted.N, __import__('late').N, __import__('lib.deep').deep.N])"
        files = {
            **python_model("a", f"call('b', request).exec() and {answer}", top=top),
            **python_model("b", answer, f"version_policy {{ all {{}} }} {X_TO_Y}", top=top),
            "b/2/model.py": script(answer, top=top),
        }
        for number, folder in enumerate(["a/1", "b/1", "b/2"]):
            names = ("helper.py", "late.py", "lib/deep.py")
            files |= {f"{folder}/{name}": f"N = {number}" for name in names}
        with loaded(write(tmp_path, files), env={DEFAULT: "a"}) as model:
            for name, number in [("a", 0), ("b/versions/1", 1), ("b", 2), ("a", 0)]:
                assert outputs(infer(model, name, {"X": [0]})) == {"Y": [number] * 4}
            assert model.description["tritonModels"] == {"a": [1], "b": [1, 2]}

    def test_calls_of_other_models_also_from_async_code(self, tmp_path):
        files = {
            **python_model("inner", "y(x + 1)", is_async=True),
            **python_model("middle", "call('inner', request).exec()", top=CALL, is_async=True),
            **python_model("outer", "await call('middle', request).async_exec()", top=CALL, is_async=True),
            **python_model("lost", "call('inner', request, model_version=7).exec()", top=CALL),
        }  # fmt: skip
        with loaded(write(tmp_path, files), env={DEFAULT: "outer"}) as model:
            assert outputs(model(body({"X": [1]}))) == {"Y": [2]}
            assert infer(model, "lost", {"X": [1]}).status == 404

    def test_execute_is_never_entered_twice_nor_are_its_arrays_shared(self, tmp_path):
        reusing = "self.keep(x) or call('inner', request).exec() and y(self.kept)"
        members = "kept = np.zeros((1, 1), 'f4')\n    def keep(self, x): self.kept[:] = x"
        files = {
            **python_model("inner", config=BATCHED),
            **python_model("outer", reusing, f"max_batch_size: 1 {X_TO_Y}", top=CALL, members=members),
        }  # fmt: skip
        with loaded(write(tmp_path, files), env={DEFAULT: "outer"}) as model:
            answers = model.together([request(body({"X": [[x]]})) for x in range(3)])
            assert [outputs(each)["Y"] for each in answers] == [[[0]], [[1]], [[2]]]

    def test_the_rest_of_the_utilities(self, tmp_path):
        recorded = []
        metrics = Metrics()
        metrics.record = lambda *values: recorded.append(values)
        code = f"""
            import json, pathlib, numpy as np, triton_python_backend_utils as pb
            class TritonPythonModel:
                @staticmethod
                def auto_complete_config(config):
                    config.add_input({{"name": "X", "data_type": "TYPE_FP32", "dims": [1]}})
                    config.add_output({{"name": "Y", "data_type": "TYPE_FP32", "dims": [1]}})
                    config.set_max_batch_size(2)
                    config.set_dynamic_batching()
                    return config
                def initialize(self, args):
                    self.kind = args["model_instance_kind"]
                    self.note = pathlib.Path(pb.get_model_dir(), "note").read_text()
                    family = pb.MetricFamily(name="seen", description="", kind=pb.MetricFamily.COUNTER)
                    self.seen = family.Metric(labels={{"a": "b"}})
                def execute(self, requests):
                    for each in requests:
                        self.seen.increment(2)
                        pb.Logger.log_info("hello %s")
                        y = pb.Tensor.from_dlpack("Y", each.inputs()[0].to_dlpack())
                        facts = [self.kind, self.note, each.request_id(), each.correlation_id(), each.flags(), pb.is_model_ready("none")]
                        response = pb.InferenceResponse([y], parameters={{"facts": json.dumps(facts)}})
                        each.get_response_sender().send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                def finalize(self):
                    pathlib.Path({str(tmp_path / "ended")!r}).touch()
        """
        config = 'instance_group { kind: KIND_GPU } input { name: "X" }'
        files = {"m/1/model.py": code, "m/1/note": "kept", "m/config.pbtxt": config}
        with loaded(write(tmp_path / "repository", files), metrics=metrics) as model:
            given = {"id": "r", "parameters": {"sequence_id": "s", "sequence_end": True}}
            answer = model(body({"X": [[3]]}, **given))
            assert (outputs(answer), model.handler.batched) == ({"Y": [[3]]}, True)
            assert json.loads(answer.json["parameters"]["facts"]) == [
                "CPU",
                "kept",
                "r",
                "s",
                2,
                False,
            ]
        assert recorded == [("counter", "seen", 2, {"a": "b"})]
        assert (tmp_path / "ended").exists()

    @pytest.mark.parametrize(
        ("answer", "status", "cause"),
        [
            ("pb.unload_model('m')", 500, "does not support unload_model"),
            ("pb.load_model('m', config='{}')", 500, "load_model with a config"),
            ("request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)", 500, "reschedule"),
            ("[request.get_response_sender().send(y(x)) for _ in 'ab']", 500, "second response"),
            ("x", 500, "gave a ndarray"),
            ("pb.InferenceResponse(error=pb.TritonError('no'))", 500, '"no"'),
            ("pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.UNSUPPORTED))", 501, '"no"'),
        ],
    )  # fmt: skip
    def test_errors_name_their_cause(self, tmp_path, answer, status, cause):
        with loaded(write(tmp_path, python_model("m", answer))) as model:
            found = model(body({"X": [1]}))
            assert (found.status, cause in found.text) == (status, True), found.text

    def test_a_model_that_the_image_did_not_load_cannot_fail_the_others(self, tmp_path):
        files = python_model("good") | python_model("bad", top="1 / 0") | {"gpu/1/model.plan": ""}
        with loaded(write(tmp_path, files), env={DEFAULT: "good"}) as model:
            assert "ZeroDivisionError" in infer(model, "bad", {"X": [1]}).text
            assert "TensorRT" in infer(model, "gpu", {"X": [1]}).text
            assert outputs(model(body({"X": [1]}))) == {"Y": [1]}


def test_an_ensemble_batches_its_members_and_runs_only_the_steps_that_it_needs(tmp_path):
    config = f"max_batch_size: 4 {X_TO_Y} {tensor('output', 'NEVER')}"
    files = {
        "affine/1/model.onnx": graph(),
        **python_model("count", "y(x + 100 * len(requests))", BATCHED),
        **python_model("flat", "y(x * x.ndim)"),
        **python_model("broken", "1 / 0", BATCHED),
        **ensemble(
            "all",
            step("flat", {"X": "counted"}, {"Y": "Y"}),
            step("count", {"X": "scaled"}, {"Y": "counted"}),
            step("broken", {"X": "X"}, {"Y": "NEVER"}),
            step("affine", {"X": "X"}, {"Y": "scaled"}, version=1),
            config=config,
        ),
    }
    with loaded(write(tmp_path, files)) as model:
        sent = [request(body({"X": [[x]]}, outputs=[{"name": "Y"}])) for x in (1, 2)]
        assert list(map(outputs, model.together(sent))) == [{"Y": [[203]]}, {"Y": [[205]]}]
        assert "The model broken failed" in model(body({"X": [[1]]})).text


def test_an_ensemble_leaves_out_what_its_member_left_out(tmp_path):
    config = X_TO_Y + tensor("output", "RARE")
    both = step("m", {"X": "X"}, {"Y": "Y", "RARE": "RARE"})
    files = python_model("m", config=config) | ensemble("e", both, config=config)
    with loaded(write(tmp_path, files)) as model:
        assert outputs(model(body({"X": [1]}))) == {"Y": [1]}
