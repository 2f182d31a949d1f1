import numpy as np
import pytest
import torch
from rehost.handlers.acceleration import generation
from support import NPY, from_npy, npy, tiny, write
from support.local import request
from support.models import assert_same, texts

EMBEDDING = """
import torch
from transformers import AutoModel, AutoTokenizer
device = "cuda" if torch.cuda.is_available() else "cpu"
def model_fn(folder):
    return AutoModel.from_pretrained(folder){at_load}, AutoTokenizer.from_pretrained(folder)
def predict_fn(data, loaded):
    model, tokenizer = loaded
    encoded = tokenizer(data["inputs"], padding=True, return_tensors="pt").to(device)
    with torch.no_grad():
        return model{at_call}(**encoded)[0].mean(1).cpu().tolist()
"""
SENTENCES = """
from sentence_transformers import SentenceTransformer
def model_fn(folder): return SentenceTransformer(folder)
def predict_fn(data, model): return model.encode(data["inputs"]).tolist()
"""
SCRIPTS = {
    "moved at load": EMBEDDING.format(at_load=".to(device)", at_call=""),
    "moved at each call": EMBEDDING.format(at_load="", at_call=".to(device)"),
    "SentenceTransformer": SENTENCES,
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_scripts_encoder(load, tmp_path, kind):
    folder = write(
        tiny.encoder(tmp_path, "bert", "AutoModel"), {"code/inference.py": SCRIPTS[kind]}
    )
    requests = [request({"inputs": each}) for each in (*texts(3, 40, 9, 9), texts(2, 20))]
    expected = load(folder, accelerate=False).together(requests)
    model = load(folder, batch={"merge": True})
    for _ in range(2):
        assert_same(model.together(requests), expected)
    assert expected[0].status == 200
    is_shared = model.description["acceleration"] == "BertModel: one pass for many calls"
    assert is_shared == (kind != "moved at each call")


@pytest.mark.parametrize("kind", ["gpt2", "llama", *generation.ENCODER_DECODER_ARCHITECTURES])
def test_texts_are_generated_as_they_are_alone(load, tmp_path, kind):
    folder, greedy = tiny.generator(tmp_path, kind), {"do_sample": False, "max_new_tokens": 8}
    requests = [request({"inputs": each, "parameters": greedy}) for each in texts(1, 9, 3, 20)]
    expected = load(folder, accelerate=False).together(requests)
    model = load(folder)
    assert_same(model.together(requests), expected)
    assert expected[0].status == 200
    assert model.description["acceleration"].endswith(("batched generation", "continuous batching"))


def test_torchscript_runs_on_the_gpu(load, tmp_path):
    class Where(torch.nn.Module):
        def forward(self, rows):
            return rows + float(rows.is_cuda)

    torch.jit.script(Where()).save(tmp_path / "model.pt")
    model = load(tmp_path, batch={"merge": True})
    found = model.together([request([[n, 2]]) for n in range(3)])
    assert [each.json for each in found] == [[[n + 1, 3]] for n in range(3)]
    assert from_npy(model(npy(np.float32([[1]])), NPY, accept=NPY).body).tolist() == [[2]]


def test_an_image_is_made(load, tmp_path):
    model = load(tiny.diffusion(tmp_path))
    answer = model({"inputs": "a", "parameters": {"num_inference_steps": 2}}, accept="image/png")
    assert (answer.status, answer.body[:4]) == (200, b"\x89PNG"), answer.body
