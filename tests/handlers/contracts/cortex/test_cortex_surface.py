"""All that Cortex showed a predictor, in any release from 0.12 to 0.35.

The lists follow its serving package: the validations, lib/client, lib/metrics.py and serve.py.
"""

import json

import pytest
from rehost.configs import LoadError
from support import JSON, cortex
from support.local import planned

CODE = """
import datetime, decimal, enum, fractions, os
import numpy as np, pandas as pd, starlette.responses as r
from cortex_internal.lib.log import logger
class {name}:
    def __init__(self, config, job_spec, metrics_client{client}): self.given = locals()
    def load_model(self, model_path): return sorted(os.listdir(model_path))
    def {method}(self, payload, query_params, headers, batch_id):
        return eval(payload, {{**globals(), **self.given, **locals()}})
    def post_predict(self, response, payload, query_params, headers): self.last = response
    def on_job_complete(self): pass
"""
NAMES = {"python": "PythonPredictor", "onnx": "ONNXPredictor", "tensorflow": "TensorFlowPredictor"}


@pytest.fixture
def evaluator(load, tmp_path):
    """A predictor that answers with the value of the expression that it is sent."""

    def evaluator(runtime="python", client=None, section="predictor", **args):
        keys = {"type": runtime, "path": "p.py", "config": {"a": 1}}
        code = CODE.format(
            name=NAMES[runtime] if section == "predictor" else "Handler",
            method="predict" if section == "predictor" else "handle_post",
            client=f", {client}" if client else "",
        )
        if client:
            keys["models"] = {"path": "m"}
        apis = [{"name": "a", "kind": "RealtimeAPI", section: keys}]
        model = load(cortex.project(tmp_path, apis, {"p.py": code}), **args)
        return lambda expression, **more: model(json.dumps(expression), **more)

    return evaluator


def assert_values(evaluate, expected):
    assert {expression: evaluate(f"[{expression}]").json[0] for expression in expected} == expected


def test_the_arguments_of_the_constructor_and_of_predict(evaluator):
    evaluate = evaluator()
    assert_values(
        evaluate,
        {
            "config": {"a": 1},
            "job_spec": None,
            "batch_id": None,
            "payload": "[payload]",
            "self.last": ["[payload]"],
            "logger.info('a')": None,
            "metrics_client.increment('a')": None,
            "metrics_client.increment(metric='a', value=2, tags={'b': 'c'})": None,
            "metrics_client.gauge(metric='b', value=2, tags={'b': 'c'})": None,
            "metrics_client.histogram(metric='c', value=2, tags={'b': 'c'})": None,
            "os.listdir(os.environ['CORTEX_PROJECT_DIR']).count('p.py')": 1,
        },
    )
    assert "reserved" in evaluate("metrics_client.gauge('cortex_a', 1)").text
    both = "query_params.getlist('q'), query_params.get('r', 0), headers['X-A'], 'x-a' in headers"
    assert evaluate(both, query="q=1&q=2", headers={"x-a": "b"}).json == [["1", "2"], 0, "b", True]


@pytest.mark.parametrize("argument", ["proto_module_pb2", "context"])
def test_the_arguments_of_grpc_are_refused_by_name(load, tmp_path, argument):
    code = CODE.format(name="PythonPredictor", method="predict", client=f", {argument}")
    with pytest.raises(LoadError, match=f'"{argument}" is not a supported argument'):
        load(cortex.project(tmp_path, [cortex.predictor()], {"p.py": code}))


@pytest.mark.parametrize(
    ("client", "section"), [("python_client", "predictor"), ("model_client", "handler")]
)
def test_the_python_client(evaluator, tmp_path, client, section):
    cortex.onnx_model(tmp_path / "m/1/a.onnx")
    cortex.onnx_model(tmp_path / "m/2/b.onnx")
    assert_values(
        evaluator("python", client, section),
        {
            f"{client}.get_model(model_name=None, model_version='1')": ["a.onnx"],
            f"{client}.set_load_method(lambda path: 7)": None,
            f"{client}.get_model()": 7,
            f"{client}.metadata['_cortex_default']['versions']": ["1", "2"],
            f"{client}.caching": False,
        },
    )


