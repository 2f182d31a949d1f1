import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from rehost.configs import LoadError
from rehost.handlers.metrics import Metrics
from support import JSON, cortex
from support.local import planned, request

CONSTRUCTOR = (
    "class PythonPredictor:\n  def __init__(self, config): self.config, self.seen = config, []\n"
)
FORM = (
    b'--b\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n'
    + b"x" * 2_000_000
    + b"\r\n--b--\r\n"
)


@pytest.fixture
def serve(load, tmp_path):
    def serve(code, keys=None, files=None, entry=None, **args):
        api = cortex.predictor(**(keys or {})) | (entry or {})
        return load(cortex.project(tmp_path, [api], {"p.py": code, **(files or {})}), **args)

    return serve


def predicting(line, arguments="payload"):
    return f"{CONSTRUCTOR}  def predict(self, {arguments}):\n    {line}\n"


def test_every_generation_on_real_models(load, tmp_path):
    for name in cortex.generations(tmp_path):
        model = load(tmp_path / "cortex.yaml", api=name)
        assert model({"in": [1, 2]}).json == {"out": [2, 4]}, name
        info = model(method="GET", path="/info" if name == "handler" else "").json
        assert len(info) == (1 if name == "functions" else 2), name


@pytest.mark.parametrize(
    ("body", "kind", "line", "expected"),
    [
        (b"[1]", "Application/JSON; charset=utf-8", "payload", [1]),
        ("é".encode("latin-1"), "text/plain; charset=latin-1", "[payload]", ["é"]),
        (b"ab", None, "[type(payload).__name__]", ["bytes"]),
        (b"a=1&a=2", "application/x-www-form-urlencoded", "payload.getlist('a')", ["1", "2"]),
        (FORM, "multipart/form-data; boundary=b", "len(payload['f'].file.read())", 2_000_000),
    ],
    ids=["json", "text", "bytes", "form", "upload"],
)
def test_payloads(serve, body, kind, line, expected):
    model = serve(predicting(f"return {line}"), cortex={"release": "0.25"})
    assert model(body, kind).json == expected


def test_plain_text_is_refused_while_its_type_would_be_a_guess(serve):
    code = predicting("return [str(payload)]")
    model = serve(code)
    refused = model("a", "text/plain")
    assert (refused.status, "`cortex.release`" in refused.text) == (415, True)
    assert model('"a"').json == ["a"]
    assert serve(code, cortex={"release": "0.24"})("a", "text/plain").json == ["b'a'"]
    assert serve(code, {"log_level": "info"})("a", "text/plain").json == ["a"]


def test_every_pin_of_the_project_applies(tmp_path):
    files = {"p.py": predicting("pass"), "deps/pip.txt": "pandas==2.2.3"}
    cortex.project(tmp_path, [cortex.predictor(dependencies={"pip": "deps/pip.txt"})], files)
    model = planned(tmp_path)
    assert model.args.requirements == "auto"
    assert (
        model.archive.located(model.plan.recipe.packages.requirements_file).read_text()
        == "pandas==2.2.3"
    )


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("conda-packages.txt", "conda-forge::rdkit=2020.03", {}),
        ("dependencies.sh", "apt-get update && pip install pandas==1.0.0", {}),
        ("dependencies.sh", "apt-get install -y tesseract-ocr=4.0", {}),
        ("dependencies.sh", "apt-get update\npip install pandas", {}),
        ("the image mine", "", {"image": "mine"}),
        ("setup/more.sh", "conda install numpy", {"dependencies": {"shell": "setup/more.sh"}}),
    ],
)
def test_pins_that_pip_does_not_read_are_refused_until_they_are_listed(serve, name, text, keys):
    with pytest.raises(LoadError, match=f"does not run {name}.*under `requirements`"):
        serve(predicting("return 1"), keys, {name: text})
    assert serve(predicting("return 1"), keys, {name: text}, requirements=["numpy"])("0").json == 1


def test_a_script_that_only_gets_system_packages_is_named(tmp_path):
    script = (
        "#!/bin/bash\r\nset -e\napt-get update && \\\n  apt install -y \\\n libsm6  # for cv2\n"
    )
    files = {"p.py": predicting("pass"), "dependencies.sh": script, "conda-packages.txt": "# none"}
    (warning,) = planned(cortex.project(tmp_path, [cortex.predictor()], files)).plan.warnings
    assert "system packages of dependencies.sh" in warning


