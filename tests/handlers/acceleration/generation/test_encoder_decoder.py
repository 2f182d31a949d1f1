import pytest
import torch
import transformers
from rehost.handlers.acceleration import generation
from rehost.handlers.acceleration.generation import encoder_decoder
from support import tiny
from support.local import request

PROMPTS = ["The film", "Maria from Lisbon loved the slow ending of it", "It was not", "A"]
GREEDY = {"do_sample": False, "max_new_tokens": 8}
Batched = encoder_decoder._BatchedGenerate


@pytest.fixture
def batches(monkeypatch):
    """The number of texts in each joined call."""
    seen, real = [], Batched._together

    def counting(self, prompts):
        seen.append(len(prompts))
        return real(self, prompts)

    monkeypatch.setattr(Batched, "_together", counting)
    return seen


def bodies(answers):
    return [(answer.status, answer.body) for answer in answers]


def test_a_real_model_writes_together_what_it_writes_alone(load, batches):
    source, prefix = "hf://google-t5/t5-small", "translate English to German: "
    requests = [request({"inputs": prefix + text, "parameters": GREEDY}) for text in PROMPTS]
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


@pytest.mark.parametrize("model_type", generation.ENCODER_DECODER_ARCHITECTURES)
def test_every_architecture(load, tmp_path, batches, model_type):
    folder = tiny.generator(tmp_path, model_type)
    requests = [request({"inputs": text, "parameters": GREEDY}) for text in PROMPTS]
    expected = load(folder, accelerate=False).together(requests)
    assert [answer.status for answer in expected] == [200] * 4
    model = load(folder)
    batches.clear()
    assert (bodies(model.together(requests)), batches) == (bodies(expected), [4])


def test_a_near_tie_is_settled_alone(load, tmp_path, monkeypatch):
    tied = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny.generator(tmp_path, "t5"))
    with torch.no_grad():
        tied.lm_head.weight.zero_()
    tied.save_pretrained(tmp_path)
    model, redone, real = load(tmp_path), [], Batched._alone
    monkeypatch.setattr(Batched, "_alone", lambda *a: redone.append(1) or real(*a))
    model.together([request({"inputs": text, "parameters": GREEDY}) for text in PROMPTS])
    assert len(redone) == 4 + 1  # The first batch is also checked against a lone call.
