"""All that TorchServe 0.12 offers a handler. Its Python side is walked, and run beside ours."""

import io
import json
import struct

import pytest
import torch
import ts
import yaml
from rehost.configs import LoadError
from rehost.handlers.metrics import Metrics
from support import JSON, write
from support.local import planned, request
from support.surfaces import REFUSED, SET, UNUSED, check_variable, public
from ts.context import Context, RequestProcessor
from ts.metrics.caching_metric import CachingMetric
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.protocol.otf_message_handler import create_predict_response

EVALUATES = """
import numpy, torch, ts
from ts.metrics.dimension import Dimension
from ts.metrics.metric_type_enum import MetricTypes
def handle(data, context):
    if data is None:
        return context.set_response_status(200, "There is no request yet.")
    c, p, m = context, context.request_processor[0], context.metrics
    return [eval(data[0]["body"], {**globals(), **locals()})]
"""
ECHO = {"h.py": "def handle(data, context): return data and [data[0]['body']]"}
HEADERS = {"ts_request_sequence_id": "s-1", "x-tag": "t"}
# Each is run on TorchServe's own objects too. `c` is the context, and `p` a request processor.
SAME = {
    "get_all_request_header": "c.get_all_request_header(0)['x-tag']",
    "get_request_header": "c.get_request_header(0, 'x-tag'), c.get_request_header(0, 'none')",
    "get_request_id": "c.get_request_id(), c.get_request_id(3)",
    "get_response_content_type": "c.get_response_content_type(0)",
    "get_response_headers": "c.get_response_headers(0).update(a='b'), p.get_response_headers()",
    "get_response_status": "c.get_response_status(0)",
    "get_sequence_id": "c.get_sequence_id(0)",
    "header_key_sequence_end": "c.header_key_sequence_end",
    "header_key_sequence_id": "c.header_key_sequence_id",
    "header_key_sequence_start": "c.header_key_sequence_start",
    "manifest": "c.manifest",
    "metrics": "c.metrics.add_counter('Seen', 1)",
    "model_name": "c.model_name",
    "model_yaml_config": "c.model_yaml_config",
    "request_ids": "c.request_ids",
    "request_processor": "len(c.request_processor)",
    "set_all_response_status": "c.set_all_response_status(202, 'a'), c.get_response_status(0)",
    "set_response_content_type": "c.set_response_content_type(0, 'a/b'), c.get_response_headers(0)",
    "set_response_header": "c.set_response_header(0, 'X-A', 'b'), c.get_response_headers(0)",
    "set_response_status": "c.set_response_status(201), c.get_response_status(0)",
    "stopping_criteria": "c.stopping_criteria",
    "system_properties": "{**c.system_properties, 'model_dir': None}",
    "add_response_property": "p.add_response_property('a', 'b'), p.get_response_headers()",
    "get_request_properties": "p.get_request_properties().update(A='b'), p.get_request_property('A')",
    "get_request_property": "p.get_request_property('x-tag')",
    "get_response_header": "c.set_response_header(0, 'X-A', 'b'), p.get_response_header('X-A')",
    "get_response_status_code": "p.get_response_status_code()",
    "get_response_status_phrase": "p.get_response_status_phrase()",
    "report_status": "p.report_status(203, 'x'), c.get_response_status(0)",
}
CACHED = "m.add_metric_to_cache('N', 'ms', ['K'], MetricTypes.GAUGE)"
TAGGED = "dimensions=[Dimension('K', 'v')]"
RECORDS = {
    "add_counter": (f"m.add_counter('N', 2, {TAGGED})", "counter"),
    "add_error": (f"m.add_error('N', 2, {TAGGED})", "counter"),
    "add_metric": (f"m.add_metric('N', 2, 'ms', {TAGGED}, metric_type=MetricTypes.COUNTER)", "counter"),
    "add_percent": (f"m.add_percent('N', 2, {TAGGED})", "gauge"),
    "add_size": (f"m.add_size('N', 2, {TAGGED})", "gauge"),
    "add_time": ("m.add_time('N', 2, None, 'ms', [Dimension('K', 'v')])", "histogram"),
    "add_metric_to_cache": (f"{CACHED}.add_or_update(2, ['v'])", "gauge"),
    "add_or_update": (f"{CACHED}.add_or_update(value=2, dimension_values=['v'])", "gauge"),
    "get_metric": (f"{CACHED} and m.get_metric('N', MetricTypes.GAUGE).add_or_update(2, ['v'])", "gauge"),
    "update": (f"m.get_metric('N').update(2, {TAGGED})", "counter"),
}  # fmt: skip
METRICS_SAY = {
    "cache_keys": (f"{CACHED} and m.cache_keys()[0]", "gauge:N"),
    "model_name": ("m.model_name", "test"),
    "request_ids": ("m.request_ids", None),
    "set_request_ids": ("m.set_request_ids('a') or m.request_ids", "a"),
    "dimension_names": (f"{CACHED}.dimension_names", ["K"]),
    "metric_name": (f"{CACHED}.metric_name", "N"),
    "metric_type": (f"{CACHED}.metric_type.value", "gauge"),
    "unit": (f"{CACHED}.unit", "ms"),
}
# The server's own plumbing.
REFUSED_MEMBERS = {
    "cl_socket": "c",
    "emit_metrics": CACHED,
    **dict.fromkeys(["cache", "config_file_path", "initialize_cache", "store"], "m"),
}

