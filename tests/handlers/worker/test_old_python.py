"""The contracts in a real Python 3.8 worker, which has neither Ray nor pydantic."""

import json
import subprocess
import zipfile

import pytest
from rehost.configs import LoadError
from rehost.sources.environments import pythons
from support import ASSETS, CSV, NPY, OLD_PIP, REPOSITORY, close_to, cortex, from_npy, npy, write
from support.local import request

FORM = (
    b'--b\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n'
    + b"x" * 2_000_000
    + b"\r\n--b--\r\n"
)
WITHOUT_THE_SERVER = """
import importlib.util, sys
assert sys.version_info[:2] == (3, 8)
assert not any(map(importlib.util.find_spec, ["ray", "pydantic", "pydantic_core"]))
"""


@pytest.fixture
def old(spawn):
    return lambda source, **args: spawn(source, python="3.8", env=OLD_PIP, **args)


def test_a_sagemaker_script(old, tmp_path):
    code = (
        WITHOUT_THE_SERVER
        + """
from sagemaker_inference import decoder
def model_fn(d): return float(open("/opt/ml/model/factor").read())
def predict_batch_fn(items, factor): return [item * factor for item in items]
"""
    )
    model = old(
        write(tmp_path, {"code/inference.py": code, "factor": "0.5"}), batch={"retry": True}
    )
    assert model.description["python"].startswith("3.8.")
    answers = model.together([
        request(list(range(100))), request("\ufeff2;4\r\n", CSV, CSV), request(npy([6]), NPY, NPY),
        request("{"), request([[1], [1, 2]]), request(["a"]),
    ])  # fmt: skip
    assert [answer.status for answer in answers] == [200, 200, 200, 400, 400, 500]
    assert answers[0].text == json.dumps([n / 2 for n in range(100)])
    assert (answers[1].text, from_npy(answers[2].body).tolist()) == ("1.0\n2.0\n", [3])


def test_scikit_learn_with_stacked_rows(old, tmp_path):
    code = (
        WITHOUT_THE_SERVER
        + """
from sklearn.linear_model import LinearRegression
from sagemaker_containers.beta.framework import encoders
def model_fn(d): return LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [0, 1, 2])
"""
    )
    model = old(write(tmp_path, {"inference.py": code}), batch={"merge": True})
    answers = model.together([request(f"{n},1", CSV) for n in range(3)])
    assert [answer.json for answer in answers] == close_to([[2.0], [3.0], [4.0]])


def test_a_model_builder_pickle_runs_on_the_python_that_built_it(spawn, tmp_path):
    builder = [
        ASSETS / "sdk-3.8/bin/python",
        "-I",
        REPOSITORY / "tests/support/build_with_old_sdk.py",
    ]
    key = subprocess.check_output([*builder, tmp_path], text=True).split()[-1]
    env = OLD_PIP | {"SAGEMAKER_SERVE_SECRET_KEY": key}
    assert spawn(tmp_path, env=env)([1, 2]).json == [[3, 6], [3, 8]]
    with pytest.raises(LoadError, match="bytecode of Python 3.8, which Python 3.1"):
        spawn(tmp_path, env=env, python=pythons.servers().executable)


def test_a_torchserve_archive(old, tmp_path):
    code = (
        WITHOUT_THE_SERVER
        + """
from ts.utils.util import PredictionException
class Handler:
    def initialize(self, context): self.offset = context.model_yaml_config["offset"]
    def handle(self, data, context):
        if {"body": "bad"} in data: raise PredictionException("no", 422)
        return [[len(row.get("f") or row["body"]) + self.offset, len(data)] for row in data]
"""
    )
    with zipfile.ZipFile(tmp_path / "m.mar", "w") as mar:
        mar.writestr(
            "MAR-INF/MANIFEST.json",
            json.dumps({"model": {"handler": "h.py", "configFile": "c.yaml"}}),
        )
        mar.writestr("c.yaml", "batchSize: 2\nmaxBatchDelay: 1\nminWorkers: 2\noffset: 1")
        mar.writestr("h.py", code)
    model = old(tmp_path / "m.mar")
    answers = model.together([request([0]), request(FORM, "multipart/form-data; boundary=b")])
    assert [answer.json for answer in answers] == [[2, 2], [2_000_001, 2]]
    assert (model("bad", "text/plain").status, model.description["workers"]) == (422, 2)


def test_cortex_with_an_onnx_model_on_s3(old, tmp_path, s3):
    s3.upload_file(str(cortex.onnx_model(tmp_path / "scale.onnx")), "models", "old/1/scale.onnx")
    code = (
        WITHOUT_THE_SERVER
        + """
from cortex_internal.lib.log import logger
from starlette.responses import StreamingResponse
class ONNXPredictor:
    def __init__(self, onnx_client, config): self.client, self.config = onnx_client, config
    def predict(self, payload, query_params):
        if "stream" in query_params: return StreamingResponse(iter("ab"))
        if "form" in query_params: return len(payload["f"].file.read())
        return [self.client.predict(payload)[0], self.config[7]]
"""
    )
    api = cortex.predictor(type="onnx", models={"path": "s3://models/old"}, config={7: "kept"})
    model = old(cortex.project(tmp_path / "project", [api], {"p.py": code}))
    assert model([1, 2]).json == [[[2, 4]], "kept"]
    assert model({}, query="stream=1").chunks == [b"a", b"b"]
    assert model(FORM, "multipart/form-data; boundary=b", query="form=1").json == 2_000_000
    assert model(method="GET").json["model_metadata"]["_cortex_default"]["versions"] == ["1"]


def test_an_interpreters_own_packages_are_used_with_no_index(spawn, tmp_path):
    subprocess.run([pythons.find("3.8").executable, "-m", "venv", tmp_path / "env"], check=True)
    pip = [tmp_path / "env/bin/pip", "install", "-q", "--no-index", "-f", OLD_PIP["PIP_FIND_LINKS"]]
    subprocess.run(
        [*pip, "numpy", "greenlet", "orjson", "threadpoolctl", "python-mimeparse", "six"],
        check=True,
    )
    code = (
        WITHOUT_THE_SERVER
        + "import six\ndef model_fn(d): pass\ndef predict_fn(d, m): return six.__file__"
    )
    model = spawn(
        write(tmp_path / "m", {"inference.py": code}),
        python=str(tmp_path / "env/bin/python"),
        env={"PIP_NO_INDEX": "1"},
    )
    assert model("1").json.startswith(str(tmp_path / "env"))


@pytest.mark.parametrize(
    ("python", "message"),
    [
        ("3.99", "neither on PATH nor under pyenv"),
        ("/no/python", "No such file"),
        ("/bin/true", "does not answer as Python"),
    ],
)
def test_a_python_that_is_not_there_is_named(spawn, tmp_path, python, message):
    with pytest.raises(LoadError, match=message):
        spawn(write(tmp_path, {"inference.py": "def model_fn(d): pass"}), python=python)
