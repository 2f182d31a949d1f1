import io
import json
import subprocess

import pytest
import torch
from rehost.configs import LoadError
from support import OFFLINE_PIP, tiny, write
from support.installs import python_with

TOKENIZES = """
import json, transformers
def model_fn(d): return transformers.AutoTokenizer.from_pretrained(d)
def transform_fn(t, body, c, a):
    long = "a rather long sentence of words"
    return json.dumps([dict(each) for each in (
        t.encode_plus(long, "a pair", True, "max_length", True, 8),
        t.encode_plus(long, max_length=5, pad_to_max_length=True, return_token_type_ids=True),
        t.encode_plus(["two", "words"], is_split_into_words=True),
        t.batch_encode_plus([long, "short"], pad_to_max_length=True),
        t.batch_encode_plus([(long, "one"), ("short", "two")], padding=True),
        t("short", max_length=6, pad_to_max_length=True),
        t(long, "b c d", max_length=9, padding=True, truncation_strategy="only_first"),
        {"ids": t.encode(long, max_length=12, pad_to_max_length=True), "more": t.additional_special_tokens},
    )])
"""


def test_old_tokenizer_calls_give_what_transformers_4_gives(load, tmp_path):
    write(tiny.encoder(tmp_path, "bert", "AutoModel"), {"inference.py": TOKENIZES})
    code = "from inference import *; print(transform_fn(model_fn('.'), 0, 0, 0))"
    python = python_with(["transformers==4.51.3"], OFFLINE_PIP)
    expected = subprocess.check_output([python, "-c", code], cwd=tmp_path)
    assert load(tmp_path)("1").json == json.loads(expected)


def test_a_checkpoint_loads_as_float32_unless_the_script_or_its_image_says_otherwise(
    load, tmp_path
):
    import transformers

    transformers.AutoModel.from_pretrained(
        tiny.encoder(tmp_path, "bert", "AutoModel")
    ).half().save_pretrained(tmp_path)
    code = """
from transformers import AutoModel, BertModel
def model_fn(d): return [AutoModel.from_pretrained(d), BertModel.from_pretrained(d), AutoModel.from_pretrained(d, torch_dtype="auto")]
def transform_fn(models, b, c, a): return [str(each.dtype)[-2:] for each in models]
"""
    write(tmp_path, {"inference.py": code})
    image = "huggingface-pytorch-inference:2.6.0-transformers5.5.3-cpu-py312"
    assert load(tmp_path, image=image, libraries="server")("1").json == ["16", "16", "16"]
    assert load(tmp_path)("1").json == ["32", "32", "16"]
    as_saved = load(tmp_path, precision="checkpoint")
    assert as_saved("1").json == ["16", "16", "16"]
    assert "BertModel: float16, as it was loaded" in as_saved.description["precision"]


def test_whole_modules_load_from_the_models_files_and_never_from_a_request(script):
    saved = io.BytesIO()
    torch.save(torch.nn.ReLU(), saved)
    code = """
import io, torch
def model_fn(d): return torch.load(d + "/model.pth")
def transform_fn(model, body, kind, accept):
    if kind == "a/file": open("sent", "wb").write(body)
    return str(torch.load({"a/own": "model.pth", "a/file": "sent", "a/body": io.BytesIO(body)}[kind]))
"""
    model = script(code, {"model.pth": saved.getvalue()})
    statuses = [model(saved.getvalue(), kind).status for kind in ("a/own", "a/file", "a/body")]
    assert statuses == [200, 500, 500]


def test_what_has_no_repair_names_the_way_out(script, tmp_path):
    with pytest.raises(LoadError, match="AdamW.*`image`"):
        script("from transformers import AdamW\ndef model_fn(d): pass")
    code = (
        TOKENIZES.partition("def transform_fn")[0]
        + "def transform_fn(t, b, c, a): t.prepare_seq2seq_batch()"
    )
    files = {
        path.name: path.read_bytes()
        for path in tiny.encoder(tmp_path, "bert", "AutoModel").iterdir()
    }
    assert "`image`" in script(code, files)("1").text