_OF_THE_SERVER = """
    ALLOWED_URLS ASYNC_LOGGING BENCHMARK CERTIFICATE_FILE CORS_ALLOWED_HEADERS CORS_ALLOWED_METHODS
    CORS_ALLOWED_ORIGIN CPP_LOG_CONFIG CPU_LAUNCHER_ARGS CPU_LAUNCHER_ENABLE DEBUG
    DISABLE_SYSTEM_METRICS DISABLE_TOKEN_AUTHORIZATION ENABLE_GRPC_SSL ENABLE_METRICS_API
    ENABLE_MODEL_API GRPC_INFERENCE_ADDRESS GRPC_INFERENCE_MAX_CONNECTION_AGE_GRACE_MS
    GRPC_INFERENCE_MAX_CONNECTION_AGE_MS GRPC_INFERENCE_PORT GRPC_MANAGEMENT_ADDRESS
    GRPC_MANAGEMENT_MAX_CONNECTION_AGE_GRACE_MS GRPC_MANAGEMENT_MAX_CONNECTION_AGE_MS
    GRPC_MANAGEMENT_PORT INFERENCE_ADDRESS INITIAL_DISTRIBUTION_PORT INITIAL_WORKER_PORT KEYSTORE
    KEYSTORE_PASS KEYSTORE_TYPE MANAGEMENT_ADDRESS METRICS_ADDRESS METRICS_CONFIG METRICS_MODE
    MODEL_METRICS_AUTO_DETECT MODEL_SERVER_HOME NETTY_CLIENT_THREADS NUMBER_OF_NETTY_THREADS
    OPEN_INFERENCE_PROTOCOL PREFER_DIRECT_BUFFER PRIVATE_KEY_FILE TOKEN_EXPIRATION_TIME_MIN
    UNREGISTER_MODEL_TIMEOUT WORKFLOW_STORE
"""
WITHOUT_BEARING = {
    "the Java server's ports, threads, logs and access": [f"TS_{n}" for n in _OF_THE_SERVER.split()],
    "the same": ["JAVA_HOME", "LOG_LOCATION", "METRICS_LOCATION", "SM_TELEMETRY_LOG", "TEMP"],
    "`source` names the model": ["TS_LOAD_MODELS", "TS_MODEL_STORE"],
    "`gpus`, `max_queue` and `max_body_mb` decide, and a reply has no limit": [
        "TS_NUMBER_OF_GPU", "TS_JOB_QUEUE_SIZE", "TS_MAX_REQUEST_SIZE", "TS_MAX_RESPONSE_SIZE",
    ],
    "a model's requirements are always installed": ["TS_INSTALL_PY_DEP_PER_MODEL"],
    "only sequenceBatching reads them, which is refused": [
        "TS_HEADER_KEY_SEQUENCE_ID", "TS_HEADER_KEY_SEQUENCE_START", "TS_HEADER_KEY_SEQUENCE_END",
    ],
    "only parallelType sets them, which is refused": ["LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE"],
    "the real BaseHandler reads them itself": ["TS_IPEX_ENABLE", "TS_IPEX_GPU_ENABLE", "ENABLE_TORCH_PROFILER"],
}  # fmt: skip
VARIABLES = {
    "TS_BLACKLIST_ENV_VARS": (REFUSED, ".*KEY.*"),
    "TS_CONFIG_FILE": (REFUSED, "config.properties"),
    "TS_DEFAULT_SERVICE_HANDLER": (REFUSED, "other:handle"),
    "TS_DECODE_INPUT_REQUEST": (SET, "false", {"raw_body": True}),
    "TS_DEFAULT_RESPONSE_TIMEOUT": (SET, "7", {"timeout_s": 7}),
    "TS_DEFAULT_STARTUP_TIMEOUT": (SET, "7", {"load_timeout_s": 7}),
    "TS_DEFAULT_WORKERS_PER_MODEL": (SET, "7", {"workers": 7}),
    "TS_SERVICE_ENVELOPE": (SET, "kfserving", {"envelope": "kserve"}),
}
_OF_SEQUENCES = "only sequenceBatching reads it"
CONFIG = {
    "batchSize": (SET, 7, {"max_size": 7}),
    "maxBatchDelay": (SET, 7, {"max_wait_ms": 7}),
    "minWorkers": (SET, 7, {"workers": 7}),
    "responseTimeout": (SET, 7, {"timeout_s": 7}),
    "startupTimeout": (SET, 7, {"load_timeout_s": 7}),
    "asyncCommunication": (REFUSED, True),
    "continuousBatching": (REFUSED, True),
    "parallelType": (REFUSED, "tp"),
    "sequenceBatching": (REFUSED, True),
    "maxWorkers": (UNUSED, 7, "TorchServe starts minWorkers"),
    "deviceType": (UNUSED, "gpu", "`gpus` decides"),
    "deviceIds": (UNUSED, [1], "Ray assigns the GPUs"),
    "parallelLevel": (UNUSED, 2, "only parallelType reads it"),
    "torchrun": (UNUSED, {"nproc-per-node": 2}, "only parallelType reads it"),
    "maxRetryTimeoutInSec": (UNUSED, 7, "a lost worker is always replaced"),
    "clientTimeoutInMills": (UNUSED, 7, "a request whose caller has left is dropped"),
    "jobQueueSize": (UNUSED, 7, "`max_queue` decides"),
    "useJobTicket": (UNUSED, True, "`max_queue` decides"),
    "useVenv": (UNUSED, True, "a model always has its own packages"),
    "sequenceMaxIdleMSec": (UNUSED, 7, _OF_SEQUENCES),
    "sequenceTimeoutMSec": (UNUSED, 7, _OF_SEQUENCES),
    "maxSequenceJobQueueSize": (UNUSED, 7, _OF_SEQUENCES),
    "maxNumSequence": (UNUSED, 7, _OF_SEQUENCES),
}


