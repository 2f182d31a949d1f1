"""All that scripts can use of the SageMaker Hugging Face toolkit 2.6.0, and its variables."""

import base64
import io
import json

import pytest
from PIL import Image
from rehost.configs import LoadError
from support import CSV, JSON, NPY, SENTIMENT, from_npy, image_bytes, npy, surfaces, tiny, write
from support.surfaces import REFUSED, UNUSED

PACKAGE = "sagemaker_huggingface_inference_toolkit"
ECHO = "import transformers\ndef model_fn(d): pass\ndef predict_fn(data, model): return data\n"
HF = {"contract": "huggingface"}
IMAGES = ["image/" + name for name in ("jpeg", "png", "tiff", "bmp", "gif", "webp", "x-image")]
AUDIO = ["audio/" + name for name in ("x-flac", "mpeg", "wave", "ogg", "x-audio")]

# Each expression uses a member, and must have the value that it has in the toolkit.
SUPPORTED = {
    "content_types": {
        "[JSON, CSV, OCTET_STREAM, ANY, NPY]": [JSON, CSV, "application/octet-stream", "*/*", NPY],
        "UTF8_TYPES": [JSON, CSV],
        "[JPEG, PNG, TIFF, BMP, GIF, WEBP, X_IMAGE]": IMAGES,
        "sorted(VISION_TYPES)": sorted(IMAGES),
        "[FLAC, MP3, WAV, OGG, X_AUDIO]": AUDIO,
        "AUDIO_TYPES": AUDIO,
    },
    "decoder_encoder": {
        "decode(content='[1]', content_type='application/json')": [1],
        "decode_json('[1]')": [1],
        r"decode_csv('inputs\na')": {"inputs": ["a"]},
        "decode_audio(bytearray(b'a')) == {'inputs': b'a'}": True,
        "decode_image(encode_image(Image.new('L', (2, 3))))['inputs'].getpixel((1, 2))": [0, 0, 0],
        "encode_image(Image.new('L', (2, 3)), accept_type='image/gif')[:3] == b'GIF'": True,
        "encode(content=[{'a': 1}], accept_type='text/csv')": "a\r\n1\r\n",
        "encode_csv([{'a': 1}], 'text/csv')": "a\r\n1\r\n",
        "encode_json({'a': ['é/', 1.0]}, 'application/json')": '{"a":["é/",1.0]}',
    },
    "transformers_utils": {
        "get_pipeline('text-classification', -1, d, top_k=2)('a')[0].__len__()": 2,
        "[infer_task_from_model_architecture(d + '/config.json'), environ['HF_TASK']]": [
            "text-classification"
        ]
        * 2,
        "[_is_gpu_available(), is_aws_neuron_available(), TRUST_REMOTE_CODE]": [False] * 3,
        "[HF_API_TOKEN, HF_MODEL_REVISION]": [None, "v2"],
    },
}
REFUSED_MEMBERS = {
    "handler_service": """ENABLE_MULTI_MODEL PYTHON_PATH_ENV MODEL_FN INPUT_FN PREDICT_FN OUTPUT_FN
        TRANSFORM_FN logger""",
    "transformers_utils": """strtobool FRAMEWORK_MAPPING REPO_ID_SEPARATOR ARCHITECTURES_2_TASK
        create_artifact_filter infer_task_from_hub logger""",
}
REFUSED_MODULES = ("diffusers_utils", "mms_model_server", "optimum_utils", "serving")
# The rest are honoured, each in a test of its own here or in test_huggingface.py: HF_TASK,
# HF_MODEL_ID, HF_MODEL_REVISION, HF_API_TOKEN, HF_TRUST_REMOTE_CODE. Those that it reads through
# sagemaker_inference are in that toolkit's list.
VARIABLES = {
    "HF_OPTIMUM_BATCH_SIZE": (REFUSED, "4"),
    "HF_OPTIMUM_SEQUENCE_LENGTH": (REFUSED, "128"),
    "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": (UNUSED, CSV, "this toolkit always defaults to JSON"),
}


def test_members_of_its_modules(load, tmp_path):
    code = f"""
import importlib, json
from os import environ
from PIL import Image
def model_fn(d): return d
def transform_fn(d, body, kind, accept):
    name, expression = json.loads(body)
    members = vars(importlib.import_module("{PACKAGE}." + name))
    return json.dumps(eval(expression, {{**globals(), **members, "d": d}}))
"""
    write(
        tiny.encoder(tmp_path, "bert", "AutoModelForSequenceClassification"), {"inference.py": code}
    )
    model = load(tmp_path, env={"HF_MODEL_REVISION": "v2"})
    for name, uses in SUPPORTED.items():
        for expression, expected in uses.items():
            assert model([name, expression]).json == expected, expression
    for name in REFUSED_MODULES:
        assert f"No module named '{PACKAGE}.{name}'" in model([name, "1"]).text


