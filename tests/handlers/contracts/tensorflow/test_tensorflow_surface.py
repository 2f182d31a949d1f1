"""All that SageMaker's TensorFlow Serving container shows a script, as of its image 2.20.

The lists follow tfs_utils.py, python_service.py and serve.py in aws/deep-learning-containers.
"""

import json
import os
import shutil

import pytest
from rehost.configs import LoadError
from support import CSV, JSON, cortex, write
from support.local import planned

ONE = {"instances": [1]}
SCRIPT = """
import io, json, os, requests
def input_handler(data, context):
    global seen
    seen = data
    return eval(os.environ.get("SEND", "data.read()"))
def output_handler(response, context):
    return eval(context.custom_attributes.partition(";")[2])
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("surface")
    cortex.saved_model(folder / "double/1")
    return folder


@pytest.fixture
def scripted(saved, tmp_path):
    return write(shutil.copytree(saved, tmp_path / "model"), {"code/inference.py": SCRIPT})


def returned(model, expression, attributes=""):
    """The answer when output_handler returns this expression."""
    headers = {"X-Amzn-SageMaker-Custom-Attributes": f"{attributes},;{expression}"}
    return model(ONE, "a/b", "c/d", headers)


def value(model, expression, attributes=""):
    return returned(model, f"json.dumps({expression}), None", attributes).json


def test_the_members_of_what_a_script_receives(load, scripted):
    model, chosen = load(scripted), "tfs-model-name=double,tfs-model-version=1,tfs-method=predict"
    context = value(model, "context._asdict()", chosen)
    port = os.environ["TFS_REST_PORTS"]
    assert list(context.items()) == [
        ("model_name", "double"),
        ("model_version", "1"),
        ("method", "predict"),
        ("rest_uri", f"http://localhost:{port}/v1/models/double/versions/1:predict"),
        ("grpc_port", None),  # Their use is refused; see below.
        ("channel", None),
        ("custom_attributes", f"{chosen},;json.dumps(context._asdict()), None"),
        ("request_content_type", "a/b"),
        ("accept_header", "c/d"),
        ("content_length", len(json.dumps(ONE))),
        ("timeout", 55),
    ]
    assert value(model, "context[:3]") == [None] * 3
    assert value(model, "os.environ['TFS_DEFAULT_MODEL_NAME']") == "double"
    for member, expected in {
        "status_code": 200,
        "ok": True,
        "json()": {"predictions": [2]},
        "content.decode()[:1]": "{",
        "text[:1]": "{",
        "headers['content-type']": JSON,
        "raise_for_status()": None,
        "url[-8:]": ":predict",
    }.items():
        assert value(model, f"response.{member}") == expected, member


@pytest.mark.parametrize("member", ["grpc_port", "channel"])
def test_grpc_is_refused_by_name(scripted, member):
    write(scripted, {"code/inference.py": f"import grpc\ndef handler(d, c): c.{member}"})
    with pytest.raises(LoadError, match="gRPC.*rest_uri"):
        planned(scripted)


def test_what_input_handler_may_read_and_return(load, scripted):
    model = load(scripted)
    for sent in (
        "data.read()",
        "data.read().decode()",
        "data.read(2) + data.read()",
        "data.readline()",
        "b''.join(data.readlines())",
        "bytearray(data.read())",
        "data",
        "(line for line in data)",
        "io.StringIO(data.read().decode())",
    ):
        os.environ["SEND"] = sent
        assert value(model, "response.json()") == {"predictions": [2]}, sent
    os.environ["SEND"] = "json.load(data)"  # `requests` sends a dict as a form.
    assert value(model, "response.status_code") == 400


def test_what_output_handler_may_return(load, scripted):
    model = load(scripted)
    for expression, expected in {
        "'\\xe9', 'a/b'": ("é".encode(), "a/b"),
        "b'\\xff', 'a/b'": (b"\xff", "a/b"),
        "[bytearray(b'a'), 'a/b']": (b"a", "a/b"),
        "None, None": (b"", JSON),
    }.items():
        answer = returned(model, expression)
        assert (answer.status, answer.body, answer.content_type) == (200, *expected), expression
    for expression, words in {"'abc'": "must return a pair", "1 / 0": "division by zero"}.items():
        answer = returned(model, expression)
        assert (answer.status, words in json.loads(answer.body)["error"]) == (500, True)


BATCHING = {"TFS_ENABLE_BATCHING": "true"}


@pytest.mark.parametrize(
    ("variables", "setting", "expected"),
    [
        (BATCHING, "batch.merge", True),
        (BATCHING | {"TFS_MAX_BATCH_SIZE": "16"}, "batch.max_size", 16),
        (BATCHING | {"TFS_BATCH_TIMEOUT_MICROS": "500"}, "batch.max_wait_ms", 0.5),
        ({"GUNICORN_WORKERS": "4"}, "workers", 4),
        ({"GUNICORN_TIMEOUT_SECONDS": "120"}, "timeout_s", 120),
        ({"GUNICORN_TIMEOUT_SECONDS": "10"}, "timeout_s", 60),
        ({"NGINX_PROXY_READ_TIMEOUT_SECONDS": "63"}, "timeout_s", 63),
    ],
)
def test_variables_that_become_settings(saved, variables, setting, expected):
    found = planned(saved, env={f"SAGEMAKER_{k}": v for k, v in variables.items()}).args
    for name in setting.split("."):
        found = getattr(found, name)
    assert found == expected


@pytest.mark.parametrize(
    ("name", "given", "expression", "expected"),
    [
        ("TFS_DEFAULT_MODEL_NAME", "double", "context.rest_uri.split('/')[-1]", "double:predict"),
        ("TFS_WAIT_TIME_SECONDS", "7", "context.timeout", 7),
        ("TFS_INSTANCE_COUNT", "2", "context.timeout", 27),
        ("TFS_INTRA_OP_PARALLELISM", "3", "os.environ['TF_NUM_INTRAOP_THREADS']", "3"),
        ("TFS_INTER_OP_PARALLELISM", "3", "os.environ['TF_NUM_INTEROP_THREADS']", "3"),
        ("MULTI_MODEL", "True", "context.model_name", "double"),
    ],
)
def test_variables_that_a_worker_honours(load, scripted, name, given, expression, expected):
    assert value(load(scripted, env={f"SAGEMAKER_{name}": given}), expression) == expected


def test_the_universal_variables_name_the_script(load, saved, s3):
    s3.put_object(Bucket="models", Key="shared/inference.py", Body=SCRIPT)
    names = {"BUCKET": "models", "PREFIX": "shared/"}
    env = {f"SAGEMAKER_MULTI_MODEL_UNIVERSAL_{name}": text for name, text in names.items()}
    assert value(load(saved, env=env), "response.json()") == {"predictions": [2]}


def test_the_other_variables_change_no_answer(load, saved):
    env = {
        "SAGEMAKER_BIND_TO_PORT": "8081",  # Ray Serve owns the port.
        "SAGEMAKER_SAFE_PORT_RANGE": "9000-9999",  # Each worker takes a free one.
        "SAGEMAKER_BATCH": "true",  # It only lengthened the queue of batches, as the next does.
        "SAGEMAKER_TFS_MAX_ENQUEUED_BATCHES": "1",  # `max_queue` bounds the queue.
        "SAGEMAKER_TFS_NUM_BATCH_THREADS": "100",  # These say how calls overlap.
        "SAGEMAKER_GUNICORN_THREADS": "4",
        "SAGEMAKER_GUNICORN_WORKER_CLASS": "sync",
        "OMP_NUM_THREADS": "1",
        "SAGEMAKER_TFS_FRACTIONAL_GPU_MEM_MARGIN": "0.5",  # A worker's share grows as needed.
        "SAGEMAKER_GUNICORN_LOGLEVEL": "debug",  # Neither program runs.
        "SAGEMAKER_TFS_NGINX_LOGLEVEL": "info",
        "SAGEMAKER_TFS_VERSION": "1.13",  # Only nginx's configuration named it.
    }
    assert load(saved, env=env)("1\n2", CSV).json == {"predictions": [2, 4]}