@pytest.mark.parametrize("line", ["A=$HOME/x", 'export A="$(date)"', "A=`date`"])
def test_a_dotenv_that_needs_a_shell_is_refused(serve, line):
    code = "import os\n" + predicting("return [os.environ['A']]")
    with pytest.raises(LoadError, match="In .env, A needs a shell"):
        serve(code, files={".env": line})
    assert serve(code, files={".env": "B='a$b'\nA=${B}/x"})("0").json == ["a$b/x"]


@pytest.mark.parametrize(("name", "source"), [("cortex.YAML", ""), ("API.YML", "API.YML")])
def test_a_yaml_may_be_named_in_capitals(load, tmp_path, name, source):
    cortex.project(tmp_path, [cortex.predictor()], {"p.py": predicting("return payload")})
    (tmp_path / "cortex.yaml").rename(tmp_path / name)
    assert load(tmp_path / source)("1").json == 1


def test_only_declared_arguments_are_passed(serve):
    model = serve(
        predicting(
            "return [query_params['q'], headers['X-A'], batch_id, own]",
            "headers, query_params, batch_id, own=5",
        )
    )
    assert model("{ not parsed", query="q=1", headers={"x-a": "b"}).json == ["1", "b", None, 5]


@pytest.mark.parametrize(
    ("result", "release", "expected"),
    [
        ("'hi'", "0.25", (200, "hi", "text/plain; charset=utf-8")),
        ("'hi'", "0.15", (200, '"hi"', JSON)),
        ("b'hi'", "0.25", (200, "hi", "application/octet-stream")),
        ("{'a': np.float32([1])}", "0.25", (200, '{"a": [1.0]}', JSON)),
        ("r.Response('x', 201, media_type='a/b')", "0.25", (201, "x", "a/b")),
        ("r.StreamingResponse(iter('xy'), media_type='a/b')", "0.25", (200, "xy", "a/b")),
    ],
)
def test_replies(serve, result, release, expected):
    code = "import numpy as np, starlette.responses as r\n" + predicting(f"return {result}")
    answer = serve(code, cortex={"release": release})("1")
    assert (answer.status, answer.text, answer.content_type) == expected
    assert answer.headers["access-control-allow-origin"] == "*"


@pytest.mark.parametrize(
    ("release", "failure", "malformed"),
    [
        ("0.25", (500, "internal server error"), '{"error": '),
        ("0.13", (406, "prediction failed"), "malformed json"),
    ],
)
def test_errors_by_era(serve, release, failure, malformed):
    model = serve(predicting("1 / 0"), cortex={"release": release})
    assert (model("1").status, model("1").text.partition(":")[0]) == failure
    assert (model("{").status, model("{").text.startswith(malformed)) == (400, True)
    assert (model("1", path="/below").status, model("1", method="PUT").status) == (404, 405)
    assert model(method="OPTIONS").status == 200


def test_post_predict_runs_after_the_reply_and_its_failure_is_logged(serve, caplog):
    after = "  def post_predict(self, response, payload):\n    self.seen.append([len(response), payload]); 1 / 0"
    model = serve(predicting("return list(self.seen)", "") + after)
    assert (model("7").json, model("8").json) == ([], [[0, 7]])
    assert "ZeroDivisionError" in caplog.text


def test_a_handler_has_verbs_and_callbacks(load, tmp_path):
    code = """
        class Handler:
            def __init__(self, config): self.seen = []
            def handle_put(self, payload): return "ok", lambda: self.seen.append(payload)
            def handle_get(self): return self.seen
    """
    model = load(
        cortex.project(
            tmp_path, [{"name": "a", "handler": {"type": "python", "path": "h.py"}}], {"h.py": code}
        )
    )
    assert (model("1", method="PUT").text, model(method="GET").json, model("1").status) == (
        "ok",
        [1],
        405,
    )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1", "error in p.py: PythonPredictor class is not defined"),
        (CONSTRUCTOR, 'required method "predict" is not defined'),
        (
            predicting("pass", "body"),
            'p.py: PythonPredictor.predict: "body" is not a supported argument',
        ),
        (
            predicting("pass").replace("self, config", "self"),
            '__init__: "config" is a required argument',
        ),
        (
            predicting("pass").replace("self, config", "self, config, python_client"),
            '"python_client" is not a supported',
        ),
    ],
    ids=range(5),
)
def test_signatures_are_checked_at_load(serve, code, message):
    with pytest.raises(LoadError, match=message):
        serve(code)


