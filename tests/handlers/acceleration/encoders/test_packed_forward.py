import os
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from rehost.handlers.acceleration.encoders import attention, layouts, packed_forward, packed_layers
from support import CSV, REPOSITORY, SENTIMENT, close_to, tiny
from support.local import request
from support.models import TASKS, assert_same, texts


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each forward pass of the packed encoder."""
    seen, real = [], packed_forward._PackedForward._run

    def counting(self, calls):
        seen.append(sum(len(call.embedded) for call in calls))
        return real(self, calls)

    monkeypatch.setattr(packed_forward._PackedForward, "_run", counting)
    return seen


def test_batched_answers_equal_the_stock_models_lone_ones(load, passes):
    short, middle, long, too_long = texts(3, 40, 400, 600)
    requests = [
        request({"inputs": short}),
        request({"inputs": [middle, short, long]}),
        request("{"),
        request({"inputs": middle, "parameters": {"top_k": 2, "function_to_apply": "none"}}),
        request({"inputs": [short, too_long]}),
        request({"inputs": too_long, "parameters": {"truncation": True}}),
        request({"inputs": {"text": short, "text_pair": middle}}),
        request({"inputs": short, "parameters": {"padding": "max_length", "max_length": 20}}),
        request(f"inputs\n{short}\n{middle}", CSV, CSV),
    ]
    stock = load(SENTIMENT, accelerate=False)
    assert "`accelerate` is false" in stock.description["acceleration"]
    expected = [stock.together([each])[0] for each in requests]
    assert [answer.status for answer in expected] == [200, 200, 400, 200, 400, 200, 200, 200, 200]
    fast = load(SENTIMENT)
    passes.clear()
    assert_same(fast.together(requests), expected)
    assert len(passes) < sum(passes) == 10


@pytest.mark.parametrize("model_type", layouts.LAYOUTS)
@pytest.mark.parametrize("task", TASKS)
def test_every_architecture_and_task(load, tmp_path, passes, model_type, task):
    head, make = TASKS[task]
    folder = tiny.encoder(tmp_path, model_type, head)
    parameters = {"candidate_labels": ["sad", "glad"]} if task.startswith("zero") else {}
    first, *others = map(make, texts(2, 30, 9))
    requests = [request({"inputs": inputs, "parameters": parameters}) for inputs in (first, others)]
    expected = load(folder, env={"HF_TASK": task}, accelerate=False).together(requests)
    assert [answer.status for answer in expected] == [200, 200]
    fast = load(folder, env={"HF_TASK": task})
    passes.clear()
    assert_same(fast.together(requests), expected)
    assert len(passes) <= 2 < sum(passes)  # At most one pass a lane.


def test_many_requests_share_two_lanes_of_half_the_threads(load, monkeypatch):
    requests = [request({"inputs": text}) for text in texts(*range(5, 65, 2))]
    expected = load(SENTIMENT, accelerate=False).together(requests)
    fast, seen = load(SENTIMENT, env={"OMP_NUM_THREADS": "2"}), set()

    def noting(layers, calls):
        seen.add((threading.current_thread().name, torch.get_num_threads()))
        return packed_layers.encode(layers, calls)

    monkeypatch.setattr(packed_forward, "encode", noting)
    assert_same(fast.together(requests), expected)
    assert {("lane_0", 1), ("lane_1", 1)} <= seen
    assert torch.get_num_threads() == 2


def test_the_cap_counts_rows(load, tmp_path, passes):
    model = load(
        tiny.encoder(tmp_path, "bert", "AutoModelForSequenceClassification"), batch={"max_size": 4}
    )
    passes.clear()
    model.together([request({"inputs": texts(2, 2, 2)})] * 3)
    assert passes == [4, 4, 1]


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "relu", "silu"])
def test_the_graph_and_torchs_layers_agree_with_the_stock_model(model_type, activation):
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=50, hidden_size=16, num_attention_heads=2, num_hidden_layers=2,
        intermediate_size=32, hidden_act=activation, initializer_range=0.5,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    ids = torch.randint(50, (3, 9))
    mask = torch.tensor([[1] * 9, [0] * 4 + [1] * 5, [1, 0] * 4 + [0]])
    with torch.no_grad():
        expected = model(ids, mask)
        note, _ = packed_forward.install(model, None, pytest.fail)
        found = model(ids, mask)
    assert type(found) is type(expected) and torch.allclose(found[0], expected[0], atol=1e-4)
    assert ("ONNX Runtime" in note) == (activation != "silu")


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.booleans())
def test_the_gpus_way_of_attending_equals_the_cpus(lengths, first_only):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, sum(lengths), 8)
    query = query[: len(lengths)] if first_only else query
    masks = [torch.arange(length) < (3 if length % 2 else 99) for length in lengths]
    padding = attention.Padding(lengths, 2, torch.device("cpu"))
    padded = attention.Padded(padding, torch.cat(masks)[padding.tokens] * padding.real)
    expected = attention.OneByOne(lengths, masks, 2)(query, key, value)
    assert torch.allclose(padded(query, key, value), expected, atol=1e-5)


def test_onnx_runtime_leaves_no_record_to_report_home(tmp_path):
    (tmp_path / "home").mkdir()
    folder = tiny.encoder(tmp_path / "bert", "bert", "AutoModelForSequenceClassification")
    program = (
        f"from support import local\nwith local.loaded({str(folder)!r}) as m: print(m.description)"
    )
    env = os.environ | {"HOME": str(tmp_path / "home")}
    env.pop("ORT_DISABLE_TELEMETRY", None)
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=REPOSITORY / "tests", env=env, text=True
    )
    assert "on ONNX Runtime" in output
    assert list(tmp_path.glob("home/**/.onnxruntime")) == []


def test_a_failed_probe_or_an_unknown_architecture_keeps_the_stock_path(
    load, tmp_path, monkeypatch
):
    folder = tiny.encoder(tmp_path / "electra", "electra", "AutoModelForSequenceClassification")
    assert "architecture 'electra'" in load(folder).description["acceleration"]
    stack, names = layouts.LAYOUTS["bert"]
    swapped = names._replace(query=names.key, key=names.query)
    monkeypatch.setitem(layouts.LAYOUTS, "bert", layouts.Layout(stack, swapped))
    model = load(tiny.encoder(tmp_path / "bert", "bert", "AutoModelForSequenceClassification"))
    assert "differed from it" in model.description["acceleration"]
    assert model({"inputs": "good"}).status == 200


@pytest.mark.parametrize(
    ("line", "packed"),
    [
        ("with torch.no_grad(): out = model(**batch)[0]", True),
        (
            "with torch.inference_mode(): out = model(batch.input_ids, batch.attention_mask).pooler_output",
            True,
        ),
        (
            "with torch.no_grad(): out = model(**batch, output_hidden_states=True).hidden_states[1]",
            False,
        ),
        ("with torch.no_grad(): out, _ = model(**batch, return_dict=False)", False),
        (
            "with torch.no_grad(): model.encoder.layer[0].output.dense.weight.mul_(2); out = model(**batch)[0]",
            False,
        ),
        (
            "model(**batch)[1].sum().backward(); out = model.encoder.layer[0].output.dense.bias.grad",
            False,
        ),
    ],
)
def test_a_scripts_model_is_faster_only_where_that_changes_nothing(
    load, tmp_path, passes, line, packed
):
    (tiny.encoder(tmp_path, "bert", "AutoModel") / "inference.py").write_text(f"""
import torch, transformers as t
def model_fn(d): return {{"parts": (t.AutoModel.from_pretrained(d), t.AutoTokenizer.from_pretrained(d))}}
def predict_fn(data, loaded):
    model, tokenizer = loaded["parts"]
    batch = tokenizer(data, padding=True, return_tensors="pt")
    {line}
    return out
""")
    expected = load(tmp_path, accelerate=False)(texts(2, 9)).json
    model = load(tmp_path)
    passes.clear()
    assert model(texts(2, 9)).json == close_to(expected)
    assert bool(passes) == packed
