import base64
import json
import shutil

import pytest
from rehost.configs import LoadError
from support import CSV, JSON, NPY, REPOSITORY, close_to, from_npy, parsed, write
from support.local import planned, request
from support.mx import linear, mx

SIZE = "SAGEMAKER_DEFAULT_MODEL_FIRST_DIMENSION_SIZE"
RECORDED = REPOSITORY.parent / "shared/golden"
GLUON = """
    import mxnet as mx
    def model_fn(model_dir):
        output = mx.sym.load("model-symbol.json").get_internals()["{output}_output"]
        block = mx.gluon.SymbolBlock(output, mx.sym.var("data"))
        stored = {{k.partition(":")[2]: v for k, v in mx.nd.load("model-0000.params").items()}}
        block.collect_params().load_dict(stored, ignore_extra=True)
        return block
"""


@pytest.mark.skipif(
    not RECORDED.is_dir(), reason="the third-party checkpoints are not in the project"
)
@pytest.mark.parametrize(
    "name", ["linear", "linear-batch4", "linear-gluon", "mnist", "mnist-gluon"]
)
def test_the_toolkits_recorded_answers(load, tmp_path, name):
    base, _, variant = name.partition("-")
    for path in (RECORDED / "mxnet" / base).iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    if variant == "gluon":
        write(
            tmp_path,
            {
                "code/inference.py": GLUON.format(
                    output="fc1" if base == "linear" else "fullyconnected2"
                )
            },
        )
    model = load(tmp_path, env={SIZE: "4"} if variant == "batch4" else {})
    cases = [
        c
        for c in map(json.loads, (RECORDED / "mxnet.jsonl").read_text().splitlines())
        if c["model"] == name
    ]
    assert cases

    def raw(text, kind):
        return base64.b64decode(text) if kind == NPY else text.encode()

    answers = model.together(
        [request(raw(c["body"], c["content_type"]), c["content_type"], c["accept"]) for c in cases]
    )
    for case, answer in zip(cases, answers, strict=True):
        if case["id"].startswith("error-"):
            assert answer.status in (400, 406, 415), (case["id"], answer.body)
            continue
        kind = next((k for k in (CSV, NPY) if k in (case["accept"] or "")), JSON)
        assert (answer.status, answer.content_type) == (200, kind), (case["id"], answer.body)
        assert parsed(answer.body, kind) == close_to(
            parsed(raw(case["response"], kind), kind), 2e-5
        ), case["id"]
        assert kind != NPY or from_npy(answer.body).dtype == "float64"


@pytest.mark.parametrize("size", [1, 4, 16])
@pytest.mark.parametrize(
    "code", ["", "def predict_fn(iterator, model): return model.predict(iterator)"]
)
def test_any_number_of_rows_gives_that_many_predictions(load, tmp_path, size, code):
    model = load(write(linear(tmp_path), {"code/inference.py": code}), env={SIZE: str(size)})
    for count in (1, 2, 3, 4, 5, 6, 8, 9, 70):
        assert model([[n, 1] for n in range(count)]).json == [[n + 2] for n in range(count)]


def test_the_bound_size_follows_the_variable(load, tmp_path):
    code = "def transform_fn(model, body, kind, accept): return list(model.data_shapes[0].shape)"
    folder = write(linear(tmp_path), {"code/inference.py": code})
    assert (load(folder)("1").json, load(folder, env={SIZE: "4"})("1").json) == ([1, 2], [4, 2])
    with pytest.raises(LoadError, match=SIZE):
        load(folder, env={SIZE: "four"})


def test_concurrent_requests_share_a_forward_pass(load, tmp_path, monkeypatch):
    model = load(linear(tmp_path))
    sizes, forward = [], mx.mod.Module.forward
    monkeypatch.setattr(
        mx.mod.Module,
        "forward",
        lambda m, batch, **k: sizes.append(batch.data[0].shape) or forward(m, batch, **k),
    )
    answers = model.together(
        [
            request([[1, 1]]),
            request([[1, 2, 3]]),
            request("1,2.5\n3,4", CSV),
            request("1,", CSV),
            request([]),
        ]
    )
    assert [answer.status for answer in answers] == [200, 400, 200, 400, 400]
    assert (answers[0].json, answers[2].json) == ([[3]], [[6], [11]])
    assert sizes == [(3, 2), (1, 3)]


