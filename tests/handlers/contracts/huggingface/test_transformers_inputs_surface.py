"""Every way in which transformers opens a file or a URL that a request names."""

import base64
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from PIL import Image
from rehost.configs import ConfigError, ModelArgs
from support import CSV, NPY, image_bytes, npy, tiny, write

RED = Image.new("RGB", (16, 16), "red")
PNG = image_bytes(RED)
HF = {"contract": "huggingface"}


@pytest.fixture
def places(tmp_path):
    """A folder and a server, each with a part that is open and parts that are not."""
    files = write(tmp_path / "files", {f"{n}/a.png": PNG for n in ("open", "open-not", "shut")})
    (files / "open/link.png").symlink_to(files / "shut/a.png")
    asked = []

    class Pictures(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            target = self.path.partition("?to=")[2]
            self.send_response(302 if target else 404 if "none" in self.path else 200)
            self.send_header("Location", target)
            self.send_header("Content-Length", str(len(PNG) + ("short" in self.path)))
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield SimpleNamespace(
            files=files,
            url=url,
            asked=asked,
            open=[f"{files}/open", f"{url}/open"],
            shut=[f"{files}/shut/a.png", f"{url}/shut/a.png"],
        )
        server.shutdown()


def is_refused(answer):
    return answer.status == 400 and "allow_inputs" in answer.text


def test_by_default_only_data_is_read(load, tmp_path, places):
    tiny.captioner(tmp_path / "m")
    model = load(tmp_path / "m")
    for name in places.shut:
        assert is_refused(model({"inputs": name}))
        assert is_refused(model({"inputs": [name]}))
        assert is_refused(model(f"inputs\n{name}", CSV))
    assert places.asked == []
    for kind in ("PNG", "JPEG"):  # The second's base64 starts with a slash.
        data = base64.b64encode(content := image_bytes(RED, kind)).decode()
        expected = model(content, "image/png").json
        assert model({"inputs": data}).json == expected
        assert model({"inputs": f"data:image/png;base64,{data}"}).json == expected
    write(Path.cwd(), {"there": PNG})
    there, absent = (model({"inputs": name}).text.replace(name, "") for name in ("there", "absent"))
    assert there == absent
    for parameters in (
        {"generate_kwargs": {"custom_generate": str(places.files)}},
        {"generate_kwargs": {"trust_remote_code": True}},
        {"tesseract_config": f"--user-words {places.shut[0]}"},
        {"preprocess_params": {"voice_preset": places.shut[0]}},
    ):
        assert is_refused(model({"inputs": data, "parameters": parameters}))


def test_nothing_leads_out_of_what_is_allowed(load, tmp_path, places):
    tiny.captioner(tmp_path / "m")
    model, url = load(tmp_path / "m", allow_inputs=places.open), places.url
    expected = model(PNG, "image/png").json
    for name in (*(f"{each}/a.png" for each in places.open), f"{url}/open/é ?to=/open/a.png"):
        assert model({"inputs": name}).json == expected
    for name in (
        *places.shut,
        *(each + rest for each in places.open for rest in ("-not/a.png", "/../shut/a.png")),
        *(f"{url}/open/{up}shut/a.png" for up in ("%2e%2e/", "%252e%252e%2f", "..\\", "..;/")),
        *(f"{url}/open/a?to={target}" for target in ("/shut/a.png", "/open/b?to=/shut/a.png")),
        f"{places.files}/open/link.png",
        f"file://{places.shut[0]}",
        f"{url}@{url.removeprefix('http://')}/open/a.png",
        f"{places.files}/open/a.png\0",
    ):
        assert is_refused(model({"inputs": name})), name
    assert all(path.startswith("/open/") and ".." not in path for path in places.asked)
    for name in ("none", "short"):
        answer = model({"inputs": f"{url}/open/{name}"})
        assert (answer.status, "cannot be fetched" in answer.text) == (400, True)
    model = load(tmp_path / "m", allow_inputs=places.open, max_body_mb=1e-5)
    assert model({"inputs": f"{url}/open/a.png"}).status == 413


CALLS = """
import pydoc, transformers as t
from transformers import audio_utils, image_utils, video_utils
from transformers.pipelines import SUPPORTED_TASKS
def model_fn(d): pass
def step(task, given):
    kind = pydoc.locate(SUPPORTED_TASKS[task]["impl"])
    made = kind.preprocess(object.__new__(kind), given)
    return made if isinstance(made, dict) else list(made)
def chat(part):
    processor = t.LlavaProcessor(t.CLIPImageProcessor(), t.BertTokenizer(), patch_size=8, chat_template="x")
    return processor.apply_chat_template([{"role": "user", "content": [part]}], tokenize=True)
def predict_fn(data, model):
    name = data.pop("inputs")
    return eval(data["call"])
"""
STEPS = {
    "audio-classification": "name",
    "automatic-speech-recognition": "name",
    "zero-shot-audio-classification": "name",
    "video-classification": "name",
    "depth-estimation": "name",
    "image-classification": "name",
    "image-feature-extraction": "name",
    "image-segmentation": "name",
    "keypoint-matching": "[name, name]",
    "mask-generation": "name",
    "object-detection": "name",
    "zero-shot-image-classification": "name",
    "zero-shot-object-detection": "{'image': name, 'candidate_labels': ['a']}",
    "image-text-to-text": "{'images': [[name]], 'text': 'a'}",
}


def test_each_loader_under_a_scripts_own_predict_fn(script, places):
    model = script(CALLS, **HF)
    for call in (
        *(f"step({task!r}, {given})" for task, given in STEPS.items()),
        "image_utils.load_image(image=name.strip())",
        "image_utils.load_image_as_tensor(name)",
        "t.ViTImageProcessor()(images=[name])",
        "audio_utils.load_audio(name)",
        "audio_utils.load_audio_as(name, 'base64')",
        "t.WhisperFeatureExtractor().fetch_audio([name])",
        "video_utils.load_video(name)",
        "t.processing_utils.OmniModalProcessorMixin._resolve_audio_from_video(None, [name], audio=[], audio_from_video_indices=[0])",
        "chat({'type': 'image', 'path': name})",
        "chat({'type': 'image_url', 'image_url': {'url': name}})",
        "chat({'type': 'audio', 'url': name})",
    ):
        for name in places.shut:
            answer = model({"inputs": name, "call": call})
            assert is_refused(answer), (call, answer.text)
    assert places.asked == []


def test_transformers_fetches_nowhere_but_in_the_guarded_modules():
    import transformers
    from rehost.handlers.contracts.huggingface.named_inputs import _LOADERS

    root = Path(transformers.__file__).parent
    patterns = "pipelines/*.py", "*process*.py", "models/*/*process*.py", "[iav]*_utils.py"
    fetches = re.compile(r"^(?!\s*(>>>|\.\.\.)).*((httpx|requests)\.(get|stream)|urlopen)\(", re.M)
    found = {p for each in patterns for p in root.glob(each) if fetches.search(p.read_text())}
    names = {".".join(path.relative_to(root).with_suffix("").parts) for path in found}
    assert "image_utils" in names
    assert names <= _LOADERS.keys()


def test_a_script_still_opens_what_it_names_itself(script, places):
    code = f"""
    from transformers.image_utils import load_image
    def model_fn(d): pass
    def predict_fn(data, model):
        yield str(load_image({places.shut[0]!r}).size)
        yield str(load_image(str(data[0])).size)
    """
    model = script(code, **HF)
    assert model([base64.b64encode(PNG).decode()]).text == "(16, 16)(16, 16)"
    for request in ([[places.shut[1]]], [npy([places.shut[1]]), NPY]):
        answer = model(*request)
        assert (answer.text, "allow_inputs" in answer.broken) == ("(16, 16)", True)
    assert places.asked == []


def test_a_name_in_compressed_parquet_is_a_callers(script, places):
    code = """
    import io, pandas
    from transformers.image_utils import load_image
    def model_fn(d): pass
    def transform_fn(m, body, c, a): return str(load_image(pandas.read_parquet(io.BytesIO(body)).a[0]).size)
    """
    model = script(code, allow_inputs=places.open, **HF)

    def send(name):
        body = pd.DataFrame({"a": [name]}).to_parquet(compression="gzip", write_statistics=False)
        assert name.encode() not in body
        return model(body, "application/vnd.apache.parquet")

    assert all(is_refused(send(name.replace("/shut", "/" * 99 + "shut"))) for name in places.shut)
    assert send(f"{places.files}{'/' * 99}open/a.png").text == "(16, 16)"
    assert places.asked == []


@pytest.mark.parametrize("contract", ["pytorch", "mms"])
def test_a_script_of_another_contract(spawn, tmp_path, places, contract):
    code = {
        "pytorch": "def model_fn(d): pass\ndef transform_fn(m, body, c, a): return size(body)",
        "mms": "def handle(data, context): return data and [size(data[0]['body'])]",
    }[contract]
    helper = "import os\nfrom transformers.image_utils import load_image\ndef size(name): return str(load_image(os.fsdecode(name if isinstance(name, str) else bytes(name))).size)\n"
    model = spawn(write(tmp_path / "m", {"inference.py": helper + code}), contract=contract)
    assert model(base64.b64encode(PNG), "text/plain").text == "(16, 16)"
    for name in places.shut:
        assert is_refused(model(name, "text/plain"))
    assert places.asked == []


def test_an_endpoint_handler(load, tmp_path, places):
    code = """
    from transformers.image_utils import load_image
    class EndpointHandler:
        def __init__(self, path): pass
        def __call__(self, data): return load_image(data["inputs"]).size
    """
    model = load(write(tmp_path / "m", {"handler.py": code}), allow_inputs=places.open)
    assert all(is_refused(model({"inputs": name})) for name in places.shut)
    assert model({"inputs": f"{places.url}/open/a.png"}).json == [16, 16]


def test_the_toolkits_own_service(load, tmp_path, places):
    code = """
    from sagemaker_huggingface_inference_toolkit.handler_service import HuggingFaceHandlerService
    class Service(HuggingFaceHandlerService): pass
    """
    tiny.captioner(write(tmp_path / "m", {"service.py": code}))
    model = load(tmp_path / "m", env={"SAGEMAKER_HANDLER": "service"}, allow_inputs=places.open)
    assert all(is_refused(model({"inputs": name})) for name in places.shut)
    assert model({"inputs": f"{places.url}/open/a.png"}).status == 200


def test_sound_in_a_worker(spawn, tmp_path, places):
    import transformers as t

    sizes = {"conv_dim": [4], "conv_stride": [50], "conv_kernel": [50], "num_hidden_layers": 1}
    config = t.Wav2Vec2Config(hidden_size=48, intermediate_size=8, **sizes)
    for part in (t.Wav2Vec2ForSequenceClassification(config), t.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(tmp_path / "m")
    sounds = [places.files / name / "a.wav" for name in ("open", "shut")]
    subprocess.run(["ffmpeg", "-f", "lavfi", "-i", "sine=d=0.1", *sounds], capture_output=True)
    model = spawn(tmp_path / "m", allow_inputs=places.open, env={"HF_TASK": "audio-classification"})
    assert model({"inputs": str(sounds[0])}).json == model(sounds[0].read_bytes(), "audio/wav").json
    assert is_refused(model({"inputs": str(sounds[1])}))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{places.url}/a.wav\n#EXT-X-ENDLIST\n"
    assert (model(playlist, "audio/wav").status, places.asked) == (400, [])


def test_text_that_looks_like_an_address_stays_text(load, tmp_path, places):
    tiny.generator(tmp_path / "m", "gpt2")
    model = load(tmp_path / "m")
    for name in places.shut:
        assert model({"inputs": name, "parameters": {"max_new_tokens": 1}}).status == 200
    part = {"type": "image_url", "image_url": {"url": places.shut[1]}}
    chat = {"messages": [{"role": "user", "content": [part]}]}
    assert (model(chat, path="/v1/chat/completions").status, places.asked) == (400, [])


@pytest.mark.parametrize(
    "place", ["", "s3://b/a", "https://*.a.com", "https://me:pw@a/", "https://"]
)
def test_what_is_no_prefix_is_refused(place):
    with pytest.raises(ConfigError, match="allow_inputs: use folders"):
        ModelArgs.parse({"source": "m", "allow_inputs": [place]})
