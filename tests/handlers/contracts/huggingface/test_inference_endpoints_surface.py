"""What huggingface-inference-toolkit 0.5.6 gives a handler.py, takes from it, and reads."""

import base64
import json

import pytest
from PIL import Image
from rehost.configs import LoadError
from support import image_bytes, local, releases, tiny, write

HANDLER = """
import dataclasses, datetime, enum, uuid, numpy
from huggingface_inference_toolkit.logging import logger
class EndpointHandler:
    def __init__(self, path): logger.info(path)
    def __call__(self, data): return eval(data["eval"]) if "eval" in data else repr(data)
"""
AUDIO = "x-flac flac mpeg x-mpeg-3 wave wav x-wav ogg x-audio webm webm;codecs=opus AMR amr AMR-WB AMR-WB+ m4a x-m4a"
REFUSED = {
    "AIP_MODE": "PREDICTION",
    "AIP_STORAGE_URI": "gs://a/b",
    "HF_OPTIMUM_BATCH_SIZE": "2",
    "HF_OPTIMUM_SEQUENCE_LENGTH": "8",
}
WITHOUT_BEARING = {
    # These choose where the files lie, or fetch them if there are none. `source` does both.
    "HF_MODEL_DIR": "/repository",
    "HF_MODEL_ID": "/repository",
    "HF_FRAMEWORK": "pytorch",
    # These two apply to an hf:// source, as tests/sources/fetching/test_hub.py shows.
    "HF_REVISION": "v2",
    "HF_HUB_TOKEN": "secret",
    "HF_TRUST_REMOTE_CODE": "1",  # It is for a pipeline, and for code from the Hub.
    "HF_MODULE_NAME": "other.Name",  # It is only the module's key in sys.modules.
    "AIP_PREDICT_ROUTE": "/a",  # These are read only under AIP_MODE.
    "AIP_HEALTH_ROUTE": "/b",
}


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, {"handler.py": HANDLER})


def test_what_a_handler_gets(load, folder):
    model = load(folder, env=WITHOUT_BEARING)
    assert model({"instances": [1]}).json == "{'instances': [1]}"
    answer = model({"inputs": 1}, query="a=2&b=0.5&c=true&d=True&e=-1&f=")
    typed = {"a": 2, "b": "0.5", "c": True, "d": "True", "e": "-1", "f": ""}
    assert answer.json == repr({"inputs": 1, "parameters": typed})
    assert {model(b"ab", f"audio/{name}").json for name in AUDIO.split()} == {"{'inputs': b'ab'}"}
    for name in ("png", "jpeg", "jpg", "tiff", "bmp", "gif", "webp", "x-image"):
        assert (
            "mode=RGB size=2x3" in model(image_bytes(Image.new("L", (2, 3))), f"image/{name}").json
        )


def test_every_type_that_is_written_as_json(load, folder):
    model = load(folder)
    for expression, expected in {
        "float('nan'), numpy.float32(0.1), numpy.eye(1)": "[null,0.1,[[1.0]]]",
        "datetime.datetime(2020, 1, 2, 3), datetime.time(4)": '["2020-01-02T03:00:00","04:00:00"]',
        "dataclasses.make_dataclass('A', 'a')(1), enum.Enum('B', 'b').b": '[{"a":1},1]',
        "uuid.UUID(int=0)": '"00000000-0000-0000-0000-000000000000"',
    }.items():
        assert model({"inputs": 1, "eval": expression}).text == expected
    picture = {"inputs": 1, "eval": "__import__('PIL.Image').Image.new('L', (1, 1))"}
    assert base64.b64decode(model(picture).json) == model(picture, accept="image/png").body


def test_an_audio_task_decodes_base64_beside_parameters(load, folder):
    model = load(folder, env={"HF_TASK": "audio-classification"})
    assert model({"inputs": "YWI=", "parameters": {}}).json == "{'inputs': b'ab', 'parameters': {}}"
    assert model({"inputs": "YWI="}).json == "{'inputs': 'YWI='}"
    assert model({"inputs": "?", "parameters": {}}).status == 400


@pytest.mark.parametrize(
    ("name", "kind", "env"),
    [
        ("mine.py", "EndpointHandler", {"HF_DEFAULT_PIPELINE_NAME": "mine.py"}),
        ("pipeline.py", "PreTrainedPipeline", {}),
    ],
)
def test_the_other_places_of_a_handler(load, tmp_path, name, kind, env):
    tiny.encoder(tmp_path, "bert", "AutoModelForSequenceClassification")
    write(tmp_path, {name: HANDLER.replace("EndpointHandler", kind)})
    assert load(tmp_path, env=env)({"inputs": "a"}).json == "{'inputs': 'a'}"


def test_sagemakers_container_ran_the_pipeline_and_not_the_handler(load, folder):
    tiny.encoder(folder, "bert", "AutoModelForSequenceClassification")
    image = {"image": releases.HUGGING_FACE, "libraries": "server"}
    assert list(load(folder, **image)({"inputs": "a"}).json[0]) == ["label", "score"]
    named = load(folder, script=str(folder / "handler.py"), **image)
    assert json.loads(named({"inputs": "a"}).body) == "{'inputs': 'a'}"


@pytest.mark.parametrize("name", REFUSED)
def test_refused_variables(folder, name):
    with pytest.raises(LoadError, match=name):
        local.planned(folder, env={name: REFUSED[name]})
