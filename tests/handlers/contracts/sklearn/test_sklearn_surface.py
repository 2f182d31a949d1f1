"""All that the scikit-learn container and sagemaker-containers 2.8.6 offer a script."""

import json
import pickle

import pytest
from rehost.configs import LoadError
from sklearn.linear_model import LinearRegression
from support import CSV, JSON, close_to, write
from support.local import planned
from support.surfaces import REFUSED, SET, UNUSED, check_variable, unsupported

FRAMEWORK, CONTAINER = "sagemaker_containers.beta.framework", "sagemaker_sklearn_container"
MODEL = "import sklearn\ndef model_fn(d): return 2\n"
HOOKS = {"code/inference.py": MODEL + "def predict_fn(data, model): return data * model\n"}
HTML = "text/html; charset=utf-8"
# Each module's members: those that answer requests, and those that train or start the server.
MEMBERS = {
    f"{FRAMEWORK}.content_types": ("JSON CSV OCTET_STREAM ANY NPY UTF8_TYPES", ""),
    f"{FRAMEWORK}.encoders": (
        "array_to_npy npy_to_numpy array_to_json json_to_numpy csv_to_numpy array_to_csv decode encode",
        "array_to_recordio_protobuf",
    ),
    f"{FRAMEWORK}.errors": (
        "ClientError UnsupportedFormatError",
        "InstallModuleError ImportModuleError ExecuteUserScriptError ChannelDoesNotExistException",
    ),
    f"{FRAMEWORK}.env": (
        "model_dir code_dir",
        "logger SAGEMAKER_BASE_PATH BASE_PATH_ENV base_dir input_dir input_config_dir output_dir "
        "output_data_dir output_intermediate_dir HYPERPARAMETERS_FILE RESOURCE_CONFIG_FILE "
        "INPUT_DATA_CONFIG_FILE hyperparameters_file_dir input_data_config_file_dir "
        "resource_config_file_dir read_hyperparameters read_resource_config read_input_data_config "
        "channel_path num_gpus num_cpus TrainingEnv ServingEnv write_env_vars",
    ),
    f"{FRAMEWORK}.logging": ("get_logger", "configure_logger log_script_invocation"),
    f"{FRAMEWORK}.transformer": (
        "default_input_fn default_output_fn",
        "default_model_fn default_predict_fn Transformer",
    ),
    f"{FRAMEWORK}.worker": ("Response", "env default_healthcheck_fn Worker Request"),
    # No member of these is supported, so one stands for all.
    f"{FRAMEWORK}.entry_point": ("", "run"),
    f"{FRAMEWORK}.files": ("", "download_and_extract"),
    f"{FRAMEWORK}.functions": ("", "matching_args"),
    f"{FRAMEWORK}.mapping": ("", "to_cmd_args"),
    f"{FRAMEWORK}.modules": ("", "import_module"),
    f"{FRAMEWORK}.mpi": ("", "MasterRunner"),
    f"{FRAMEWORK}.params": ("", "USER_PROGRAM_ENV"),
    f"{FRAMEWORK}.process": ("", "check_error"),
    f"{FRAMEWORK}.runner": ("", "RunnerType"),
    f"{FRAMEWORK}.server": ("", "start"),
    f"{FRAMEWORK}.trainer": ("", "train"),
    "sagemaker_containers.entry_point": ("", "run"),
    "sagemaker_containers._content_types": ("JSON", ""),
    f"{CONTAINER}.exceptions": ("BaseToolkitError AlgorithmError UserError PlatformError", ""),
    f"{CONTAINER}.serving": (
        "default_input_fn default_predict_fn default_output_fn",
        "logger is_multi_model default_model_fn import_module app main serving_entrypoint",
    ),
    f"{CONTAINER}.handler_service": ("", "HandlerService"),
    f"{CONTAINER}.serving_mms": ("", "start_model_server"),
    f"{CONTAINER}.training": ("", "train"),
}
IMPORTS = f"""
import flask, json
from {FRAMEWORK} import encoders, env, errors, transformer, worker
from {CONTAINER} import exceptions, serving
"""
VALUES = {
    "encoders.csv_to_numpy('1,2')": "array([1., 2.])",
    "encoders.csv_to_numpy('\"a,b\",c').tolist()": "['a,b', 'c']",
    "encoders.json_to_numpy('[1]', 'float32')": "array([1.], dtype=float32)",
    "encoders.npy_to_numpy(encoders.array_to_npy([1]))": "array([1])",
    "encoders.array_to_csv(['a,b']), encoders.array_to_json([1])": "('\"a,b\"\\n', '[1]')",
    "transformer.default_input_fn('1,2', 'text/csv')": "array([1., 2.])",
    "serving.default_input_fn('1,2', 'text/csv')": "array([1., 2.], dtype=float32)",
    "serving.default_output_fn([1], 'text/csv').get_data()": "b'1\\n'",
    "exceptions.UserError('no').message, str(errors.ClientError('no'))": "('no', 'no')",
    "flask.request.headers['X-Tag'], flask.request.args['q'], flask.request.path": "('t', '1', '/invocations')",
}
RESULTS = {
    "'a'": (200, "a", HTML),
    "b'a'": (200, "a", HTML),
    "{'a': 1}": (200, '{"a": 1}', JSON),
    "'a', 'text/csv'": (200, "a", CSV),
    "['a', 'b'], 'text/csv'": (200, "ab", CSV),
    "worker.Response('1')": (200, "1", JSON),
    "worker.Response('1', status='201 Created', headers={'Content-Type': 'a/b'})": (
        201,
        "1",
        "a/b",
    ),
    "worker.Response(iter('ab'), mimetype='text/csv')": (200, "ab", "text/csv; charset=utf-8"),
    "flask.Response('a', 202, mimetype='text/csv')": (202, "a", "text/csv; charset=utf-8"),
    "flask.Response(each for each in 'ab')": (200, "ab", HTML),
    "flask.jsonify(b=1, a=2)": (200, '{"a":2,"b":1}\n', JSON),
    "flask.make_response('a', 201)": (201, "a", HTML),
}
_NO_JAVA = "no Java runs"
VARIABLES = {
    "SAGEMAKER_BASE_DIR": (REFUSED, "/srv/ml"),
    "SAGEMAKER_SERVING_MODULE": (REFUSED, "mine:main"),
    "SAGEMAKER_MODEL_SERVER_TIMEOUT": (SET, "7", {"timeout_s": 7}),
    "SAGEMAKER_MODEL_SERVER_WORKERS": (SET, "7", {"workers": 7}),
    "SAGEMAKER_NUM_MODEL_WORKERS": (SET, "7", {"workers": 7}),
    "SAGEMAKER_REGION": (SET, "eu-west-1", {"env": {"SAGEMAKER_REGION": "eu-west-1", "AWS_REGION": "eu-west-1"}}),
    "CURRENT_HOST": (UNUSED, "a", "only training reads it"),
    "MAX_CONTENT_LENGTH": (UNUSED, "1", "`max_body_mb` decides"),
    "SAGEMAKER_MAX_REQUEST_SIZE": (UNUSED, "1", "`max_body_mb` decides"),
    "SAGEMAKER_MODEL_JOB_QUEUE_SIZE": (UNUSED, "1", "`max_queue` decides"),
    "SAGEMAKER_BIND_TO_PORT": (UNUSED, "9", "the ingress has the port"),
    "SAGEMAKER_SAFE_PORT_RANGE": (UNUSED, "9-10", "no port is opened"),
    "SAGEMAKER_USE_NGINX": (UNUSED, "false", "no nginx runs"),
    "SAGEMAKER_MAX_HEAP_SIZE": (UNUSED, "1m", _NO_JAVA),
    "SAGEMAKER_MAX_DIRECT_MEMORY_SIZE": (UNUSED, "1m", _NO_JAVA),
    "SKLEARN_MMS_CONFIG": (UNUSED, "/x", _NO_JAVA),
}  # fmt: skip
# test_inference_toolkit_surface.py has SAGEMAKER_PROGRAM, the default Accept and the log level.
# Installing a setup.py, and pip's variables, are tested with the requirements.


