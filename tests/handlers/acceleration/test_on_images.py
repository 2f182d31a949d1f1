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


GENERATING = """
import copy, json, torch, transformers as t
from rehost.handlers.acceleration.generation import SHARED_PRODUCT_ARCHITECTURES
from rehost.handlers.batching.scheduler import map_batched
OWN = {"gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]}, "gptj": {"rotary_dim": 4},
       "mistral": {"num_key_value_heads": 2}, "qwen2": {"num_key_value_heads": 2},
       "opt": {"init_std": 0.3, "ffn_dim": 32}}

def model_fn(folder):
    torch.manual_seed(0)
    sizes = dict(vocab_size=200, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=32,
                 initializer_range=0.3, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    kinds = [kind for kind in SHARED_PRODUCT_ARCHITECTURES if kind in t.CONFIG_MAPPING]
    models = {k: t.AutoModelForCausalLM.from_config(t.AutoConfig.for_model(k, **sizes, **OWN.get(k, {}))).eval() for k in kinds}
    models["tied"] = copy.deepcopy(models["gpt2"])
    models["tied"].lm_head.weight.data[100:] = models["tied"].lm_head.weight.data[:100]
    return models

def transform_fn(models, body, kind, accept):
    settings, found, real = json.loads(body), {}, torch.cat
    lengths, on_model = settings.pop("lengths", (1, 7, 30)), settings.pop("on_model", False)
    for name, model in models.items():
        def generate(model, length):
            torch.manual_seed(length)
            ids = torch.randint(3, 200, (1, length))
            limit = {"max_length": length + 6 + length % 5}
            if on_model:
                for config in (model.config, getattr(model, "generation_config", model.config)):
                    config.max_length = limit["max_length"]
                return model.generate(ids).tolist()
            return model.generate(ids, **limit, **settings).tolist()
        alone, widths = [generate(copy.deepcopy(model), n) for n in lengths], [0]
        # Only a shared product joins matrices along their first axis.
        torch.cat = lambda parts, *a, **k: (a or k or widths.append(len(parts)), real(parts, *a, **k))[1]
        together = map_batched(lambda n: generate(model, n), lengths)
        torch.cat = real
        found[name] = [together == alone, max(widths)]
    return json.dumps(found)
"""


def test_generated_texts_share_products_and_equal_their_lone_ones(spawn, tmp_path):
    model = spawn(write(tmp_path, {"code/inference.py": GENERATING}), **ON_IMAGE)
    for settings, sharing in [
        ({}, 3),
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 1}, 3),
        ({"lengths": [200, 150, 40]}, 3),  # These prompts are read alone.
        ({"num_beams": 2}, 0),
        ({"do_sample": True}, 0),  # The script has seeded torch.
    ]:
        found = model(settings).json
        assert found == dict.fromkeys(found, [True, sharing]), settings
    # Each request sets its length on the model, which the next one changes while it is paused.
    assert [is_same for is_same, _ in model({"on_model": True}).json.values()] == [True] * len(
        found
    )
    notes = model.description["acceleration"].split("; ")
    assert [note.partition(": ")[2] for note in notes] == ["shared products"] * len(found)
