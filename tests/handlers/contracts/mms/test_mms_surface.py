"""All that Multi Model Server 1.1.11 offers a handler. Its Python side is walked and run."""

import struct

import pytest
from mms.context import Context, RequestProcessor
from mms.metrics.metrics_store import MetricsStore
from mms.protocol.otf_message_handler import create_predict_response
from rehost.handlers.metrics import Metrics
from support import write
from support.surfaces import REFUSED, SET, check_variable, public

EVALUATES = """
def handle(data, context):
    if data is not None:
        return [eval(data[0]["body"], {"c": context, "p": context.request_processor[0]})]
"""
ECHO = {"h.py": "def handle(data, context): return data and [data[0]['body']]"}
# Together these use every member. Each is run on the server's own objects too.
SAME = [
    "c.model_name, c.manifest, c.request_ids, c.get_request_id(), len(c.request_processor)",
    "[c.system_properties[key] for key in ('gpu_id', 'batch_size', 'server_name', 'server_version')]",
    "c.get_all_request_header(0)['x-tag'], c.get_request_header(0, 'x-tag')",
    "p.get_request_properties()['x-tag'], p.get_request_property('none')",
    "c.set_response_content_type(0, 'a/b'), c.get_response_content_type(0)",
    "c.set_response_header(0, 'A', 'b'), c.get_response_headers(0), p.get_response_header('A')",
    "p.add_response_property('A', 'b'), p.get_response_headers()",
    "c.set_response_status(201, 'a'), p.get_response_status_code(), p.get_response_status_phrase()",
    "c.set_all_response_status(202), c.get_response_status(0)",
    "p.report_status(203), c.get_response_status(0), c.metrics.model_name",
]
RECORDS = {
    "c.metrics.add_counter('N', 2)": ("counter", 2),
    "c.metrics.add_error('N', 'It broke.')": ("counter", 1),
    "c.metrics.add_metric('N', 2, 0, 'ms')": ("gauge", 2),
    "c.metrics.add_percent('N', 2)": ("gauge", 2),
    "c.metrics.add_size('N', 2, unit='kB')": ("gauge", 2),
    "c.metrics.add_time('N', 2)": ("histogram", 2),
}
REFUSED_MEMBERS = ["c.metrics.cache", "c.metrics.store"]  # the server's own plumbing
_OF_THE_SERVER = """
    ASYNC_LOGGING CERTIFICATE_FILE CORS_ALLOWED_HEADERS CORS_ALLOWED_METHODS CORS_ALLOWED_ORIGIN
    DEBUG INFERENCE_ADDRESS KEYSTORE KEYSTORE_PASS KEYSTORE_TYPE MANAGEMENT_ADDRESS
    NETTY_CLIENT_THREADS NUMBER_OF_NETTY_THREADS PREFER_DIRECT_BUFFER PRIVATE_KEY_FILE
    UNREGISTER_MODEL_TIMEOUT
"""
WITHOUT_BEARING = {
    "the Java server's ports, threads, logs and access": [f"MMS_{n}" for n in _OF_THE_SERVER.split()],
    "the same": ["JAVA_HOME", "LOG_LOCATION", "METRICS_LOCATION", "MODEL_SERVER_HOME", "TEMP"],
    "`source` names the model": ["MMS_LOAD_MODELS", "MMS_MODEL_STORE"],
    "it only saves memory, by loading before the fork": ["MMS_PRELOAD_MODEL"],
    "`gpus`, `max_queue` and `max_body_mb` decide, and a reply has no limit": [
        "MMS_NUMBER_OF_GPU", "MMS_JOB_QUEUE_SIZE", "MMS_MAX_REQUEST_SIZE", "MMS_MAX_RESPONSE_SIZE",
    ],
    "they only change the speed": ["OMP_NUM_THREADS", "MXNET_USE_OPERATOR_TUNING"],
}  # fmt: skip
VARIABLES = {
    "MMS_BLACKLIST_ENV_VARS": (REFUSED, ".*KEY.*"),
    "MMS_CONFIG_FILE": (REFUSED, "config.properties"),
    "MMS_DEFAULT_SERVICE_HANDLER": (REFUSED, "other:handle"),
    "MMS_DECODE_INPUT_REQUEST": (SET, "false", {"raw_body": True}),
    "MMS_DEFAULT_RESPONSE_TIMEOUT": (SET, "2", {"timeout_s": 120}),
    "MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS": (SET, "7", {"timeout_s": 7}),
    "MMS_DEFAULT_WORKERS_PER_MODEL": (SET, "7", {"workers": 7}),
}


def theirs():
    context = Context("test", None, {"model": {"modelName": "test"}}, 1, None, "1.1.11")
    context.request_ids, context.request_processor = {0: "id-1"}, [RequestProcessor({"x-tag": "t"})]
    context.metrics = MetricsStore(context.request_ids, "test")
    return context


@pytest.fixture
def ours(spawn, tmp_path):
    model = spawn(write(tmp_path, {"h.py": EVALUATES}))
    return lambda code: model(code, "text/plain", headers={"x-tag": "t"})


def test_every_member_is_covered():
    context, used = theirs(), " ".join([*SAME, *RECORDS, *REFUSED_MEMBERS])
    members = public(context) | public(context.request_processor[0]) | public(context.metrics)
    assert [name for name in members if f".{name}" not in used] == []


def test_the_context_and_the_results_are_the_servers(ours):
    for code in SAME:
        context = theirs()
        expected = repr(eval(code, {"c": context, "p": context.request_processor[0]}))
        answer = ours(f"repr(({code}))")
        assert (answer.status, answer.text) == (context.get_response_status(0)[0], expected), code
    for code in REFUSED_MEMBERS:
        assert f"does not support MetricsStore.{code.rpartition('.')[2]}" in ours(code).text
    for code in ["b'\\xff'", "bytearray(b'a')", "'é'", "None", "1.5", "(1, 2)", "[{'a': []}]"]:
        body = ours(code).body
        framed = create_predict_response([eval(code)], {0: "id-1"}, "", 200, theirs())
        assert framed.endswith(struct.pack("!i", len(body)) + body + struct.pack("!i", -1)), code


def test_metrics(load, tmp_path):
    seen = []

    class Seen(Metrics):
        def record(self, kind, name, value, tags):
            seen.append((kind, value))

    model = load(write(tmp_path, {"h.py": EVALUATES}), metrics=Seen())
    assert {model(code, "text/plain").status for code in RECORDS} == {200}
    assert seen == list(RECORDS.values())


@pytest.mark.parametrize("name", VARIABLES)
def test_variables(load, tmp_path, name):
    check_variable(load, tmp_path, ECHO, name, VARIABLES[name])


def test_variables_without_a_bearing(load, tmp_path):
    env = {name: "1" for names in WITHOUT_BEARING.values() for name in names}
    assert load(write(tmp_path, ECHO), env=env)([1, 2]).json == [1, 2]
