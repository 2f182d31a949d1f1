"""All that sagemaker-inference 1.10.1 offers a script. Its source is walked, and its code is run."""

import ast
import json
import os
import re
import subprocess
import sys

import pytest
from rehost.configs import LoadError
from support import ASSETS, CSV, JSON, write
from support.local import planned
from support.surfaces import REFUSED, SET, UNUSED, check_variable, unsupported

SOURCE = ASSETS / "toolkit/sagemaker_inference"
MODEL = "def model_fn(d): return 2\n"
HOOKS = {"code/inference.py": MODEL + "def predict_fn(data, model): return data * model\n"}
IMPORTS = """
import io, numpy, scipy.sparse
from sagemaker_inference import content_types, decoder, encoder, environment, errors, logging, utils
from sagemaker_inference.default_inference_handler import DefaultInferenceHandler
def npz():
    scipy.sparse.save_npz(out := io.BytesIO(), scipy.sparse.csr_matrix([[0, 2]]))
    return out.getvalue()
"""
SAME = [
    "[getattr(content_types, n) for n in 'JSON CSV NPY NPZ ANY OCTET_STREAM UTF8_TYPES'.split()]",
    "decoder.decode(obj='[1, 2]', content_type='application/json')",
    "decoder._json_to_numpy('[1, 2]', numpy.float32), decoder._csv_to_numpy('1,2', dtype='float32')",
    "decoder._npy_to_numpy(encoder._array_to_npy([1])), decoder._npz_to_sparse(npz()).toarray()",
    "encoder.encode(array_like=[[1, 2]], content_type='text/csv'), sorted(encoder.SUPPORTED_CONTENT_TYPES)",
    "encoder._array_to_json(numpy.ones(2)), encoder._array_to_csv([1, 2])",
    "utils.parse_accept('a/b, c/d'), utils.remove_crlf('a\\r\\nb')",
    "utils.retrieve_content_type_header({'ContentType': 'a/b'})",
    "utils.write_file('note', 'a'), utils.read_file('note', 'rb')",
    "logging.configure_logger(), logging.get_logger().name",
    "[getattr(environment.Environment(), n) for n in ('module_name', 'default_accept', 'model_server_timeout', 'model_server_workers')]",
    "[getattr(errors.GenericInferenceToolkitError(422, 'no'), n) for n in ('status_code', 'message', 'phrase')]",
    "DefaultInferenceHandler().default_input_fn('1,2', 'text/csv')",
    "DefaultInferenceHandler().default_output_fn([1], 'a/b, text/csv')",
]
# They start and configure the Java server, or are details of the toolkit's own code.
NOT_SUPPORTED = re.compile(
    r"sagemaker_inference\.(model_server\.|parameters\.|utils\.CONTENT_TYPE_REGEX"
    r"|environment\.(DEFAULT_|SAGEMAKER_BASE_PATH|logger)|default_handler_service\.PYTHON_PATH_ENV)"
)
VARIABLES = {
    "SAGEMAKER_BASE_DIR": (REFUSED, "/srv/ml"),
    "SAGEMAKER_MAX_PAYLOAD_IN_MB": (SET, "7", {"max_body_mb": 7}),
    "SAGEMAKER_MODEL_SERVER_TIMEOUT": (SET, "7", {"timeout_s": 7}),
    "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": (SET, "7", {"timeout_s": 7}),
    "SAGEMAKER_MODEL_SERVER_WORKERS": (SET, "7", {"workers": 7}),
    "SAGEMAKER_STARTUP_TIMEOUT": (SET, "7", {"load_timeout_s": 7}),
    "SAGEMAKER_BIND_TO_PORT": (UNUSED, "9", "the ingress has the port"),
    "SAGEMAKER_SAFE_PORT_RANGE": (UNUSED, "9-10", "no port is opened"),
    "SAGEMAKER_MODEL_SERVER_VMARGS": (UNUSED, "-Xmx1g", "no Java runs"),
    "SAGEMAKER_MULTI_MODEL": (UNUSED, "true", "the hooks are called alike; `multi_model` loads"),
    # The server's, which the toolkit turns off for hooks.
    "MMS_DECODE_INPUT_REQUEST": (REFUSED, "true"),
    "MMS_CONFIG_FILE": (REFUSED, "config.properties"),
}
READ_BY_THE_WORKER = {
    "SAGEMAKER_PROGRAM": "other.py",
    "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": CSV,
    "SAGEMAKER_CONTAINER_LOG_LEVEL": "10",
    "SAGEMAKER_HANDLER": "sagemaker_inference.default_handler_service",
}
READ_BY_THE_INSTALLER = {"CA_REPOSITORY_ARN"}  # tested with the requirements


