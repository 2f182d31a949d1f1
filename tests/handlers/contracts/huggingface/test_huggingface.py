import base64
import io
import json
import os
import subprocess
from itertools import groupby

import numpy as np
import pytest
from PIL import Image, ImageDraw
from rehost import sources
from rehost.configs import LoadError
from rehost.handlers.planning import packages
from support import (
    CSV,
    NPY,
    OFFLINE_PIP,
    REPOSITORY,
    SENTIMENT,
    close_to,
    from_npy,
    image_bytes,
    local,
    npy,
    parsed,
    releases,
    tiny,
    write,
)
from support.installs import python_with

GOLDEN = [
    json.loads(line)
    for line in (REPOSITORY / "tests/golden/huggingface.jsonl").read_text().splitlines()
]
SETUPS = [list(cases) for _, cases in groupby(GOLDEN, lambda case: (case["model"], case["env"]))]
SQUAD, T5 = "distilbert/distilbert-base-cased-distilled-squad", "google-t5/t5-small"
GPT = "distilbert/distilgpt2"


@pytest.mark.parametrize("cases", SETUPS, ids=lambda cases: cases[0]["id"])
def test_the_toolkits_recorded_answers(load, cases):
    model = load(f"hf://{cases[0]['model']}", env=cases[0]["env"])
    answers = model.together(
        [local.request(c["body"], c["content_type"], c["accept"]) for c in cases]
    )
    for case, answer in zip(cases, answers, strict=True):
        kind = case["response_content_type"]
        assert (answer.status, answer.content_type) == (case["status"], kind), (
            case["id"],
            answer.body,
        )
        found, expected = parsed(answer.body, kind), parsed(case["response"].encode(), kind)
        if case["status"] == 200:
            assert found == close_to(expected), case["id"]
        else:
            assert found.keys() == expected.keys()


def test_mistakes_name_their_cause(load):
    model = load(SENTIMENT)
    for body, message in [
        ("", "empty"),
        ('"text"', "JSON object"),
        ({"inputs": []}, "no inputs"),
        ({"inputs": 5}, "cannot take"),
        ({"inputs": "a", "parameters": 1}, "parameters"),
        ({"inputs": "word " * 600}, "602 tokens, and the model takes 512"),
    ]:
        answer = model(body)
        assert (answer.status, message in answer.text) == (400, True), answer.text
        assert json.loads(answer.body)["type"] == "BadRequestException"
    assert model({"inputs": "word " * 600, "parameters": {"truncation": True}}).status == 200
    clean = model("inputs\nGood; very\n", CSV).json
    assert (
        model('\ufeffid;Inputs\r\n\r\n1;"Good; very"\r\n', "TEXT/CSV; charset=utf-8").json == clean
    )


def test_a_script_may_call_the_removed_pipelines_and_they_answer_as_in_transformers_4(script):
    code = f"""
from transformers import pipeline
def model_fn(model_dir):
    return pipeline("question-answering", model={SQUAD!r}, framework="pt"), pipeline("summarization", {T5!r}), pipeline("translation", {T5!r}), pipeline("text-generation", {GPT!r})
def predict_fn(data, models):
    ask, summarize, translate, write = models
    context = " ".join(f"Room {{n}} holds {{n * 7}} chairs." for n in range(40))
    return [
        ask(question="How many chairs does room 31 hold?", context=context, max_seq_len=64, doc_stride=16, top_k=3),
        ask(question=["Who won?", "Which room?"], context=context[:60], handle_impossible_answer=True, align_to_words=False),
        summarize([context[:90]], max_length=12, min_length=2, num_return_sequences=2),
        translate("Good morning."),
        write(["Hello , my dog is n't cute . He 's", "a , b , c"], do_sample=False, max_length=24),
        write("He said , ", do_sample=False, return_full_text=False, max_new_tokens=5),
    ]
"""
    python = python_with(["transformers==4.51.3"], OFFLINE_PIP)
    program = code + "import json; print(json.dumps(predict_fn(None, model_fn(None))))"
    only_torch = os.environ | {"USE_TORCH": "1"}
    expected = json.loads(subprocess.check_output([python, "-c", program], env=only_torch))
    assert script(code)({}).json == close_to(expected)


