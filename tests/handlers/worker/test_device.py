"""What a worker decides about its GPU. The driver is a stand-in; see tests/gpu for the real one."""

import ctypes.util
import os
import signal

import pytest
from rehost.configs import LoadError
from rehost.handlers.worker.placement import Placement
from support import driver, neo, write
from support.local import request

SCRIPT = f"""{driver.SET}
import json, os
def input_fn(body, kind): return json.loads(body)
def output_fn(result, accept): return json.dumps(result)
def model_fn(folder): set_driver("in_use", 1)
def predict_fn(order, model):
    set_driver("fault", order.get("fault", 0) or order.get("hidden", 0))
    if "fault" in order: raise ValueError("Something went wrong.")
    return {{name: os.environ.get(name) for name in order.get("env", ())}} | {{"pid": os.getpid()}}
"""
without_driver = pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="There is a driver.")


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    return driver.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def on_gpus(spawn, tmp_path, with_driver):
    def on_gpus(gpus=1, code=SCRIPT, env=None, **args):
        source, env = write(tmp_path, {"inference.py": code}), with_driver | (env or {})
        return spawn(source, Placement("test", 2, gpus), env=env, libraries="server", **args)

    return on_gpus


def test_a_fault_that_the_script_rewords_costs_the_worker_and_no_waiting_request(on_gpus):
    model = on_gpus()
    before = model({}).json["pid"]
    first, *others = model.together(map(request, [{"fault": 710}, {}, {}]))
    assert first.status == 500 and "Something went wrong" in first.text
    assert before not in [each.json["pid"] for each in others]
    assert "CUDA_ERROR_ASSERT" in model.until(workerRestarts=1)["lastError"]


def test_a_fault_that_the_script_hides_is_found_without_a_request(on_gpus):
    model = on_gpus()
    model({"hidden": 700})
    assert "CUDA error 700" in model.until(workerRestarts=1, workers=1)["lastError"]


@pytest.mark.parametrize("code", [0, 2, 900], ids=["sound", "out of memory", "recording a graph"])
def test_a_failure_that_passes_keeps_the_worker(on_gpus, code):
    model = on_gpus()
    before = model({}).json["pid"]
    assert model({"fault": code}).status == 500
    assert model({}).json["pid"] == before


def test_workers_take_the_gpus_in_turn_and_a_replacement_takes_the_free_one(on_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6")
    code = (
        SCRIPT
        + "open(f'{os.environ[\"SEEN\"]}/{os.getpid()}', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])"
    )
    seen = os.path.dirname(os.environ["REHOST_CACHE"])
    model = on_gpus(3, code, {"SEEN": seen, "CUDA_VISIBLE_DEVICES": "0"}, workers=3)

    def visible():
        pids = [each["pid"] for each in model.description["workerProcesses"]]
        return {open(f"{seen}/{pid}").read(): pid for pid in pids}  # noqa: SIM115

    assert set(visible()) == {"3,5,6", "5,6,3", "6,3,5"}
    os.kill(visible()["5,6,3"], signal.SIGKILL)
    model.until(workerRestarts=1)
    model.until(workers=3)
    assert set(visible()) == {"3,5,6", "5,6,3", "6,3,5"}
    found = model({"env": ["SM_NUM_GPUS", "USE_HUB_KERNELS", "NVIDIA_TF32_OVERRIDE"]}).json
    assert (found["SM_NUM_GPUS"], found["USE_HUB_KERNELS"]) == ("3", "NO")
    assert found["NVIDIA_TF32_OVERRIDE"] == "0"


def test_a_model_without_a_gpu_sees_none(on_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    model = on_gpus(0, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert model({"env": ["CUDA_VISIBLE_DEVICES"]}).json["CUDA_VISIBLE_DEVICES"] == ""


@without_driver
def test_a_script_that_would_settle_for_the_cpu_fails_to_load(on_gpus):
    with pytest.raises(LoadError, match=r"torch .* cannot use the assigned GPU: .*`gpus: 0`"):
        on_gpus(code="import torch\ndef model_fn(folder): return torch.cuda.is_available()")


@without_driver
def test_a_missing_driver_is_named_before_the_failure_that_it_causes(spawn, tmp_path):
    source = write(tmp_path, {"inference.py": "def model_fn(folder): raise OSError('no device')"})
    with pytest.raises(LoadError, match=r"^This model cannot use .*libcuda.*line 1.*no device"):
        spawn(source, Placement("test", 2, 1))


def test_a_failure_beside_a_sound_gpu_is_not_blamed_on_it(on_gpus):
    with pytest.raises(LoadError, match=r"^inference.py, line 1, in model_fn: OSError: no file$"):
        on_gpus(code="def model_fn(folder): raise OSError('no file')")


def test_a_model_that_has_no_way_onto_the_gpu_is_refused(spawn, tmp_path, with_driver):
    with pytest.raises(LoadError, match="only on the CPU.*`gpus: 0`"):
        spawn(neo.trees(tmp_path), Placement("test", 2, 1), env=with_driver)
