"""A loaded model is a snapshot: nothing it does reaches the source, nor any change there it."""

import os
import shutil

import numpy as np
import psutil
import pytest
from rehost.configs import LoadError
from rehost.handlers.planning import planner
from rehost.sources.workspace import views
from support import cortex, tar, write
from support.local import planned

LARGE = 5 << 20
READS = """
import mmap, os
def model_fn(d): return mmap.mmap(os.open(d + "/weights", os.O_RDONLY), 0, prot=mmap.PROT_READ)
def transform_fn(weights, body, c, a):
    return [chr(weights[-1]), os.stat("weights").st_ino, os.path.islink("weights")]
"""
# With a program, since native code goes past anything that Python could see.
OVERWRITES = """
import os
def model_fn(d):
    before = open("weights").read(1)
    os.system("printf X | dd of=weights conv=notrunc 2>/dev/null")
    return before
def transform_fn(before, body, c, a): return [before, os.getpid()]
"""


@pytest.mark.parametrize("packed", [False, True])
def test_what_a_model_overwrites_reaches_no_source_cache_or_successor(spawn, tmp_path, packed):
    files = {"inference.py": OVERWRITES, "weights": "a" * LARGE}
    source = tar(tmp_path / "m.tar.gz", files) if packed else write(tmp_path, files)
    model = spawn(source)
    for restarts in (1, 2):
        before, pid = model("1").json
        assert before == "a"
        psutil.Process(pid).kill()
        model.until(workerRestarts=restarts)
    assert spawn(source)("1").json[0] == "a"
    assert packed or (source / "weights").read_text()[0] == "a"


def test_workers_share_large_files_which_no_change_to_the_source_reaches(spawn, tmp_path):
    model = spawn(write(tmp_path, {"inference.py": READS, "weights": "a" * LARGE}), workers=2)
    (tmp_path / "weights").write_text("b")
    folders = [f"/proc/{each['pid']}/cwd" for each in model.description["workerProcesses"]]
    inodes = {os.stat(f"{folder}/weights").st_ino for folder in folders}
    assert (len({os.stat(folder).st_ino for folder in folders}), model("1").json) == (
        2,
        ["a", *inodes, False],
    )


def test_onnx_reads_its_external_data(script, tmp_path):
    import onnx

    graph = onnx.load(cortex.onnx_model(tmp_path / "m.onnx"))
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(LARGE, np.int8), "large"))
    onnx.save(graph, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    code = "import onnx\ndef model_fn(d): return onnx.load(d + '/m.onnx')\n"
    code += "def transform_fn(m, b, c, a): return len(m.graph.initializer[1].raw_data)"
    assert script(code, {p.name: p.read_bytes() for p in tmp_path.iterdir()})("1").json == LARGE


@pytest.mark.parametrize("kind", ["folder", "archive", "s3"])
def test_a_later_replica_loads_the_deploys_version_or_says_that_it_cannot(
    tmp_path, monkeypatch, s3, kind
):
    def publish(weights):
        files = {"inference.py": READS, "weights": weights}
        if kind == "folder":
            return write(tmp_path / "m", files)
        path = tar(tmp_path / "m.tar.gz", files)
        s3.upload_file(str(path), "models", "versions/m.tar.gz")
        return path if kind == "archive" else "s3://models/versions/m.tar.gz"

    made = planned(publish("old")).plan
    assert planned(publish("new")).plan.version != made.version
    assert (planner.fetch(made).archive.root / "weights").read_text() == "old"
    monkeypatch.setenv("REHOST_CACHE", str(tmp_path / "another node"))
    with pytest.raises(LoadError, match="has changed since the deploy"):
        planner.fetch(made)


def test_a_copy_of_the_source_on_another_node_is_the_same_version(tmp_path, monkeypatch):
    files = {"m/inference.py": READS, "m/weights": "a" * LARGE, "entry.py": READS}
    made = planned(write(tmp_path, files) / "m", script=str(tmp_path / "entry.py")).plan
    shutil.rmtree(tmp_path / "m")
    write(tmp_path, files)
    monkeypatch.setenv("REHOST_CACHE", str(tmp_path / "another node"))
    assert planner.fetch(made).script.name == "entry.py"


EDITS = """
import os
def model_fn(d):
    before = [open(f"/opt/ml/model/{name}").read(1) for name in ("data/0", "data/1", "weights")]
    os.system("printf X | dd of=data/0 conv=notrunc; printf X | dd of=weights conv=notrunc; rm data/1")
    return before + [open("data/0").read(), len(os.listdir("data"))]
def transform_fn(seen, body, c, a): return [os.getpid(), os.path.ismount("."), *seen]
"""


def with_many_files(path, files):
    return tar(path, {f"data/{n}": str(n) for n in range(views.MAX_COPIED_COUNT)} | files)


def test_many_files_are_not_copied_and_what_a_worker_writes_is_its_own(spawn, tmp_path):
    source = with_many_files(tmp_path / "m.tar.gz", {"inference.py": EDITS, "weights": "a" * LARGE})
    expected = [True, "0", "1", "a", "X", views.MAX_COPIED_COUNT - 1]
    model = spawn(source)
    pid, *seen = model("1").json
    psutil.Process(pid).kill()
    model.until(workerRestarts=1)
    assert seen == model("1").json[1:] == spawn(source)("1").json[1:] == expected


def test_without_a_namespace_many_files_are_copied(load, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "MAX_COPIED_TOTAL", 0)
    source = with_many_files(tmp_path / "m.tar.gz", {"inference.py": EDITS, "weights": "a"})
    assert load(source)("1").json[1:6] == [False, "0", "1", "a", "X"]
    assert (planned(source).archive.root / "data/0").read_text() == "0"


def test_onnx_data_among_many_files_is_no_link(spawn, tmp_path):
    code = "import os\ndef model_fn(d): pass\n"
    code += "def transform_fn(m, b, c, a): return os.stat('onnx/m.data').st_nlink"
    files = {"inference.py": code, "onnx/m.onnx": "", "onnx/m.data": "1"}
    assert spawn(with_many_files(tmp_path / "m.tar.gz", files))("1").json == 1