def test_the_onnx_client(evaluator, tmp_path):
    cortex.onnx_model(tmp_path / "m/model.onnx")
    signature = {"x": {"shape": [None, 2], "type": "float32"}}
    assert_values(
        evaluator("onnx", "onnx_client"),
        {
            "onnx_client.predict(model_input=[1, 2], model_name='a', model_version='1')": [
                [[2, 4]]
            ],
            "onnx_client.get_model()['session'].get_outputs()[0].name": "y",
            "onnx_client.get_model()['signatures'][0].name": "x",
            "onnx_client.get_model()['input_signatures']": signature,
            "onnx_client.session.get_inputs()[0].name": "x",
            "list(onnx_client.sessions)": ["_cortex_default"],
            "onnx_client.input_signature": signature,
            "onnx_client.input_signatures": {"_cortex_default": signature},
            "list(onnx_client.metadata['_cortex_default'])": ["versions", "timestamps"],
            "onnx_client.caching": False,
        },
    )


def test_the_tensorflow_client(evaluator, tmp_path):
    cortex.saved_model(tmp_path / "m")
    evaluate = evaluator("tensorflow", "tensorflow_client")
    signature = {"x": {"shape": [-1], "type": "float32"}}
    assert_values(
        evaluate,
        {
            "tensorflow_client.predict(model_input={'x': [1]}, model_version='1')": {"y": [2]},
            "tensorflow_client.input_signature": signature,
            "tensorflow_client.input_signatures": {"_cortex_default": signature},
            "tensorflow_client.metadata['_cortex_default-1']['signature_key']": "serving_default",
            "tensorflow_client.caching": False,
        },
    )
    for member in ("stub", "tf_serving_url", "sync_models"):
        assert f"{member} is not offered" in evaluate(f"tensorflow_client.{member}").text


def test_return_types_from_0_16(evaluator):
    evaluate = evaluator(cortex={"release": "0.16"})
    for expression, expected in {
        "'\\xe9'": ("é", "text/plain; charset=utf-8"),
        "b'a'": ("a", "application/octet-stream"),
        "None": ("null", JSON),
        "(1, 1.5, True, float('nan'), {1: 'a'})": ('[1, 1.5, true, NaN, {"1": "a"}]', JSON),
        "r.Response('a', media_type='a/b')": ("a", "a/b"),
        "r.PlainTextResponse('a')": ("a", "text/plain; charset=utf-8"),
        "r.HTMLResponse('a')": ("a", "text/html; charset=utf-8"),
        "r.JSONResponse([1])": ("[1]", JSON),
        "r.StreamingResponse(iter([b'a', 'b']), media_type='a/b')": ("ab", "a/b"),
        "r.FileResponse(os.devnull, media_type='a/b')": ("", "a/b"),
    }.items():
        answer = evaluate(expression)
        assert (answer.status, answer.text, answer.content_type) == (200, *expected), expression
    moved = evaluate("r.RedirectResponse('/there')")
    assert (moved.status, moved.headers["location"]) == (307, "/there")
    assert "type set cannot be written as JSON" in evaluate("{1}").text


def test_return_types_up_to_0_14_are_written_by_json_tricks(evaluator):
    assert_values(
        evaluator(cortex={"release": "0.14"}),
        {
            "'a'": "a",
            "np.float32([[1.5]])": [[1.5]],
            "np.int64(1)": 1,
            "datetime.datetime(2020, 1, 2, 3, 4)": "2020-01-02T03:04:00",
            "datetime.timedelta(minutes=1)": 60,
            "{2, 1}": [1, 2],
            "decimal.Decimal('1.5')": 1.5,
            "fractions.Fraction(1, 2)": 0.5,
            "1j": [0, 1],
            "enum.Enum('Kind', 'A').A": {"A": 1},
            "pd.DataFrame({'a': [5]})": {"index": [0], "a": [5]},
        },
    )


def test_the_containers_variables_change_no_answer(evaluator, tmp_path):
    """Cortex set these for its own server from the YAML, which rehost reads in their place."""
    names = """ACTIVE_NEURON API_SPEC ASYNC_WORKLOAD_PATH BUCKET CACHE_DIR DEBUGGING JOB_SPEC KIND
        LOG_CONFIG_FILE LOG_LEVEL MAX_WORKER_CONCURRENCY MODEL_DIR MULTIPLE_TF_SERVERS
        PROCESSES_PER_REPLICA PROJECT_DIR PROVIDER PYTHON_PATH QUEUE_URL READINESS_FILE
        SERVING_PORT SO_MAX_CONN STATSD_PORT TASK_SPEC TELEMETRY_DISABLE TF_BASE_SERVING_PORT
        TF_SERVING_HOST TF_SERVING_PORT THREADS_PER_PROCESS THREADS_PER_WORKER VERSION
        WORKERS_PER_REPLICA"""
    env = {f"CORTEX_{name}": "9" for name in names.split()} | {"HOST_IP": "9"}  # for StatsD
    assert evaluator(env=env)("config").json == {"a": 1}
    assert planned(tmp_path, env=env).args.workers == 1
