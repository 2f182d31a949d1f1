"""The GPU's path. Where there is no GPU, it is forced onto the CPU."""

import random
from functools import partial

import pytest
import torch
import transformers as t
from rehost.handlers import acceleration
from rehost.handlers.acceleration.encoders import layouts
from rehost.handlers.acceleration.gpu import shared_forward
from rehost.handlers.acceleration.guard import checks
from rehost.handlers.batching.scheduler import run_batched
from support import tiny
from support.local import request
from support.models import DEVICE, TASKS, assert_same, options, texts
from torch.utils._python_dispatch import TorchDispatchMode

# Each of these makes the host wait for a GPU.
WAITING = ("cpu", "item", "numpy", "tolist", "nonzero", "__bool__", "__float__", "__int__")


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setattr(shared_forward, "is_on_gpu", lambda model: True)
    monkeypatch.setattr(checks.Guard, "wants_check", lambda _: False)


@pytest.fixture
def passes(monkeypatch):
    seen = []
    for kind in (shared_forward._Texts, shared_forward._Images):
        monkeypatch.setattr(
            kind, "_run", lambda s, calls, real=kind._run: seen.append(len(calls)) or real(s, calls)
        )
    return seen


class Operations(TorchDispatchMode):
    count = waits = 0

    def __torch_dispatch__(self, function, types, values=(), named=None):
        self.count += 1
        self.waits += function.__name__.startswith(
            ("_local_scalar", "nonzero", "is_nonzero", "item")
        )
        return function(*values, **named or {})


class Reads(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, values=(), named=None):
        self.count += getattr(function, "__name__", "") in WAITING
        return function(*values, **named or {})


def together(model, calls):
    found = {}

    def run(number):
        with torch.no_grad():
            try:
                found[number] = model(**calls[number])
            except IndexError as error:
                found[number] = error

    with torch.no_grad():
        run_batched((partial(run, n), lambda: True) for n in range(len(calls)))
    return [found[number] for number in range(len(calls))]


def classifier(kind, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "vocab_size": 99, "pad_token_id": 1}
    settings = t.AutoConfig.for_model(kind, initializer_range=0.2, **sizes | config)
    settings.intermediate_size = settings.hidden_dim = 64
    return t.AutoModelForSequenceClassification.from_config(settings).eval().to(DEVICE)


def on_device(call):
    return {name: each.to(DEVICE) for name, each in call.items()}


def inputs(*lengths):
    ids = [torch.randint(2, 99, (1, length)) for length in lengths]
    return [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in ids]


@pytest.mark.parametrize("kind", layouts.GPU_LAYOUTS)
def test_64_requests_cost_little_more_than_one_padded_pass(kind):
    model = classifier(kind, num_hidden_layers=6)
    calls = inputs(*random.Random(0).choices(range(2, 200), k=64))
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    padded = {name: pad([each[name][0] for each in calls]) for name in calls[0]}
    padded = on_device(padded)
    with torch.no_grad(), Operations() as stock:
        expected = model(**padded).logits
    acceleration.accelerate(model, options())
    with Operations() as fast, Reads() as reads:
        found = together(model, calls)
    assert torch.allclose(torch.cat([each.logits for each in found]), expected.cpu(), atol=1e-4)
    assert fast.count <= 1.5 * stock.count
    assert fast.waits + reads.count <= 2


@pytest.mark.parametrize("model_type", ["distilbert", "roberta"])
@pytest.mark.parametrize("task", TASKS)
def test_every_task(load, tmp_path, passes, model_type, task):
    head, make = TASKS[task]
    folder = tiny.encoder(tmp_path, model_type, head)
    parameters = {"candidate_labels": ["sad", "glad"]} if task.startswith("zero") else {}
    first, *others = map(make, texts(2, 30, 9))
    requests = [request({"inputs": each, "parameters": parameters}) for each in (first, others)]
    settings = {"env": {"HF_TASK": task}, "on_gpu": DEVICE == "cuda"}
    expected = load(folder, **settings, accelerate=False).together(requests)
    fast = load(folder, **settings)
    passes.clear()
    assert_same(fast.together(requests), expected)
    assert expected[0].status == 200 and len(passes) == 1 and passes[0] >= 3


