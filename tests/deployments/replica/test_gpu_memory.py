"""What a replica does with the driver's figures. The driver is a stand-in; see also tests/gpu."""

import ctypes.util
import os

import pytest
from rehost.configs import ModelArgs
from rehost.deployments.replica.multi_model import MultiModel
from rehost.handlers.worker.placement import Placement
from support import driver, tar, workers, write

pytestmark = pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="There is a driver.")

SCRIPT = """
import os, subprocess
from pathlib import Path
def take(pid, megabytes):
    use = Path(os.environ["GPU_USE"])
    held = [int(each.read_text()) for each in use.iterdir() if Path("/proc", each.name).exists()]
    if sum(held) + megabytes > 1000: raise RuntimeError("CUDA out of memory.")
    (use / str(pid)).write_text(str(megabytes))
def model_fn(folder): {}
def transform_fn(model, body, kind, accept): return body
"""


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    env = driver.build(folder)
    ctypes.CDLL(folder / "libnvidia-ml.so.1")  # The replica is this process.
    return env


@pytest.fixture
def env(with_driver, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("GPU_USE", str(write(tmp_path / "use", {str(os.getpid()): "50"})))
    return with_driver


def test_the_figure_is_that_of_all_its_processes_and_no_others(spawn, tmp_path, env):
    code = SCRIPT.format("take(os.getpid(), 100); take(subprocess.Popen(['sleep', '99']).pid, 20)")
    source = write(tmp_path / "m", {"inference.py": code})
    assert spawn(source, Placement("test", 2, 1), env=env).description["gpuMemoryMb"] == 120


@pytest.mark.parametrize(
    ("sizes", "loaded", "last_status"),
    [
        ([300, 300, 300], "bc", 200),
        ([100, 100, 800], "bc", 200),
        ([100, 100, 100], "abc", 200),
        ([100, 100, 2000], "", 500),
    ],
    ids=["foreseen", "larger than any before", "with room", "too large"],
)
def test_a_full_gpu_unloads_the_oldest_model(tmp_path, env, sizes, loaded, last_status):
    for name, size in zip("abc", sizes, strict=True):
        code = SCRIPT.format(f"take(os.getpid(), {size})")
        tar(tmp_path / "all" / f"{name}.tar.gz", {"inference.py": code})

    async def start():
        args = ModelArgs.parse({"source": str(tmp_path / "all"), "multi_model": True, "env": env})
        return MultiModel(args, Placement("test", 2, 1))

    with workers._running(start()) as models:
        targets = [{"X-Amzn-SageMaker-Target-Model": f"{name}.tar.gz"} for name in "abc"]
        assert [models("1", headers=each).status for each in targets] == [200, 200, last_status]
        found = models.description
    assert found["multiModel"]["loaded"] == [f"{name}.tar.gz" for name in loaded]
    assert found.get("gpuMemoryMb", 0) == sum(sizes["abc".index(name)] for name in loaded)
