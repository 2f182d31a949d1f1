import pytest
import transformers as t
from support import eventually, tiny, write
from support.local import request
from support.models import assert_same, texts

SCRIPT = """
import torch
def model_fn(folder):
    return torch.arange(2**24, device="cuda") if torch.cuda.is_available() else None
def predict_fn(data, table):
    if table is None:
        return "no GPU"
    torch.empty(data.get("bytes", 1), dtype=torch.uint8, device="cuda")
    return table[torch.tensor([data["index"]], device="cuda")].tolist()
"""


@pytest.fixture
def lookup(tmp_path):
    return write(tmp_path, {"code/inference.py": SCRIPT})


def test_only_a_model_with_a_gpu_sees_it(spawn, lookup):
    assert spawn(lookup, gpu=False)({"index": 7}).text.strip('"') == "no GPU"
    model = spawn(lookup)
    assert model({"index": 7}).json == [7]
    assert model.description["device"] == "cuda:0"
    assert 128 <= eventually(lambda: model.description.get("gpuMemoryMb"), 20) < 256


def test_a_lasting_fault_costs_the_worker_and_no_waiting_request(spawn, lookup):
    model = spawn(lookup)
    first, *others = model.together([request({"index": n}) for n in (2**30, 1, 2, 3)])
    assert first.status == 500 and "device-side assert" in first.text
    assert [each.json for each in others] == [[1], [2], [3]]
    model.until(workerRestarts=1)


def test_running_out_of_memory_costs_one_request(spawn, lookup):
    model = spawn(lookup)
    failed, other = model.together([request({"index": 1, "bytes": n}) for n in (2**42, 1)])
    assert failed.status == 500 and "out of memory" in failed.text
    assert (other.json, model.description["workerRestarts"]) == ([1], 0)


def assert_harms_nobody(model, bad, parameters):
    good = [{"inputs": each, "parameters": parameters} for each in texts(3, 9, 5)]
    first, *others = model.together(map(request, [{"parameters": parameters} | bad, *good]))
    assert [each.status for each in (first, *others)] == [400, 200, 200, 200], first.text
    assert_same(others, list(map(model, good)))
    assert model.description["workerRestarts"] == 0


@pytest.mark.parametrize("kind", ["bert", "roberta", "mpnet"])
@pytest.mark.parametrize("fault", ["too long", "unknown token"])
def test_an_encoders_bad_input_harms_nobody(spawn, tmp_path, kind, fault):
    folder = tiny.encoder(tmp_path, kind, "AutoModelForSequenceClassification")
    tokenizer = t.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens("<added>")
    tokenizer.save_pretrained(folder)
    bad = texts(600)[0] if fault == "too long" else "a <added>"
    assert_harms_nobody(spawn(folder), {"inputs": bad}, {})


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_a_prompt_that_is_too_long_harms_nobody(spawn, tmp_path, kind):
    greedy = {"do_sample": False, "max_new_tokens": 4}
    assert_harms_nobody(spawn(tiny.generator(tmp_path, kind)), {"inputs": texts(1100)[0]}, greedy)