@pytest.fixture
def lookups(monkeypatch):
    """For each lookup in an embedding, whether a GPU would survive it."""
    seen, embed = [], torch.embedding

    def checking(table, ids, *more):
        seen.append(int(ids.max()) < len(table))
        return embed(table, ids, *more)

    monkeypatch.setattr(torch, "embedding", checking)
    return seen


@pytest.mark.parametrize("kind", ["gpt2", "bart", "mpnet"])
def test_a_long_text_never_reaches_the_tables_of_other_architectures(load, tmp_path, lookups, kind):
    if kind == "mpnet":
        tiny.encoder(tmp_path, kind, "AutoModelForSequenceClassification")
    else:
        tiny.generator(tmp_path, kind)
    more = {} if kind == "mpnet" else {"do_sample": False, "max_new_tokens": 2}
    requests = [request({"inputs": text, "parameters": more}) for text in texts(3, 1100, 5)]
    found = load(tmp_path, on_gpu=DEVICE == "cuda").together(requests)
    assert [each.status for each in found] == [200, 400, 200]
    assert "Shorten it" in found[1].text and lookups and all(lookups)


@pytest.mark.parametrize("change", ["half", "train"])
def test_a_bad_id_never_reaches_the_tables_of_an_encoder_on_the_stock_path(lookups, change):
    model = getattr(classifier("distilbert", num_hidden_layers=1), change)()
    assert "takes the stock path" in acceleration.accelerate(model, options()).notes[0]
    (short,) = calls = inputs(5)
    calls.append({"input_ids": short["input_ids"] + 99})
    answered, refused = together(model, list(map(on_device, calls)))
    assert (answered.logits.shape, type(refused)) == ((1, 2), IndexError)
    assert lookups and all(lookups)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_odd_calls_get_their_own_answers_and_harm_nobody(kind, lookups, monkeypatch):
    monkeypatch.setattr(checks.Guard, "wants_check", lambda _: True)
    stock, fast = (classifier(kind, num_hidden_layers=2).base_model for _ in range(2))
    acceleration.accelerate(fast, options())
    calls = inputs(5, 9, 7, 7, 4, 513, 510)
    calls[1]["attention_mask"][0, :3] = 0
    calls[2]["attention_mask"][:] = 0
    calls[3]["input_ids"][0, 2] = 99
    calls[4] = {
        "input_ids": calls[4]["input_ids"].repeat(3, 1),
        "token_type_ids": torch.eye(3, 4).long(),
    }
    found = together(fast, calls)
    assert lookups and all(lookups)
    assert "out of the model's range" in str(found[3]) and "513 tokens" in str(found[5])
    for number in (0, 1, 2, 4, 6):
        expected = stock(**on_device(calls[number])).last_hidden_state.cpu()
        assert torch.allclose(found[number].last_hidden_state.cpu(), expected, atol=1e-4), number


@pytest.mark.parametrize("kind", shared_forward.IMAGE_ARCHITECTURES)
def test_images_of_one_size_share_a_pass(kind, passes):
    torch.manual_seed(0)
    sizes = {
        "swin": {"embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4},
        "resnet": {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
        "convnext": {"hidden_sizes": [8], "depths": [1], "num_stages": 1},
    }.get(kind, {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 8})
    config = t.AutoConfig.for_model(kind, image_size=32, initializer_range=0.2, **sizes)
    name = type(config).__name__.replace("Config", "ForImageClassification")
    model = getattr(t, name)(config).eval().to(DEVICE)
    calls = [{"pixel_values": torch.randn(rows, 3, 32, 32).to(DEVICE)} for rows in (1, 2, 1)]
    expected = together(model, calls)
    acceleration.accelerate(model, options())
    passes.clear()
    for found, stock in zip(together(model, calls), expected, strict=True):
        assert torch.allclose(found.logits, stock.logits, atol=1e-4)
    assert passes == [3]


def test_half_precision_is_batched_once_it_is_asked_for(passes):
    model, calls = classifier("bert", num_hidden_layers=2), list(map(on_device, inputs(3, 8)))
    expected = torch.cat([each.logits for each in together(model, calls)])
    assert "Set `precision`" in acceleration.accelerate(model.half(), options()).notes[0]
    acceleration.accelerate(model, options(precision="float16"))
    passes.clear()
    found = torch.cat([each.logits for each in together(model, calls)])
    assert (found.dtype, passes) == (torch.float32, [2]) and shared_forward.accepts_host_tensors(
        model
    )
    assert torch.allclose(found, expected, atol=0.03)