def test_every_member_of_a_module_is_there_or_refused(script):
    wanted = {name: " ".join(both).split() for name, both in MEMBERS.items()}
    refused = {f"{name}.{each}" for name, both in MEMBERS.items() for each in both[1].split()}
    assert unsupported(script, wanted) == refused


def test_the_members_and_every_type_of_result(script):
    model = script(
        f"{IMPORTS}{MODEL}def transform_fn(model, body, kind, accept): return eval(body)"
    )
    for code, expected in VALUES.items():
        assert model(f"repr(({code}))", headers={"x-tag": "t"}, query="q=1").text == expected
    for code, expected in RESULTS.items():
        answer = model(code)
        assert (answer.status, answer.text, answer.content_type) == expected, code
    assert model("flask.Response('', headers={'X-A': 'b'})").headers == {"X-A": "b"}
    assert model("kind", None, headers={"contenttype": CSV}).text == CSV
    assert "does not support FlaskResponse.set_cookie" in model("worker.Response().set_cookie").text
    assert model("setattr(worker.Response(), 'status', 404)").status == 500


def test_execution_parameters_may_come_as_a_flask_response(script):
    code = "import flask\ndef execution_parameters_fn(): return flask.jsonify(MaxPayloadInMB=1)\n"
    model = script(HOOKS["code/inference.py"] + code)
    assert model.description["executionParameters"] == {"MaxPayloadInMB": 1}


@pytest.mark.parametrize(
    ("line", "env", "expected"),
    [
        ("return [len(data), data[0]]", {}, [2, 1.0]),
        ("return model.predict([data])", {}, [5.0]),
        ("return model.predict(data)", {}, [5.0]),  # The container failed on this one.
        ("return data.shape[0]", {"SAGEMAKER_MULTI_MODEL": "true"}, 1),
    ],
)
def test_a_single_row_has_the_shape_that_the_container_gave(script, line, env, expected):
    fitted = LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [0, 1, 2])
    code = "import pickle\ndef model_fn(d): return pickle.load(open('m.pkl', 'rb'))\n"
    model = script(
        f"{code}def predict_fn(data, model): {line}", {"m.pkl": pickle.dumps(fitted)}, env=env
    )
    assert json.loads(model("1,2", CSV).body) == close_to(expected)


@pytest.mark.parametrize("name", VARIABLES)
def test_variables(load, tmp_path, name):
    check_variable(load, tmp_path, HOOKS, name, VARIABLES[name])


def test_the_script_is_not_fetched_from_another_s3_than_the_one_named(tmp_path):
    env = {
        "SAGEMAKER_SUBMIT_DIRECTORY": "s3://models/a.tar.gz",
        "S3_ENDPOINT_URL": "http://127.0.0.1:9",
    }
    with pytest.raises(LoadError, match="S3_ENDPOINT_URL is not read. Set AWS_ENDPOINT_URL_S3"):
        planned(write(tmp_path, HOOKS), env=env)