def test_the_process_is_as_the_container_was(serve, tmp_path):
    code = "import os, helper\nfrom cortex_internal.lib.log import logger\n" + predicting(
        "return [helper.N, os.environ['A'], os.environ['B'], open('/mnt/project/w').read(), os.path.exists('big.bin')]"
    )
    files = {
        "lib/helper.py": "N = 1",
        ".env": "export A='dot'\nB=dot",
        "w": "mine",
        "big.bin": "",
        ".cortexignore": "*.bin",
    }
    model = serve(
        code,
        {"python_path": "lib", "env": {"A": "yaml"}, "shm_size": "1Gi"},
        files,
        env={"B": "args"},
    )
    assert model("1").json == [1, "dot", "args", "mine", False]
    assert planned(tmp_path).plan.recipe.report.warnings == [
        "These keys have no meaning here: predictor.shm_size."
    ]


@pytest.mark.parametrize("retry", [False, True])
def test_server_side_batching_passes_lists_and_runs_them_again_only_if_allowed(serve, retry):
    keys = {"server_side_batching": {"max_batch_size": 3, "batch_interval": "50ms"}}
    model = serve(
        predicting("return [[6 / p.pop(), len(payload)] for p in payload]"),
        keys,
        batch={"retry": retry},
    )
    assert [a.json for a in model.together([request([n]) for n in (1, 2, 3, 6)])] == [
        [6, 3],
        [3, 3],
        [2, 3],
        [1, 1],
    ]
    assert [a.status for a in model.together([request([1]), request([0]), request("{")])] == [
        200 if retry else 500,
        500,
        400,
    ]


def test_the_tracker_and_the_metrics_client(serve):
    recorded = []

    class Recorder(Metrics):
        def record(self, *values):
            recorded.append(values)

    code = """
        import numpy
        class PythonPredictor:
            def __init__(self, config, metrics_client): metrics_client.gauge("loaded", 1, {"a": "b"})
            def predict(self, payload): return {"label": numpy.int64(payload)}
    """
    entry = {"monitoring": {"model_type": "classification", "key": "label"}}
    model = serve(code, entry=entry, metrics=Recorder())
    model.together([request(n) for n in range(120)])
    assert recorded[:2] == [
        ("gauge", "loaded", 1, {"a": "b"}),
        ("counter", "predicted_class", 1, {"class": "0"}),
    ]
    assert len({tags["class"] for *_, tags in recorded[1:]}) == 101


def client_code(runtime, line):
    name = {"onnx": "ONNX", "tensorflow": "TensorFlow"}[runtime]
    return f"class {name}Predictor:\n  def __init__(self, config, {runtime}_client): self.client = {runtime}_client\n  def predict(self, payload): return {line}"


def test_onnx_inputs_are_converted_and_reshaped(serve, tmp_path):
    cortex.onnx_model(tmp_path / "m/model.onnx")
    model = serve(
        client_code("onnx", "self.client.predict(payload)"),
        {"type": "onnx", "models": {"path": "m"}},
    )
    assert model([1, 2]).json == model({"x": [1, 2], "extra": 0}).json == [[[2, 4]]]
    assert model([[1, 2], [3, 4]]).json == [[[2, 4], [6, 8]]]
    assert [model(body).status for body in ({"z": 1}, [1, 2, 3], ["a", "b"])] == [400] * 3
    assert model(method="GET").json["model_metadata"]["_cortex_default"]["versions"] == ["1"]


def test_tensorflow_outputs_are_flattened_as_protobuf_wrote_them(serve, tmp_path):
    cortex.saved_model(tmp_path / "m")
    keys = {"type": "tensorflow", "models": {"path": "m", "signature_key": "kinds"}}
    model = serve(client_code("tensorflow", "self.client.predict(payload)"), keys)
    assert model({"x": [[0.7], [2]]}).json == {
        "f": [0.7, 2],
        "nan": ["NaN"] * 2,
        "id": ["0", "2"],
        "small": [0, 2],
        "name": ["Y2F0"],
    }
    assert model({"x": 3}).json["f"] == [3]
    assert [model(body).status for body in ({}, {"x": 1, "z": 1}, {"x": "a"}, [1])] == [400] * 4
    assert (
        model(method="GET").json["model_metadata"]["_cortex_default-1"]["signature_key"] == "kinds"
    )