def _own_answer(folder, task, call):
    """What the transformers of that image gives when it is called directly."""
    model = local.planned(folder, image=releases.HUGGING_FACE, env=releases.PIP | {"HF_TASK": task})
    code = f"import json, transformers; p = transformers.pipeline({task!r}, {str(folder)!r}); print(json.dumps({call}))"
    python = packages.prepare(model).python.executable
    return json.loads(subprocess.check_output([python, "-c", code]))


def test_an_images_transformers_gives_its_own_text_and_answers_openais_calls(spawn, tmp_path):
    """That image's Hub client is too old for rehost, so this also shows who downloads."""
    prompt, greedy = "a , b , c", {"do_sample": False, "max_length": 16}
    folder = sources.fetch(f"hf://{GPT}", {}, 10**10)
    expected = _own_answer(folder, "text-generation", f"p({prompt!r}, **{greedy})")
    model = spawn(
        write(tmp_path, {}), image=releases.HUGGING_FACE, env=releases.PIP | {"HF_MODEL_ID": GPT}
    )
    assert model({"inputs": prompt, "parameters": greedy}).json == expected
    asked = {"prompt": "The capital of France is", "temperature": 0, "stop": " French"}
    (choice,) = model(asked, path="/v1/completions").json["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" the capital of the", "stop")
    refused = model({"inputs": prompt, "stream": True})
    assert (refused.status, "needs transformers 4.28" in refused.text) == (400, True)


def test_transformers_4_gets_the_packed_encoder_and_its_own_answer(spawn):
    model = spawn(SENTIMENT, requirements=["transformers==4.51.3"], env=OFFLINE_PIP)
    assert "packed tokens" in model.description["acceleration"]
    cases = [
        case for case in GOLDEN if case["id"].startswith("classify") and "csv" not in case["id"]
    ]
    answers = model.together([local.request(case["body"]) for case in cases])
    assert [each.json for each in answers] == close_to([json.loads(c["response"]) for c in cases])
    assert "packed tokens" in model.description["acceleration"]


def test_a_real_image_model(load):
    board = np.indices((8, 8)).sum(0) % 2 * 255
    image = Image.fromarray(board.astype(np.uint8)).resize((224, 224), Image.NEAREST)
    model = load("hf://microsoft/resnet-50")
    from transformers import pipeline

    expected = pipeline("image-classification", "microsoft/resnet-50")(image.convert("RGB"))
    for kind in ("png", "bmp", "tiff", "gif"):
        assert model(image_bytes(image, kind), f"image/{kind}").json == close_to(expected)
    assert model(b"not an image", "image/png").status == 400
    clock = Image.new("RGB", (224, 224), "lightgray")
    draw = ImageDraw.Draw(clock)
    draw.ellipse((12, 12, 212, 212), "white", "black", 6)
    for hour in range(1, 13):
        angle = hour * np.pi / 6
        draw.text(
            (112 + 78 * np.sin(angle), 112 - 78 * np.cos(angle)),
            str(hour),
            "black",
            anchor="mm",
            font_size=20,
        )
    draw.line([(75, 85), (112, 112), (165, 70)], "black", 5)
    assert "clock" in model(image_bytes(clock, "JPEG"), "image/jpeg").json[0]["label"]


def test_a_real_speech_model(load):
    speech = subprocess.check_output(
        ["espeak-ng", "-s", "130", "--stdout", "Thank you very much for your time."]
    )
    model = load("hf://openai/whisper-tiny")
    assert "thank you very much" in model(speech, "audio/wave").json["text"].lower()
    assert model(b"not audio", "audio/x-flac").status == 400


def test_text_to_image(load, tmp_path):
    model = load(tiny.diffusion(tmp_path))
    body = {"inputs": "a cat", "parameters": {"num_inference_steps": 2, "num_images_per_prompt": 3}}
    answer = model(body, accept="image/jpeg")
    assert (answer.content_type, Image.open(io.BytesIO(answer.body)).format) == (
        "image/jpeg",
        "JPEG",
    )
    assert Image.open(io.BytesIO(base64.b64decode(model(body).json))).size == (8, 8)


def test_image_to_text(load, tmp_path):
    captioner, processor, tokenizer = tiny.captioner(tmp_path)
    image = Image.new("RGB", (16, 16), "red")
    ids = captioner.generate(**processor(image, return_tensors="pt"))
    expected = tokenizer.decode(ids[0], skip_special_tokens=True)
    assert expected
    assert load(tmp_path)(image_bytes(image), "image/png").json == [{"generated_text": expected}]


def test_npy_both_ways_and_a_pair_from_output_fn(script):
    loader = "import transformers\ndef model_fn(model_dir): pass\ndef predict_fn(data, model): return data + 1\n"
    model = script(loader, contract="huggingface")
    assert from_npy(model(npy([1]), NPY, accept=NPY).body).tolist() == [2]
    answer = script(
        loader + "def output_fn(p, accept): return 'x', 'text/plain'", contract="huggingface"
    )("1")
    assert (answer.text, answer.content_type) == ("x", "text/plain")


def test_hf_model_id_replaces_the_weights_and_keeps_the_archives_script(script):
    code = "def output_fn(prediction, accept): return prediction[0]['label']"
    model = script(code, env={"HF_MODEL_ID": SENTIMENT.removeprefix("hf://")})
    assert model({"inputs": "Lovely."}).text == "POSITIVE"


def test_an_endpoint_handler(load, tmp_path):
    code = """
        import helper
        class EndpointHandler:
            def __init__(self, path=""): self.word = open(f"{path}/word").read()
            def __call__(self, data): return [self.word, helper.N, data]
    """
    model = load(write(tmp_path, {"handler.py": code, "helper.py": "N = 1", "word": "hi"}))
    answer = model({"inputs": "x"}, path="/predict", query="top_k=2&name=a")
    assert answer.json == ["hi", 1, {"inputs": "x", "parameters": {"top_k": 2, "name": "a"}}]
    assert (model({}).status, list(json.loads(model({}).body))) == (400, ["error"])
    assert model(method="GET", path="/health").status == 200


def test_code_from_the_hub_needs_trust(monkeypatch, load, tmp_path):
    # `monkeypatch` comes first so that it ends last. Unloading puts back the variable that it set.
    from huggingface_hub import constants

    code = "def model_fn(d): pass\ndef predict_fn(data, model): return 1"
    write(tmp_path / "models--a--b", {"refs/main": "0" * 40})
    write(
        tmp_path / "models--a--b/snapshots" / ("0" * 40),
        {"config.json": "{}", "code/inference.py": code},
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    for source, env in [("hf://a/b", {}), (write(tmp_path / "empty", {}), {"HF_MODEL_ID": "a/b"})]:
        with pytest.raises(LoadError, match="HF_TRUST_REMOTE_CODE"):
            load(source, env=env)
        assert load(source, env=env | {"HF_TRUST_REMOTE_CODE": "Yes"})({}).json == 1


@pytest.mark.parametrize(
    ("source", "env", "message"),
    [
        ("hf://sentence-transformers/all-MiniLM-L6-v2", {}, "BertModel. Set HF_TASK"),
        (SENTIMENT, {"HF_TASK": "text-clasification"}, "Did you mean 'text-classification'"),
        (SENTIMENT, {"HF_TASK": "conversational"}, "'conversational'"),
        (SENTIMENT, {"HF_TASK": "vqa"}, "transformers<5"),
        (SENTIMENT, {"HF_TRUST_REMOTE_CODE": "maybe"}, "true or false"),
    ],
)
def test_load_errors(load, source, env, message):
    with pytest.raises(LoadError, match=message):
        load(source, env=env)


def test_speech_of_more_than_thirty_seconds(load):
    words = (
        "Thank you very much for your time. "
        + "The weather is very nice today, and we went for a long walk. " * 8
    )
    speech = subprocess.check_output(["espeak-ng", "-s", "120", "--stdout", f"{words} Good night."])
    assert len(speech) > 31 * 2 * 22050
    answer = load("hf://openai/whisper-tiny")(speech, "audio/wave").json
    assert (list(answer), "night" in answer["text"].lower()) == (["text"], True)


def test_every_row_of_a_csv_gets_its_answer_and_text_is_split_only_at_commas():
    from rehost.handlers.contracts.huggingface import payloads

    assert payloads.decode('inputs\nGood; slow\n""\nBad\n', "text/csv") == {
        "inputs": ["Good; slow", "", "Bad"]
    }
    assert payloads.decode("question;context\na;b, c", "text/csv") == {
        "inputs": [{"question": "a", "context": "b, c"}]
    }