def members(path):
    for node in ast.parse(path.read_text()).body:
        targets = node.targets if isinstance(node, ast.Assign) else [node]
        yield from (getattr(each, "name", getattr(each, "id", "_")) for each in targets)


def test_every_member_of_a_module_is_there_or_refused(script):
    wanted = {
        f"sagemaker_inference.{path.stem}": [n for n in members(path) if not n.startswith("_")]
        for path in SOURCE.glob("[!_]*.py")
    }
    everything = {f"{module}.{name}" for module, names in wanted.items() for name in names}
    assert len(everything) > 50
    assert unsupported(script, wanted) == set(filter(NOT_SUPPORTED.match, everything))


def test_the_members_answer_as_the_toolkits(script, tmp_path):
    shown = f"[repr(eval(code)) for code in {SAME!r}]"
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{IMPORTS}import json; print(json.dumps({shown}))"],
        env=os.environ | {"PYTHONPATH": str(SOURCE.parent)},
        cwd=tmp_path,
    )
    model = script(f"{IMPORTS}{MODEL}def transform_fn(*given): return {shown}")
    assert model("1").json == json.loads(printed)


def test_every_variable_is_covered():
    source = "".join(path.read_text() for path in SOURCE.glob("*.py"))
    read = set(re.findall(r'"((?:SAGEMAKER|CA)_[A-Z_]+)"', source))
    assert len(read) > 12
    assert read <= {*VARIABLES, *READ_BY_THE_WORKER, *READ_BY_THE_INSTALLER}


@pytest.mark.parametrize("name", VARIABLES)
def test_variables(load, tmp_path, name):
    check_variable(load, tmp_path, HOOKS, name, VARIABLES[name])


def test_the_variables_that_the_worker_reads_and_sets(spawn, tmp_path):
    code = f"""import logging, subprocess, sys
{MODEL}def transform_fn(model, body, kind, accept):
    child = subprocess.check_output([sys.executable, "-c", "import helper"], text=True)
    return [accept, logging.getLogger().level, child]
"""
    write(tmp_path, {"code/other.py": code, "code/helper.py": "print('found')"})
    assert spawn(tmp_path, env=READ_BY_THE_WORKER)("1").json == [CSV, 10, "found\n"]
    with pytest.raises(LoadError, match="SAGEMAKER_CONTAINER_LOG_LEVEL must be a whole"):
        planned(tmp_path, env=READ_BY_THE_WORKER | {"SAGEMAKER_CONTAINER_LOG_LEVEL": "INFO"})


@pytest.mark.parametrize(
    ("result", "body", "content_type"),
    [
        ("'a', accept", "a", CSV),
        ("'a', 'json'", "a", "json"),
        ("b'a', 'text/plain', 'ignored'", "a", "text/plain"),
        ("{'a': 1}, 'application/json'", '{\n  "a": 1\n}', JSON),
        ("[1]", "[\n  1\n]", CSV),
    ],
)
def test_results(script, result, body, content_type):
    model = script(f"{MODEL}def transform_fn(model, body, kind, accept): return {result}")
    answer = model("1", accept=f"{CSV}, {JSON}")
    assert (answer.text, answer.content_type) == (body, content_type)


SERVICE = """
from sagemaker_inference.default_handler_service import DefaultHandlerService
class Service(DefaultHandlerService):
    def handle(self, data, context):
        return super().handle([{"body": each["body"].replace(b"one", b"1")} for each in data], context)
"""


def test_a_service_may_change_the_body_and_gets_it_undecoded(load, tmp_path):
    manifest = '{"model": {"handler": "service.py"}}'
    write(tmp_path, HOOKS | {"service.py": SERVICE, "MAR-INF/MANIFEST.json": manifest})
    assert load(tmp_path)("one,2", CSV).json == [2, 4]


def test_a_transformer_whose_override_would_be_skipped_is_refused(load, tmp_path):
    code = """
from sagemaker_inference.transformer import Transformer
class Mine(Transformer):
    def _default_transform_fn(self, *given): return "mine"
"""
    with pytest.raises(LoadError, match="Mine overrides Transformer._default_transform_fn"):
        load(write(tmp_path, HOOKS | {"s.py": code + SERVICE}), env={"SAGEMAKER_HANDLER": "s"})
