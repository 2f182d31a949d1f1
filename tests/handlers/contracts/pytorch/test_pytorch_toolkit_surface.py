"""All that sagemaker-pytorch-inference 2.0.25 adds to the generic toolkit and to TorchServe."""

import io

import pytest
import torch
from support import CSV, JSON, releases, write
from support.surfaces import REFUSED, SET, UNUSED, check_variable, unsupported

PACKAGE = "sagemaker_pytorch_serving_container"
HOOKS = {"code/inference.py": "import torch\ndef model_fn(d): return torch.nn.Identity()\n"}
# Each module's members: those that answer requests, and those that start the server.
MEMBERS = {
    "default_pytorch_inference_handler": (
        "DefaultPytorchInferenceHandler DEFAULT_MODEL_FILENAME ModelLoadError",
        "INFERENCE_ACCELERATOR_PRESENT_ENV",
    ),
    "handler_service": ("HandlerService", "ENABLE_MULTI_MODEL"),
    "serving": ("", "HANDLER_SERVICE main"),
    "torchserve": (
        "",
        "logger TS_CONFIG_FILE DEFAULT_TS_CONFIG_FILE MME_TS_CONFIG_FILE DEFAULT_TS_LOG_FILE "
        "DEFAULT_TS_MODEL_NAME DEFAULT_HANDLER_SERVICE ENABLE_MULTI_MODEL MODEL_STORE "
        "PYTHON_PATH_ENV TS_NAMESPACE start_torchserve",
    ),
    "ts_environment": (
        "",
        "logger DEFAULT_TS_BATCH_SIZE DEFAULT_TS_MAX_BATCH_DELAY DEFAULT_TS_MIN_WORKERS "
        "DEFAULT_TS_MAX_WORKERS DEFAULT_TS_RESPONSE_TIMEOUT TorchServeEnvironment",
    ),
    "ts_parameters": (
        "",
        "MODEL_SERVER_BATCH_SIZE MODEL_SERVER_MAX_BATCH_DELAY MODEL_SERVER_MIN_WORKERS "
        "MODEL_SERVER_MAX_WORKERS MODEL_SERVER_RESPONSE_TIMEOUT",
    ),
}
VARIABLES = {
    "SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT": (REFUSED, "true"),
    "SAGEMAKER_TS_BATCH_SIZE": (SET, "7", {"max_size": 7}),
    "SAGEMAKER_TS_MAX_BATCH_DELAY": (SET, "7", {"max_wait_ms": 7}),
    "SAGEMAKER_TS_MIN_WORKERS": (SET, "7", {"workers": 7}),
    "SAGEMAKER_TS_RESPONSE_TIMEOUT": (SET, "7", {"timeout_s": 7}),
    "SAGEMAKER_TS_MAX_WORKERS": (UNUSED, "7", "TorchServe starts the least number"),
    "TS_DEFAULT_RESPONSE_TIMEOUT": (SET, "7", {"timeout_s": 7}),
    "TS_CONFIG_FILE": (REFUSED, "config.properties"),
    "TS_DECODE_INPUT_REQUEST": (REFUSED, "true"),
    "TS_SERVICE_ENVELOPE": (REFUSED, "json"),
}


def test_every_member_of_a_module_is_there_or_refused(script):
    wanted = {f"{PACKAGE}.{name}": " ".join(both).split() for name, both in MEMBERS.items()}
    refused = {f"{PACKAGE}.{name}.{n}" for name, both in MEMBERS.items() for n in both[1].split()}
    assert unsupported(script, wanted) == refused


def test_the_default_handler_and_its_service(load, tmp_path):
    torch.jit.script(torch.nn.ReLU()).save(tmp_path / "model.pt")
    code = f"""
        from {PACKAGE}.default_pytorch_inference_handler import DefaultPytorchInferenceHandler
        usual = DefaultPytorchInferenceHandler()
        model_fn = usual.default_model_fn
        def transform_fn(model, body, kind, accept):
            result = usual.default_predict_fn(usual.default_input_fn(body, kind), model)
            return repr([result.dtype, usual.default_output_fn(result, accept), usual.VALID_CONTENT_TYPES[0]])
    """
    model = load(write(tmp_path, {"code/inference.py": code}))
    assert model("-1,2", CSV, accept=CSV).text == repr([torch.float32, b"0.0\n2.0\n", JSON])
    service = (
        f"from {PACKAGE} import handler_service\nclass Mine(handler_service.HandlerService): pass"
    )
    write(tmp_path, {"code/inference.py": "", "s.py": service})
    assert load(tmp_path, env={"SAGEMAKER_HANDLER": "s"})([-1, 2]).json == [0, 2]


def test_a_tensor_from_the_scripts_output_fn_is_sent_as_torch_saves_it(script):
    model = script(HOOKS["code/inference.py"] + "def output_fn(result, accept): return result")
    assert torch.load(io.BytesIO(model([1, 2]).body)).tolist() == [1, 2]


@pytest.mark.parametrize("name", VARIABLES)
def test_variables(load, tmp_path, name):
    check_variable(load, tmp_path, HOOKS, name, VARIABLES[name])


def test_the_defaults_and_the_stand_ins_run_on_an_images_own_libraries(spawn, tmp_path):
    code = f"import {PACKAGE}.handler_service\n{HOOKS['code/inference.py']}"
    model = spawn(write(tmp_path, {"inference.py": code}), image=releases.PYTORCH, env=releases.PIP)
    assert model([1, 2]).json == [1, 2]