def theirs():
    metrics = MetricsCacheYamlImpl(f"{ts.__path__[0]}/configs/metrics.yaml")
    manifest = {"model": {"modelName": "test"}}
    context = Context("test", None, manifest, 1, None, ts.__version__, True, metrics, {})
    context.request_ids, context.request_processor = {0: "id-1"}, [RequestProcessor(dict(HEADERS))]
    context.cl_socket = None  # The worker adds it.
    return context


@pytest.fixture
def evaluate(load, tmp_path):
    def start(**args):
        model = load(write(tmp_path, {"h.py": EVALUATES}), **args)
        return lambda code, **more: model(code, "text/plain", headers=HEADERS, **more)

    return start


def test_every_member_is_covered():
    context = theirs()
    objects = [context, context.request_processor[0], context.metrics, CachingMetric("N", "ms")]
    assert set().union(*map(public, objects)) == {*SAME, *RECORDS, *METRICS_SAY, *REFUSED_MEMBERS}


def test_the_context_answers_as_torchserves(evaluate):
    ours = evaluate()
    for code in SAME.values():
        context = theirs()
        expected = repr(eval(code, {"c": context, "p": context.request_processor[0]}))
        answer = ours(f"repr(({code}))")
        assert (answer.status, answer.text) == (context.get_response_status(0)[0], expected), code
        for name, value in context.get_response_headers(0).items():
            assert {**answer.headers, "content-type": answer.content_type}[name] == value