def test_a_graph_that_mixes_rows_is_not_joined(load, tmp_path):
    model = load(linear(tmp_path, lambda output: mx.sym.softmax(output, axis=0)))
    assert [a.json for a in model.together([request([[1, 1]]), request([[2, 2]])])] == [
        [[1]],
        [[1]],
    ]


def test_several_outputs_and_an_input_fn_that_takes_the_model(load, tmp_path):
    code = """
        import os, mxnet as mx
        assert "SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT" not in os.environ
        def input_fn(body, content_type, model):
            return mx.io.NDArrayIter(mx.nd.ones(model.data_shapes[0].shape) * int(body))
    """
    folder = linear(tmp_path, lambda output: mx.sym.Group([output, -output]))
    assert load(folder)([[1, 1]]).json == [[[3]], [[-3]]]
    model = load(
        write(folder, {"inference.py": code}),
        env={"SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT": "true"},
    )
    assert model("2").json == [[[6]], [[-6]]]


def test_gluon_defaults(load, tmp_path):
    model = load(write(linear(tmp_path), {"inference.py": GLUON.format(output="fc")}))
    assert [
        model("1,2", CSV).status,
        model([[1, 2]], accept=CSV).status,
        model([[1, 2, 3]]).status,
    ] == [415, 406, 400]
    assert model([[1, 2]], accept="text/html, application/json;q=0.9").json == [[5]]


def without(folder, *names):
    stored = mx.nd.load(str(folder / "model-0000.params"))
    kept = {key: value for key, value in stored.items() if key.partition(":")[2] not in names}
    mx.nd.save(str(folder / "model-0000.params"), kept)
    return folder


@pytest.mark.parametrize("code", [None, "def output_fn(prediction, accept): return '1'"])
@pytest.mark.parametrize(
    ("top", "removed", "lacking"),
    [
        (lambda output: output, ["fc_weight"], "fc_weight"),
        (lambda output: output, ["fc_weight", "fc_bias"], "fc_weight, fc_bias"),
        (lambda output: mx.sym.BatchNorm(output, name="bn"), [], "bn_gamma.*bn_moving_var"),
        (lambda output: output * mx.sym.var("scale_label"), [], "scale_label"),
    ],
)
def test_planning_refuses_a_checkpoint_without_a_needed_weight(
    tmp_path, code, top, removed, lacking
):
    folder = write(without(linear(tmp_path, top), *removed), {"inference.py": code} if code else {})
    with pytest.raises(LoadError, match=f"need {lacking}, which model-0000.params lacks"):
        planned(folder)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (mx.sym.LinearRegressionOutput, 5),
        (mx.sym.MAERegressionOutput, 5),
        (mx.sym.LogisticRegressionOutput, 0.9933071),
        (mx.sym.SoftmaxOutput, 1),
        (mx.sym.SVMOutput, 5),
    ],
)
def test_a_label_by_any_name_is_no_weight(load, tmp_path, loss, expected):
    folder = linear(tmp_path, lambda output: loss(output, label=mx.sym.var("target")))
    assert load(folder)([[1, 2]]).json == close_to([[expected]])


def test_a_gpu_that_this_build_cannot_use_fails_the_load(load, tmp_path):
    with pytest.raises(LoadError, match="gpus: 0"):
        load(linear(tmp_path), on_gpu=True)


def test_load_errors(load, tmp_path):
    with pytest.raises(LoadError, match="Define input_fn or transform_fn"):
        load(linear(tmp_path, names=("a", "b")))
    (tmp_path / "model-shapes.json").unlink()
    with pytest.raises(LoadError, match="model-shapes.json is missing"):
        load(tmp_path)
    with pytest.raises(LoadError, match="returned a dict"):
        load(write(tmp_path, {"inference.py": "def model_fn(model_dir): return {}"}))
