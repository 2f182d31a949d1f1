import json

import pytest
import torch
import transformers
from rehost.handlers.acceleration.generation import greedy
from support import tiny
from support.local import request

PROMPTS = ["The film", "Maria from Lisbon loved the slow ending of it", "It was not", "A"]
GREEDY = {"do_sample": False, "max_new_tokens": 8}


@pytest.fixture
def batches(monkeypatch):
    """The number of texts in each joined call."""
    seen, real = [], greedy._BatchedGenerate._together

    def counting(self, prompts):
        seen.append(len(prompts))
        return real(self, prompts)

    monkeypatch.setattr(greedy._BatchedGenerate, "_together", counting)
    return seen


def bodies(answers):
    return [(answer.status, answer.body) for answer in answers]


@pytest.mark.parametrize(
    ("source", "prefix", "ending"),
    [
        ("hf://distilbert/distilgpt2", "", {"eos_token_id": [13, 257]}),
        ("hf://google-t5/t5-small", "translate English to German: ", {}),
    ],
)
def test_real_models_write_together_what_they_write_alone(load, batches, source, prefix, ending):
    requests = [
        request({"inputs": prefix + text, "parameters": GREEDY | ending}) for text in PROMPTS
    ]
    requests += [
        request({"inputs": prefix + "Good", "parameters": GREEDY | other})
        for other in ({"max_new_tokens": 2}, {"num_beams": 2}, {"nonsense": 1})
    ]
    expected = load(source, accelerate=False).together(requests)
    assert [answer.status for answer in expected] == [200] * 6 + [400]
    model = load(source)
    batches.clear()
    assert bodies(model.together(requests)) == bodies(expected)
    assert batches == [4]


@pytest.mark.parametrize("model_type", greedy.ARCHITECTURES)
def test_every_architecture(load, tmp_path, batches, model_type):
    folder = tiny.generator(tmp_path, model_type)
    requests = [request({"inputs": text, "parameters": GREEDY}) for text in PROMPTS]
    expected = load(folder, accelerate=False).together(requests)
    assert [answer.status for answer in expected] == [200] * 4
    model = load(folder)
    batches.clear()
    assert (bodies(model.together(requests)), batches) == (bodies(expected), [4])


def test_a_near_tie_is_settled_alone(load, tmp_path, monkeypatch):
    tied = transformers.AutoModelForCausalLM.from_pretrained(tiny.generator(tmp_path, "gpt2"))
    with torch.no_grad():
        tied.lm_head.weight.zero_()
    tied.save_pretrained(tmp_path)
    model, redone = load(tmp_path), []
    real = greedy._BatchedGenerate._alone
    monkeypatch.setattr(greedy._BatchedGenerate, "_alone", lambda *a: redone.append(1) or real(*a))
    model.together([request({"inputs": text, "parameters": GREEDY}) for text in PROMPTS])
    assert len(redone) == 4 + 1  # The first batch is also checked against a lone call.


def test_a_stream_has_the_same_text_in_pieces(load):
    model = load("hf://distilbert/distilgpt2")
    order = {"inputs": PROMPTS[1], "parameters": GREEDY}
    whole, streamed = model.together([request(order), request(order | {"stream": True})])
    events = [json.loads(chunk.removeprefix(b"data: ")) for chunk in streamed.chunks]
    assert (streamed.content_type, len(events) > 3) == ("text/event-stream", True)
    text = whole.json[0]["generated_text"]
    assert PROMPTS[1] + "".join(event["token"]["text"] for event in events) == text
    assert events[-1]["generated_text"] == text
    assert model({"inputs": PROMPTS, "stream": True}).status == 400