def test_tensorflow_batches_inside_its_client(serve, tmp_path, monkeypatch):
    cortex.saved_model(tmp_path / "m")
    keys = {
        "type": "tensorflow",
        "models": {"path": "m"},
        "server_side_batching": {"max_batch_size": 8, "batch_interval": "1ms"},
    }
    model = serve(client_code("tensorflow", "self.client.predict(payload)['y']"), keys)
    batched, sizes = model.handler._predictor.client._batched, []
    monkeypatch.setattr(
        batched, "run", lambda orders, run=batched.run: sizes.append(len(orders)) or run(orders)
    )
    assert [a.json for a in model.together([request({"x": [1, 2]}), request({"x": [3]})])] == [
        [2, 4],
        [6],
    ]
    assert sizes == [2]


@pytest.mark.parametrize(
    ("runtime", "way_out"), [("onnx", "onnxruntime-gpu"), ("tensorflow", "and-cuda")]
)
def test_an_assigned_gpu_that_the_runtime_cannot_use_fails_the_load(
    serve, tmp_path, runtime, way_out
):
    """Also with a cache, which loads no model until one is asked for."""
    cortex.onnx_model(tmp_path / "m/a/model.onnx")
    models = {"dir": "m", "cache_size": 1, "disk_cache_size": 1}
    with pytest.raises(LoadError, match=f"A GPU is assigned.*{way_out}"):
        serve(client_code(runtime, "0"), {"type": runtime, "models": models}, on_gpu=True)


def test_onnx_runtime_may_not_fall_back_on_the_cpu(serve, tmp_path, monkeypatch):
    """A GPU build lists CUDA whether or not its libraries load."""
    import onnxruntime

    preloaded = []
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(True))
    cortex.onnx_model(tmp_path / "m/model.onnx")
    with pytest.raises(LoadError, match="cannot load its CUDA libraries"):
        serve(client_code("onnx", "0"), {"type": "onnx", "models": {"path": "m"}}, on_gpu=True)
    assert preloaded == [True]


def test_a_batch_submission_is_validated_and_a_dry_run_lists_files(serve, s3):
    for key in ("in/a.json", "in/deep/b.json", "in/c.txt", "input.json"):
        s3.put_object(Bucket="models", Key=key, Body=b"1")
    model = serve(predicting("pass"), {"kind": "BatchAPI"}, {"data/x.json": "1"})

    def dry_run(**fields):
        return model(
            {"workers": 1, "file_path_lister": {"batch_size": 1, **fields}}, query="dryRun=true"
        )

    listed = dry_run(
        s3_paths=["s3://models/in"], includes=["**.{json,csv}"], excludes=["s3://*/in/*.json"]
    )
    assert listed.text == "s3://models/in/deep/b.json\ns3://models/input.json\nvalidations passed\n"
    assert dry_run(s3_paths=["data"]).text.splitlines()[0].endswith("/data/x.json")
    for answer in (
        dry_run(s3_paths=["/etc/"]),
        dry_run(s3_paths=["data/../.."]),
        dry_run(s3_paths=["s3://models/none"]),
        dry_run(s3_paths=["data"], batch_size=0),
        model({"item_list": {"items": [1], "batch_size": 1}}),
        model({"workers": 1}),
    ):
        assert (answer.status, list(json.loads(answer.body))) == (400, ["kind", "message"])


def test_a_secret_of_the_dotenv_stays_out_of_errors(load, tmp_path):
    api = {
        "name": "a",
        "predictor": {"type": "python", "path": "p.py"},
        "tracker": {"model_type": "classification"},
    }
    code = """
import os
class PythonPredictor:
    def __init__(self, config): pass
    def predict(self, payload):
        raise ValueError(os.environ["DB_PASSWORD"])
"""
    cortex.project(tmp_path, [api], {"p.py": code, ".env": "DB_PASSWORD=hunter2"})
    failed = load(tmp_path, cortex={"release": "0.13"})("1").text
    assert ("ValueError" in failed, "hunter2" in failed) == (True, False)


def test_constructors_run_side_by_side(spawn, tmp_path):
    code = """
import os, time
class PythonPredictor:
    def __init__(self, config):
        os.mkdir(os.environ["MET"] + f"/{os.getpid()}")
        while len(os.listdir(os.environ["MET"])) < 2: time.sleep(0.05)
    def predict(self): return 1
"""
    (tmp_path / "met").mkdir()
    source = cortex.project(tmp_path / "p", [cortex.predictor()], {"p.py": code})
    models = ThreadPoolExecutor(2).map(
        lambda _: spawn(source, load_timeout_s=30, env={"MET": str(tmp_path / "met")}), range(2)
    )
    assert [model("1").json for model in models] == [1, 1]
