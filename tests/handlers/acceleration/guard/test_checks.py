"""Whatever a script does to its model, it gets the stock model's answer."""

import copy
import ctypes
import io
import pickle
import random
import types

import pytest
import torch
import transformers as t
from rehost.handlers import acceleration
from rehost.handlers.acceleration.encoders import onnx_layers, packed_forward
from rehost.handlers.acceleration.guard import checks
from rehost.handlers.acceleration.vision import resnet
from support import SENTIMENT, tiny, write
from support.local import request
from support.models import options
from torch import nn

OPTIONS = options()


def built(kind):
    torch.manual_seed(0)
    if kind == "resnet":
        config = t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        return t.ResNetForImageClassification(config).eval()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
    if kind == "vit":
        config = t.ViTConfig(image_size=32, intermediate_size=64, initializer_range=0.2, **sizes)
        return t.ViTForImageClassification(config).eval()
    config = t.AutoConfig.for_model(kind, initializer_range=0.2, **sizes)
    config.intermediate_size = config.hidden_dim = 64
    return t.AutoModelForSequenceClassification.from_config(config).eval()


def logits(model):
    torch.manual_seed(1)
    is_image = "Image" in type(model).__name__
    with torch.no_grad():
        return model(torch.randn(1, 3, 32, 32) if is_image else torch.randint(3, 99, (2, 6))).logits


def inner(model):
    """A layer whose weights a graph has copied, with its parent and name."""
    name = [
        n
        for n, each in model.base_model.named_modules()
        if type(each) in (nn.Linear, nn.Conv2d) and "pooler" not in n
    ][-1]
    parent, _, own = name.rpartition(".")
    return model.base_model.get_submodule(name), model.base_model.get_submodule(parent), own


def reloaded(model):
    saved = io.BytesIO()
    torch.save(model, saved)
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


def doubled(layer, values):
    return 2 * type(layer).forward(layer, values)


def norm_of(model):
    return [each for each in model.modules() if hasattr(each, "eps")][-2]


# Each returns the model to go on with, if that is another.
HARMLESS = {
    "to": lambda m, _: m.to("cpu").float().eval(),
    "train and back": lambda m, _: m.train().eval(),
    "save": lambda m, folder: m.save_pretrained(folder),
    "pickle": lambda m, _: pickle.dumps(m) and None,
    "copy": lambda m, _: copy.deepcopy(m) and None,
    "read": lambda m, _: [float(each.sum()) for each in m.state_dict().values()] and None,
    "freeze": lambda m, _: m.requires_grad_(False),
    "labels": lambda m, _: setattr(m.config, "id2label", {0: "no", 1: "yes"}),
    "head": lambda m, _: [each.data.mul_(2) for each in m.classifier.parameters()] and None,
}
CHANGES = {
    "data": lambda m, _: inner(m)[0].weight.data.mul_(1.5).sum() and None,
    "one element": lambda m, _: inner(m)[0].weight.data.view(-1).__setitem__(-3, 4.0),
    "numpy": lambda m, _: inner(m)[0].weight.detach().numpy().__setitem__(1, 0.7),
    "pointer": lambda m, _: ctypes.memset(inner(m)[0].weight.data_ptr(), 0, 200) and None,
    "assign": lambda m, _: setattr(inner(m)[0].weight, "data", inner(m)[0].weight.data * 2),
    "parameter": lambda m, _: setattr(
        inner(m)[0], "weight", nn.Parameter(inner(m)[0].weight * 0.5)
    ),
    "state": lambda m, _: (
        m.load_state_dict({k: v * 0.9 for k, v in m.state_dict().items()}) and None
    ),
    "wrap": lambda m, _: setattr(*inner(m)[1:], nn.Sequential(inner(m)[0], nn.Tanh()).eval()),
    "patch": lambda m, _: setattr(inner(m)[0], "forward", types.MethodType(doubled, inner(m)[0])),
    "hook": lambda m, _: inner(m)[0].register_forward_hook(negated) and None,
    "setting": lambda m, _: setattr(norm_of(m), "eps", 3.0),
    "deep copy": lambda m, _: copy.deepcopy(m),
    "shallow copy": lambda m, _: copy.copy(m),
    "reload": lambda m, _: reloaded(m),
}


def negated(layer, inputs, output):
    return -output