def test_the_other_members_are_refused_by_name(script):
    wanted = {f"{PACKAGE}.{name}": members.split() for name, members in REFUSED_MEMBERS.items()}
    assert len(surfaces.unsupported(script, wanted)) == sum(map(len, wanted.values()))


def test_every_step_and_attribute_of_the_service(load, tmp_path):
    service = f"""
import json
from {PACKAGE}.handler_service import HuggingFaceHandlerService
class Service(HuggingFaceHandlerService):
    def transform_fn(self, model, body, content_type, accept):
        name = json.loads(body).get("name")
        if name: return json.dumps(getattr(self, name))
        return "<" + super().transform_fn(model, body, content_type, accept)
"""
    files = {
        "service.py": service,
        "code/inference.py": "def output_fn(found, accept, context): return found[0]['label'][:5]",
    }
    write(tiny.encoder(tmp_path, "bert", "AutoModelForSequenceClassification"), files)
    model = load(tmp_path, env={"SAGEMAKER_HANDLER": "service"})
    assert model({"inputs": "a"}).text == "<LABEL"
    held = {"error": None, "manifest": None, "batch_size": 1, "device": -1}
    for name, value in (held | {"initialized": True, "attempted_init": True}).items():
        assert model({"name": name}).json == value
    steps = ("load", "preprocess", "predict", "postprocess", "transform")
    extras = [f"{step}_extra_arg" for step in steps]
    for name in (*extras, "function_extra_arg", "log_func_implementation_found_or_not"):
        assert f"does not support Service.{name}" in model({"name": name}).text


@pytest.mark.parametrize("name", VARIABLES)
def test_variables(load, tmp_path, name):
    surfaces.check_variable(load, tmp_path, {"inference.py": ECHO}, name, VARIABLES[name], **HF)


def test_the_model_is_told_its_task_and_fetched_at_its_revision(script):
    code = "import os\ndef predict_fn(data, model): return [os.environ['HF_TASK']]"
    named = {"HF_MODEL_ID": SENTIMENT.removeprefix("hf://")}
    assert script(code, env=named)({}).json == ["text-classification"]
    with pytest.raises(LoadError, match="not in the local cache"):
        script(code, env=named | {"HF_MODEL_REVISION": "another"})


def test_every_decoder_and_encoder(script):
    model = script(ECHO.replace("return data", "return data['inputs']"), **HF)
    red = Image.new("RGB", (2, 3), "red")
    for kind in IMAGES:
        name = kind.removeprefix("image/").replace("x-image", "png").upper()
        found = Image.open(io.BytesIO(model(image_bytes(red, name), kind, accept=kind).body))
        assert (found.format, found.size) == (name, (2, 3))
    assert Image.open(
        io.BytesIO(base64.b64decode(model(image_bytes(red), "image/png").json))
    ).size == (2, 3)
    assert model("question,context\na,b", CSV, accept=CSV).text == "question,context\r\na,b\r\n"
    assert from_npy(model({"inputs": [1, 2]}, accept=NPY).body).tolist() == [1, 2]
    shows = script(ECHO.replace("return data", "return repr(data)"), **HF)
    assert {shows(b"ab", kind).json for kind in AUDIO} == {"{'inputs': b'ab'}"}
    assert shows(npy([1]), NPY).json == "array([1])"


def test_every_type_that_is_written_as_json(script):
    code = "import datetime, numpy, torch\n" + ECHO.replace("return data", "return eval(data)")
    model = script(code, **HF)
    for expression, expected in {
        "numpy.int64(2), numpy.float32(0.1), numpy.bool_(1)": "[2,0.10000000149011612,true]",
        "{1: numpy.eye(1), 'a': torch.ones(1)}": '{"1":[[1.0]],"a":[1.0]}',
        "datetime.datetime(2020, 1, 2, 3)": '"2020-01-02 03:00:00"',
        "None, 'é', 2**70": '[null,"é",1180591620717411303424]',
    }.items():
        assert model(json.dumps(expression)).text == expected
    for expression in ("float('nan')", "numpy.array([numpy.inf])", "{1}", "b'a'"):
        assert model(json.dumps(expression)).status == 500
