"""The fast paths on the transformers, torch and Python of a SageMaker image."""

import json
import os
import subprocess

import pytest
from rehost.handlers.planning import packages
from support import SENTIMENT, close_to, local, releases, write
from support.models import texts

# CI has one old torch. To try another image, name it here, on a machine that can install it.
IMAGE = os.environ.get("REHOST_TEST_IMAGE", releases.HUGGING_FACE)
ON_IMAGE = {"image": IMAGE, "env": releases.PIP if IMAGE == releases.HUGGING_FACE else {}}

# Each model's answer is compared with that of a copy, which never has a fast path.
SCRIPT = """
import copy, json, torch, transformers as t
SIZES = dict(vocab_size=99, hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
             intermediate_size=64, initializer_range=0.2)

def encoder(kind, head="ForSequenceClassification", **settings):
    return getattr(t, "AutoModel" + head).from_config(t.AutoConfig.for_model(kind, **{**SIZES, **settings}))

def model_fn(folder):
    torch.manual_seed(0)
    models = {kind: encoder(kind) for kind in ("bert", "roberta", "xlm-roberta", "mpnet")}
    models["distilbert"] = t.DistilBertForTokenClassification(t.DistilBertConfig(vocab_size=99, dim=32, n_layers=2, n_heads=4, hidden_dim=64))
    models["silu"] = encoder("bert", "", hidden_act="silu")
    models["viewed"] = encoder("bert", "ForMaskedLM")
    models["relative"] = encoder("bert", "", position_embedding_type="relative_key")
    models["vit"] = encoder("vit", "ForImageClassification", image_size=32, patch_size=8)
    if hasattr(t, "ResNetModel"):
        models["resnet"] = t.ResNetModel(t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1]))
    view = models["viewed"].bert.encoder.layer[0].output.dense.weight.data[0]
    return {name: model.eval() for name, model in models.items()}, view

@torch.no_grad()
def transform_fn(loaded, body, kind, accept):
    models, view = loaded
    asked = json.loads(body)
    model = models[asked["model"]]
    if asked.get("write"):
        list(model.base_model.parameters())[-4].data.numpy()[0] += 1
    view += 0.5
    inputs = {"input_ids": torch.randint(3, 99, (2, 9)), "attention_mask": torch.tensor([[1] * 9, [1] * 4 + [asked.get("padding", 0)] * 5])}
    if asked["model"] in ("vit", "resnet"):
        inputs = {"pixel_values": torch.randn(2, 3, 32, 32)}
    inputs.update(asked.get("more", {}))
    def outcome(model):
        try: return model(**inputs)[0].tolist()
        except TypeError: return "refused"
    return json.dumps([outcome(model), outcome(copy.deepcopy(model))])
"""


def test_every_architecture(spawn, tmp_path):
    model = spawn(write(tmp_path, {"code/inference.py": SCRIPT}), **ON_IMAGE)
    notes = model.description["acceleration"].split("; ")
    packed = ["packed tokens, on ONNX Runtime"] * 5 + ["packed tokens"] * 2
    images = ["on ONNX Runtime", "fused convolutions"]
    fast = [note.partition(": ")[2] for note in notes if "stock path" not in note]
    assert fast == packed + images[: len(notes) - 8], notes

    def check(name, **asked):
        found, expected = model({"model": name, **asked}).json
        assert found == close_to(expected), (name, asked)

    names = [
        "bert",
        "roberta",
        "xlm-roberta",
        "mpnet",
        "distilbert",
        "silu",
        "viewed",
        "relative",
        "vit",
        "resnet",
    ]
    for name in names[: len(notes)] * 2:  # The second call has no spot check.
        check(name)
    check("bert", padding=2)
    check("distilbert", more={"token_type_ids": None})
    assert "gone back" not in model.description["acceleration"]
    check("roberta", write=True)
    assert model.description["acceleration"].count("gone back") == 1


@pytest.mark.parametrize(
    ("task", "parameters"),
    [("text-classification", {}), ("zero-shot-classification", {"candidate_labels": ["a", "b"]})],
)
def test_a_pipeline_answers_together_as_the_images_does_alone(spawn, tmp_path, task, parameters):
    args = ON_IMAGE | {"env": ON_IMAGE["env"] | {"HF_TASK": task}}
    inputs = [*texts(3, 40, 9, 120, 17), texts(2, 30)]
    code = f"""
import json, sys, transformers as t
pipeline = t.pipeline({task!r}, sys.argv[1])
print(json.dumps([pipeline(each, **{parameters}) for each in {inputs}]))
"""
    folder = releases.in_torchs_format(SENTIMENT, tmp_path)
    python = packages.prepare(local.planned(folder, **args)).python.executable
    expected = json.loads(subprocess.check_output([python, "-c", code, folder]))
    model = spawn(folder, **args)
    asked = [local.request({"inputs": each, "parameters": parameters}) for each in inputs]
    assert [each.json for each in model.together(asked)] == close_to(expected)
    assert ": packed tokens" in model.description["acceleration"]