@pytest.fixture
def fast_calls(monkeypatch):
    seen = []
    for owner, name in ((packed_forward._PackedForward, "_run"), (resnet._Network, "each")):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda self, calls, real=real: seen.append(1) or real(self, calls)
        )
    return seen


def pair(kind, monkeypatch):
    """With no comparing in service, which would hide what the guard misses."""
    monkeypatch.setattr(checks.Guard, "wants_check", lambda _: False)
    fast, stock = built(kind), built(kind)
    speedup = acceleration.accelerate(fast, OPTIONS)
    assert "ONNX" in speedup.notes[0] or "fused" in speedup.notes[0], speedup.notes
    return fast, stock


@pytest.mark.parametrize("kind", ["bert", "resnet", "vit"])
@pytest.mark.parametrize("name", CHANGES)
def test_each_change_shows_at_once(kind, name, monkeypatch, tmp_path):
    fast, stock = (CHANGES[name](model, tmp_path) or model for model in pair(kind, monkeypatch))
    if "copy" in name or name == "reload":
        fast, stock = (CHANGES["data"](model, tmp_path) or model for model in (fast, stock))
    assert not torch.allclose(logits(stock), logits(built(kind)), atol=1e-5)
    assert torch.allclose(logits(fast), logits(stock), atol=1e-6)


@pytest.mark.parametrize("name", ["data", "one element", "pointer", "assign", "state", "hook"])
def test_a_change_shows_at_once_in_bfloat16(name, monkeypatch, tmp_path, fast_calls):
    monkeypatch.setattr(checks.Guard, "wants_check", lambda _: False)
    fast, stock = built("bert"), built("bert").bfloat16()
    acceleration.accelerate(fast, options(precision="bfloat16"))
    fast_calls.clear()
    assert torch.allclose(logits(fast), logits(stock).float(), atol=0.05) and fast_calls
    fast_calls.clear()
    CHANGES[name](fast, tmp_path), CHANGES[name](stock, tmp_path)
    assert torch.allclose(logits(fast), logits(stock).float(), atol=0.05)
    # Elsewhere the fast path has no copy, and reads the changed weights.
    assert not (fast_calls and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@pytest.mark.parametrize("kind", ["distilbert", "resnet"])
def test_harmless_calls_keep_the_speed(kind, monkeypatch, tmp_path, fast_calls):
    fast, stock = pair(kind, monkeypatch)
    for name, step in HARMLESS.items():
        step(fast, tmp_path), step(stock, tmp_path), fast_calls.clear()
        assert torch.allclose(logits(fast), logits(stock), atol=1e-4)
        assert fast_calls, name


@pytest.mark.parametrize("is_new", [False, True])
def test_eval_still_reaches_a_layer_that_is_training(is_new, monkeypatch):
    fast, stock = pair("bert", monkeypatch)
    output = fast.bert.encoder.layer[0].output
    output.dropout = nn.Dropout(0.5) if is_new else output.dropout.train()
    assert torch.allclose(logits(fast.eval()), logits(stock), atol=1e-5)
    assert all(each.training for each in fast.train().modules())


@pytest.mark.parametrize("seed", range(24))
def test_any_sequence_of_changes(seed, monkeypatch, tmp_path):
    chance, steps = random.Random(seed), HARMLESS | CHANGES
    models = pair(chance.choice(["bert", "roberta", "distilbert", "resnet"]), monkeypatch)
    # A patched layer cannot be pickled, on any path.
    for name in (names := chance.choices([each for each in steps if each != "patch"], k=5)):
        earlier, models = models, [steps[name](model, tmp_path) or model for model in models]
        for fast, stock in (earlier, models):
            assert torch.allclose(logits(fast), logits(stock), atol=1e-4), names


@pytest.mark.parametrize("kind", ["bert", "resnet", "vit"])
def test_rounding_that_no_head_reads_costs_only_the_base_models_calls(kind, monkeypatch):
    owner, name = (
        (resnet._Network, "each") if kind == "resnet" else (onnx_layers.GraphLayers, "__call__")
    )
    real, calls = getattr(owner, name), []

    def rounded(self, *values):
        calls.append(found := real(self, *values))
        if kind == "resnet":  # Its average stays.
            found[0][0, 0, 0, :2] += torch.tensor([0.01, -0.01])
        elif not values[-1]:
            found[-1, 0] += 0.01
        return found

    monkeypatch.setattr(owner, name, rounded)
    fast, stock = pair(kind, monkeypatch)
    calls.clear()
    assert torch.allclose(logits(fast), logits(stock), atol=1e-5)
    given = torch.randint(3, 99, (1, 6)) if kind == "bert" else torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        assert torch.equal(fast.base_model(given)[0], stock.base_model(given)[0])
    assert len(calls) == 1
    notes = [acceleration.accelerate(m, OPTIONS).notes[0] for m in (stock, built(kind).base_model)]
    assert "except for calls of its base model, where the fast path differed" in notes[0]
    assert "takes the stock path: the fast path differed" in notes[1]


def test_another_head_on_roberta_gets_every_token(monkeypatch):
    models = pair("roberta", monkeypatch)
    for model in models:
        model.classifier = nn.Sequential(nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten())
    assert torch.allclose(*map(logits, models), atol=1e-4)


def test_a_view_that_model_fn_kept_goes_on_changing_the_model():
    models = built("bert"), built("bert")
    views = [inner(model)[0].weight.detach().numpy() for model in models]
    acceleration.accelerate(models[0], OPTIONS)
    for view in views:
        view *= 3
    assert torch.allclose(*map(logits, models), atol=1e-4)


def test_a_change_that_nothing_else_sees_is_caught_by_comparing(monkeypatch):
    fast, stock = built("bert"), built("bert")
    speedup = acceleration.accelerate(fast, OPTIONS)
    monkeypatch.setattr(nn.functional, "layer_norm", lambda values, *_: values / 2)
    for _ in range(3):
        assert torch.allclose(logits(fast), logits(stock), atol=1e-6)
    assert "another result than the stock model" in speedup.notes[0]


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_copy_of_a_generator_runs_on_its_own_weights(tmp_path, kind):
    head = t.AutoModelForSeq2SeqLM if kind == "t5" else t.AutoModelForCausalLM
    models = [head.from_pretrained(tiny.generator(tmp_path, kind)) for _ in range(2)]
    assert acceleration.accelerate(models[0], OPTIONS).batching
    made = []
    for model in map(copy.deepcopy, models):
        torch.manual_seed(0)
        for weight in model.parameters():
            weight.data.normal_()
        made.append(model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4).tolist())
    assert (
        made[0]
        == made[1]
        != models[0].generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4).tolist()
    )