def test_metrics_and_refusals(evaluate):
    seen = []

    class Seen(Metrics):
        def record(self, *values):
            seen.append(values)

    ours = evaluate(metrics=Seen())
    for code, kind in RECORDS.values():
        assert ours(code).status == 200
        assert seen.pop() == (kind, "N", 2, {"K": "v"}), code
    for code, expected in METRICS_SAY.values():
        assert ours(f"[{code}]").json == [expected]
    for name, owner in REFUSED_MEMBERS.items():
        answer = ours(f"{owner}.{name}")
        assert (answer.status, "does not support" in answer.text, name in answer.text) == (
            500,
            True,
            True,
        )


def test_every_type_of_result_is_sent_as_torchserve_sends_it(evaluate):
    ours = evaluate()
    for code in [
        "b'\\xff'",
        "bytearray(b'a')",
        "'é'",
        "None",
        "1.5",
        "True",
        "(1, 2)",
        "[{'a': []}]",
    ]:
        body = ours(code).body
        framed = create_predict_response([eval(code)], {0: "id-1"}, "", 200, theirs())
        assert framed.endswith(struct.pack("!i", len(body)) + body + struct.pack("!i", -1)), code
    saved = ours("torch.tensor([[1, 2]], dtype=torch.int8)")
    tensor = torch.load(io.BytesIO(saved.body))
    assert (tensor.tolist(), tensor.dtype, saved.content_type) == ([[1, 2]], torch.int8, None)
    assert ours("object()").status == 500


def test_the_query_is_part_of_the_data(evaluate):
    answer = evaluate()("repr((data[0]['top'], data[0]['x']))", query="top=a+%C3%A9&x=")
    assert answer.text == repr((bytearray("a é".encode()), bytearray()))


def test_an_explanation_or_a_description_is_never_batched_with_predictions(load, tmp_path):
    code = """
        from ts.torch_handler.base_handler import BaseHandler
        class Mine(BaseHandler):
            def initialize(self, context): pass
            def preprocess(self, data): return data
            def inference(self, data): return data
            def postprocess(self, data): return [["prediction"] for _ in data]
            def get_insights(self, data, inputs, target): return [["explanation"] for _ in data]
            def describe_handle(self): return ["description"]
    """
    model = load(write(tmp_path, {"h.py": code}), batch={"max_size": 4})
    asked = [{}, {"explain": "True"}, {"describe": "True"}, {}]
    answers = model.together([request("1", JSON, headers=each) for each in asked])
    assert [a.json[0] for a in answers] == [
        "prediction",
        "explanation",
        "description",
        "prediction",
    ]


def test_the_variables_that_the_context_shows(evaluate):
    names = {f"TS_REQUEST_SEQUENCE_{part}": "x-tag" for part in ("ID", "START", "END")}
    ours = evaluate(env=names | {"TS_LIMIT_MAX_IMAGE_PIXELS": "false"})
    code = "c.get_sequence_id(0), c.header_key_sequence_start, c.header_key_sequence_end"
    assert ours(code).json == ["t", "x-tag", "x-tag"]
    assert ours("[c.system_properties['limit_max_image_pixels']]").json == [False]


@pytest.mark.parametrize("name", VARIABLES)
def test_variables(load, tmp_path, name):
    check_variable(load, tmp_path, ECHO, name, VARIABLES[name])


def test_variables_without_a_bearing(load, tmp_path):
    env = {name: "1" for names in WITHOUT_BEARING.values() for name in names}
    assert load(write(tmp_path, ECHO), env=env)([1, 2]).json == [1, 2]


@pytest.mark.parametrize("key", CONFIG)
def test_keys_of_the_models_config(load, tmp_path, key):
    verdict, value, *rest = CONFIG[key]
    manifest = json.dumps({"model": {"handler": "h.py", "configFile": "c.yaml"}})
    write(tmp_path, ECHO | {"MAR-INF/MANIFEST.json": manifest, "c.yaml": yaml.dump({key: value})})
    if verdict == REFUSED:
        with pytest.raises(LoadError, match=key):
            planned(tmp_path)
    elif verdict == SET:
        settings = planned(tmp_path).plan.settings
        assert rest[0].items() <= (settings | settings["batch"]).items()
    else:
        assert load(tmp_path)([1, 2]).json == [1, 2]
