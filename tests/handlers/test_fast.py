import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rehost.handlers.fast import attention, encoder, lanes, packing
from support import CSV, SENTIMENT, close_to, parsed, tiny
from support.local import request

WORDS = [
    "the",
    "film",
    "was",
    "not",
    "very",
    "good",
    "but",
    "Maria",
    "from",
    "Lisbon",
    "loved",
    "its",
    "slow",
    "ending",
]
TASKS = {
    "text-classification": ("AutoModelForSequenceClassification", lambda text: text),
    "token-classification": ("AutoModelForTokenClassification", lambda text: text),
    "feature-extraction": ("AutoModel", lambda text: text),
    "fill-mask": ("AutoModelForMaskedLM", lambda text: f"{text} [MASK]"),
    "question-answering": (
        "AutoModelForQuestionAnswering",
        lambda text: {"question": "Who?", "context": text},
    ),
    "zero-shot-classification": ("AutoModelForSequenceClassification", lambda text: text),
}


def texts(*lengths):
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=length)) for length in lengths]


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each forward pass of the packed encoder."""
    seen, real = [], packing._PackedForward._run

    def counting(self, calls):
        seen.append(sum(len(call.embedded) for call in calls))
        return real(self, calls)

    monkeypatch.setattr(packing._PackedForward, "_run", counting)
    return seen


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one.status, one.content_type) == (other.status, other.content_type)
        assert parsed(one.body, one.content_type) == close_to(
            parsed(other.body, other.content_type)
        )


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
    assert (len(passes), sum(passes)) == (2, 10)


@pytest.mark.parametrize("model_type", encoder.LAYOUTS)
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
    assert len(passes) == 1


def test_the_cap_counts_rows(load, tmp_path, passes):
    model = load(
        tiny.encoder(tmp_path, "bert", "AutoModelForSequenceClassification"), batch={"max_size": 4}
    )
    passes.clear()
    model.together([request({"inputs": texts(2, 2, 2)})] * 3)
    assert passes == [4, 4, 1]


@given(st.lists(st.integers(1, 300), min_size=1, max_size=12))
def test_halves_return_each_result_to_its_place(tokens):
    torch.set_num_threads(2)
    items = list(range(len(tokens)))
    assert lanes.in_halves(lambda half: [-item for item in half], items, tokens) == [
        -i for i in items
    ]
    threads = lanes.in_halves(lambda half: [torch.get_num_threads()], [0, 1], [200, 200])
    assert (threads, torch.get_num_threads()) == ([1, 1], 2)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.booleans())
def test_the_gpus_way_of_attending_equals_the_cpus(lengths, first_only):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, sum(lengths), 2, 4)
    query = query[: len(lengths)] if first_only else query
    masks = [torch.arange(length) < 3 if length % 2 else None for length in lengths]
    by_length = attention.ByLength(lengths, masks, torch.device("cpu"))(query, key, value)
    assert torch.allclose(
        by_length, attention.OneByOne(lengths, masks)(query, key, value), atol=1e-5
    )


def test_a_failed_probe_or_an_unknown_architecture_keeps_the_stock_path(
    load, tmp_path, monkeypatch
):
    folder = tiny.encoder(tmp_path / "electra", "electra", "AutoModelForSequenceClassification")
    assert "architecture 'electra'" in load(folder).description["acceleration"]
    swapped = encoder.LAYOUTS["bert"]._replace(
        query="attention.self.key", key="attention.self.query"
    )
    monkeypatch.setitem(encoder.LAYOUTS, "bert", swapped)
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