def test_the_server_says_when_the_fast_path_has_gone(spawn, tmp_path):
    code = """
import torch, transformers
def model_fn(d): return transformers.AutoModel.from_pretrained(d)
def transform_fn(model, body, c, a):
    model.encoder.layer[0].output.dense.weight.data += float(body)
    with torch.no_grad(): return model(torch.tensor([[5, 6]]))[1]
"""
    model = spawn(write(tiny.encoder(tmp_path, "bert", "AutoModel"), {"inference.py": code}))
    assert "ONNX" in model.description["acceleration"]
    assert model("1").status == 200
    assert "has changed its weights" in model.description["acceleration"]


def test_one_callers_state_does_not_reach_another_without_merge(load, tmp_path):
    code = """
import json, transformers
def model_fn(d):
    global pipe
    pipe = transformers.pipeline("text-classification", d)
    return pipe
def input_fn(body, kind):
    pipe.model.config.id2label = dict.fromkeys([0, 1], json.loads(body))
    return {"inputs": "fine"}
"""
    model = load(SENTIMENT, script=str(write(tmp_path, {"s.py": code}) / "s.py"))
    answers = model.together([request(f'"{name}"') for name in "abc"])
    assert [answer.json[0]["label"] for answer in answers] == ["a", "b", "c"]


def test_an_output_fn_that_calls_the_model_is_not_interrupted(load, tmp_path):
    code = """
import json, transformers
def model_fn(d):
    global pipe
    pipe = transformers.pipeline("text-classification", d)
    return pipe
def output_fn(prediction, accept):
    global mine
    mine = accept
    pipe("once more")
    return json.dumps(mine)
"""
    model = load(SENTIMENT, script=str(write(tmp_path, {"s.py": code}) / "s.py"))
    answers = model.together([request({"inputs": "a"}, accept=f"a/{n}") for n in "123"])
    assert (model.handler.batched, [answer.json for answer in answers]) == (
        True,
        ["a/1", "a/2", "a/3"],
    )
