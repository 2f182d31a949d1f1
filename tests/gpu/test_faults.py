import os

import pynvml
import pytest
import torch
import transformers as t
from rehost.configs import LoadError, ModelArgs
from rehost.deployments.replica.multi_model import MultiModel
from rehost.handlers.worker.placement import Placement
from support import tar, tiny, workers, write
from support.local import request
from support.models import assert_same, texts

SCRIPT = """
import json, torch
def input_fn(body, kind): return json.loads(body)
def output_fn(result, accept): return json.dumps(result)
def model_fn(folder):
    return torch.arange(2**24, device="cuda") if torch.cuda.is_available() else None
def predict_fn(data, table):
    if table is None:
        return "no GPU"
    torch.empty(data.get("bytes", 1), dtype=torch.uint8, device="cuda")
    try:
        return table[torch.tensor([data["index"]], device="cuda")].tolist()
    except RuntimeError:
        if "instead" in data:
            return data["instead"]
        if "reworded" in data:
            raise ValueError(data["reworded"]) from None
        raise
"""


@pytest.fixture
def lookup(tmp_path):
    return write(tmp_path, {"code/inference.py": SCRIPT})


def test_only_a_model_with_a_gpu_sees_it(spawn, lookup):
    assert spawn(lookup, gpus=0)({"index": 7}).text.strip('"') == "no GPU"
    model = spawn(lookup)
    assert model({"index": 7}).json == [7]
    assert model.description["device"] == "cuda:0"


def test_the_memory_is_the_whole_of_the_process(spawn, lookup):
    model = spawn(lookup)
    pynvml.nvmlInit()
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    if not any(os.path.exists(f"/proc/{each.pid}") for each in listed):
        pytest.skip("The driver lists this container's processes under the host's ids.")
    assert 200 < model.description["gpuMemoryMb"] < 2000  # The table's 128, and CUDA's own.


def test_a_gpu_that_cannot_be_used_fails_the_load(spawn, lookup, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    with pytest.raises(LoadError, match="cannot use the assigned GPU.*NO_DEVICE"):
        spawn(lookup)


@pytest.mark.parametrize("hiding", [{"reworded": "No."}, {"instead": [0]}])
def test_a_fault_that_the_script_hides_costs_the_worker(spawn, lookup, hiding):
    model = spawn(lookup)
    model({"index": 2**30, **hiding})
    assert "CUDA_ERROR_ASSERT" in model.until(workerRestarts=1)["lastError"]
    assert model({"index": 7}).json == [7]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="It needs two GPUs.")
def test_two_workers_use_two_gpus(spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    code = f"""
        import torch
        def model_fn(folder): open(f"{tmp_path}/{{torch.cuda.get_device_properties(0).uuid}}.gpu", "w")
    """
    spawn(write(tmp_path / "m", {"inference.py": code}), gpus=2, workers=2)
    assert len(list(tmp_path.glob("*.gpu"))) == 2


def test_a_full_gpu_unloads_the_oldest_model(tmp_path):
    code = f"""
        import torch
        def model_fn(folder): return torch.empty({int(torch.cuda.mem_get_info()[0] * 0.55)}, dtype=torch.uint8, device="cuda")
        def transform_fn(model, body, kind, accept): return body
    """
    names = [tar(tmp_path / name, {"inference.py": code}).name for name in ("a.tgz", "b.tgz")]

    async def start():
        args = ModelArgs.parse({"source": str(tmp_path), "multi_model": True})
        return MultiModel(args, Placement("test", 2, 1))

    with workers._running(start()) as models:
        for name in names:
            assert models("1", headers={"X-Amzn-SageMaker-Target-Model": name}).status == 200
        assert models.description["multiModel"]["loaded"] == ["b.tgz"]


def test_a_convolution_answers_alike_alone_and_in_a_batch(spawn, tmp_path):
    """By default cuDNN computes these in TF32, which is off by about 1e-3."""
    code = """
        import torch
        def input_fn(body, kind): pass
        def model_fn(folder): return torch.nn.Conv2d(256, 256, 3).cuda().requires_grad_(False)
        def predict_fn(data, layer):
            images = torch.randn(32, 256, 28, 28, device="cuda")
            batched, alone = layer(images)[0], layer(images[:1])[0]
            exact = layer.double()(images[:1].double())[0]
            return [float((batched - each).abs().max()) for each in (alone, exact)]
    """
    assert max(spawn(write(tmp_path, {"inference.py": code}))({}).json) < 1e-4


def test_a_lasting_fault_costs_the_worker_and_no_waiting_request(spawn, lookup):
    model = spawn(lookup)
    first, *others = model.together([request({"index": n}) for n in (2**30, 1, 2, 3)])
    assert first.status == 500 and "device-side assert" in first.text
    assert [each.json for each in others] == [[1], [2], [3]]
    model.until(workerRestarts=1)


def test_running_out_of_memory_costs_one_request(spawn, lookup):
    model = spawn(lookup)
    failed, other = model.together([request({"index": 1, "bytes": n}) for n in (2**42, 1)])
    assert failed.status == 507 and "out of memory" in failed.text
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
