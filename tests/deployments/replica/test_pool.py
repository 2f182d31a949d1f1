"""How many workers there are, over real processes and without Ray."""

import os
import signal
from contextlib import ExitStack

import psutil
import pytest
from rehost.configs import LoadError
from rehost.deployments.replica import parents, pool, sizing
from rehost.handlers.worker.placement import Placement
from support import eventually, is_alive, orders, tiny, write
from support.cluster import PUPPET
from support.local import request
from support.workers import spawned


def pids(model):
    return [each["pid"] for each in model.description["workerProcesses"]]


def test_a_fault_in_one_worker_leaves_the_others_alone(spawn, tmp_path):
    model = spawn(orders.plain(tmp_path / "m"), workers=3)
    before = pids(model)
    slow = [model.send({"gate": str(tmp_path / "go")}) for _ in range(2)]
    assert model({"exit": 1}).status == 502
    (tmp_path / "go").touch()
    assert [each.result().json["pid"] for each in slow] == before[:2]
    model.until(workers=3, workerRestarts=1)
    assert pids(model)[:2] == before[:2] and pids(model)[2] not in before


def test_a_model_that_cannot_restart_refuses_with_the_reason_and_returns_by_itself(spawn, tmp_path):
    model = spawn(orders.plain(tmp_path / "m"), env={"FAIL_IF": str(tmp_path / "broken")})
    (tmp_path / "broken").touch()
    crashed, queued = model.together([request({"exit": 1}), request({})])
    assert (crashed.status, queued.status, model({}).status) == (502, 503, 503)
    assert "the disk is gone" in queued.text
    eventually(
        lambda: "failures in a row, it waits 1 s" in model.until(status="failed")["lastError"]
    )
    (tmp_path / "broken").unlink()
    eventually(lambda: model({}).status == 200)
    assert "status" not in model.description


def test_a_model_that_dies_by_itself_backs_off(spawn, tmp_path):
    code = "import os, threading\ndef model_fn(d): threading.Timer(0.3, os._exit, [9]).start()\ndef predict_fn(d, m): pass"
    model = spawn(write(tmp_path, {"inference.py": code}))
    found = model.until(status="failed", workerRestarts=7)
    assert "exited with status 9. After 7 failures in a row, it waits 4 s." in found["lastError"]
    assert list(map(pool.pause_s, [1, 2, 3, 8, 5000])) == [0, 0, 0.25, 8, 30]


def test_a_load_that_hangs_or_dies_is_explained_and_leaves_nothing(spawn, tmp_path):
    hooks = "\ndef model_fn(d): pass\ndef predict_fn(d, m): pass"
    work = os.path.join(os.environ["REHOST_CACHE"], "work")
    for code, limit_s, message in [
        ("import time; time.sleep(60)", 1, r"longer than load_timeout_s \(1 s\)"),
        ("import os; print('no licence'); os.abort()", 60, "signal 6 .*no licence"),
    ]:
        with pytest.raises(LoadError, match=message):
            spawn(write(tmp_path, {"inference.py": code + hooks}), load_timeout_s=limit_s)
        assert os.listdir(work) == []


def test_workers_outlive_their_parent_and_another_takes_its_place(spawn, tmp_path):
    model = spawn(orders.plain(tmp_path))
    (worker,) = pids(model)
    os.kill(psutil.Process(worker).ppid(), signal.SIGKILL)
    assert model({}).json["pid"] == worker
    assert model({"exit": 1}).status == 502
    assert model({}).json["pid"] != worker


def test_a_parent_that_dies_just_before_it_is_asked_to_fork_fails_no_request(
    spawn, tmp_path, monkeypatch
):
    model = spawn(orders.plain(tmp_path))
    (worker,) = pids(model)
    first, ask = psutil.Process(worker).ppid(), parents.Parent.ask

    def kill_and_ask(parent, command, descriptors):
        if "fork" in command and parent.process.pid == first:
            os.kill(first, signal.SIGKILL)
        return ask(parent, command, descriptors)

    monkeypatch.setattr(parents.Parent, "ask", kill_and_ask)
    assert model({"exit": 1}).status == 502
    assert psutil.Process(model({}).json["pid"]).ppid() != first
    assert "cannot be restarted" not in model.description["lastError"]


def test_a_successor_loads_what_the_first_worker_did_and_not_what_it_left(spawn, tmp_path):
    code = """
        import os
        def model_fn(d): return open("word").read()
        def transform_fn(word, body, kind, accept):
            open("word", "w").write("spoilt")
            return os._exit(1) if body == "exit" else word
    """
    model = spawn(write(tmp_path, {"inference.py": code, "word": "first"}))
    write(tmp_path, {"word": "second"})
    assert (model("exit").status, model("ask").text) == (502, "first")


THREADS = """
    import os, time, numpy, threadpoolctl
    def model_fn(d): pass
    def transform_fn(model, body, kind, accept):
        time.sleep(float(body))
        return [os.getpid(), max(each["num_threads"] for each in threadpoolctl.threadpool_info())]
"""


def test_auto_grows_to_the_cores_shares_them_out_and_gives_workers_back(
    spawn, tmp_path, monkeypatch
):
    model = spawn(write(tmp_path, {"inference.py": THREADS}), workers="auto")
    first, threads = model("0.7").json
    assert (threads, pids(model)) == (2, [first])

    def burst():
        return [tuple(a.json) for a in model.together([request("0.1") for _ in range(20)])]

    eventually(lambda: burst() and model.description["workers"] == 2)
    assert set(burst()[:18]) == {(pid, 1) for pid in pids(model)}
    assert (model("0").json, model.description["maxWorkers"]) == ([first, 2], 2)
    assert "advice" not in model.description
    added = pids(model)[1]
    monkeypatch.setattr(pool, "IDLE_S", 0.5)
    eventually(lambda: model("0").json[0] == first and not psutil.pid_exists(added))
    assert model.until(workers=1)["workerRestarts"] == 0


@pytest.mark.parametrize(
    ("answers", "each_s", "idle_cores", "wants_more"),
    [
        (0, 0, 0, True),
        (100, 0.005, 2, True),
        (100, 0.005, 0, True),
        (2000, 0.00045, 2, True),
        (2000, 0.00045, 0.2, False),
        (100, 1e-4, 2, False),
        (2000, 1e-4, 2, False),
    ],
)
def test_a_quick_worker_needs_help_only_if_it_is_busy_and_a_core_is_not(
    monkeypatch, answers, each_s, idle_cores, wants_more
):
    demand = sizing.Demand(cores=4)
    for second in range(5):
        times = psutil.cpu_times()._replace(idle=second * idle_cores)
        monkeypatch.setattr(psutil, "cpu_times", lambda times=times: times)
        demand.sample(True, [os.getpid()], second * answers * each_s, second * answers, second)
    assert (demand.is_sustained, bool(demand.advice(5))) == (wants_more, wants_more)


def test_a_fixed_number_of_workers_divide_the_cores(spawn, tmp_path):
    assert spawn(write(tmp_path, {"inference.py": THREADS}), workers=2)("0").json[1] == 1


def test_the_models_of_a_node_share_a_bound_on_added_workers():
    with ExitStack() as stack:
        slots = iter(lambda: sizing.take_slot([], None), None)
        assert len([stack.enter_context(slot) for slot in slots]) == 2 * len(
            os.sched_getaffinity(0)
        )
    assert sizing.take_slot([os.getpid()], limit_mb=1) is None
    sizing.take_slot([], None).close()


def test_the_description_says_when_requests_wait_beside_idle_cores(spawn, tmp_path):
    def after_a_backlog(cores):
        model = spawn(orders.plain(tmp_path), placement=Placement("test", cores))
        assert "advice" not in model.description
        model.together([request({"sleep": 0.1}) for _ in range(12)])
        return model.description

    assert "Set `workers: auto`" in after_a_backlog(2)["advice"]
    assert "advice" not in after_a_backlog(1)


def test_workers_share_libraries_and_mapped_weights_but_no_random_numbers(spawn, tmp_path):
    code = """
        import os, random, time, numpy.random, torch
        from transformers import BertModel
        def model_fn(d): return BertModel.from_pretrained(d)
        def transform_fn(model, body, kind, accept):
            time.sleep(0.2)
            with torch.no_grad(): hidden = model(torch.tensor([[5, 6]]))[0]
            return [hidden, random.random(), numpy.random.rand(), torch.rand(1)]
    """
    model = spawn(
        write(tiny.encoder(tmp_path, "bert", "AutoModel"), {"inference.py": code}), workers=2
    )
    one, other = (answer.json for answer in model.together([request("1"), request("1")]))
    assert [a == b for a, b in zip(one, other, strict=True)] == [True, False, False, False]
    workers = list(map(psutil.Process, pids(model)))
    graphs = [{m.path for m in each.memory_maps() if "/graphs/" in m.path} for each in workers]
    assert graphs[0] and graphs[0] == graphs[1]
    assert all(each.memory_full_info().uss < each.memory_info().rss / 2 for each in workers)
    found = model.description
    assert found["memoryMb"] > sum(each["memoryMb"] for each in found["workerProcesses"]) > 0


def test_resizing_under_load_loses_no_request(spawn):
    model = spawn(PUPPET)
    for workers in (3, 1, 4, 2):
        sent = [model.send({"n": number, "sleep": 0.02}) for number in range(30)]
        model.loop.call_soon_threadsafe(model.running.pool.resize, workers)
        assert [each.result(60).json["n"] for each in sent] == list(range(30))
        model.until(workers=workers, maxWorkers=workers, workerRestarts=0)
    assert model({"crash": 1}).status == 502
    model.until(workers=2, workerRestarts=1)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_replica_whose_janitor_was_killed_still_stops_and_leaves_nothing(tmp_path, is_replaced):
    with spawned(orders.plain(tmp_path / "m")) as model:
        janitor = model.running._launcher._janitor
        (subshell,) = psutil.Process(first := janitor._process.pid).children()
        os.killpg(first, signal.SIGKILL)
        eventually(lambda: not is_alive(subshell))
        if is_replaced:
            assert model({"exit": 1}).status == 502
            assert janitor._process.pid != first
        worker = psutil.Process(model({}).json["pid"])
        parent = worker.parent()
    assert not (is_alive(worker) or is_alive(parent) or janitor.folder.exists())


V1 = {
    "memory.limit_in_bytes": str(64 << 20),
    "memory.stat": f"total_rss {3 << 20}\ntotal_shmem {1 << 20}",
}
V2 = {"memory.max": str(64 << 20), "memory.stat": f"anon {3 << 20}\nshmem {1 << 20}\nfile 9"}


@pytest.mark.parametrize(
    ("membership", "place", "files"),
    [
        ("4:memory:/docker/abc\n3:cpu,cpuacct:/\n0::/", "memory", V1),
        ("4:memory:/docker/abc", "memory/docker/abc", V1),
        ("0::/", "", V2),
        ("0::/system.slice/rehost.service", "system.slice", V2),
    ],
)
def test_a_cgroups_memory_limit_counts(tmp_path, monkeypatch, membership, place, files):
    write(tmp_path / "system.slice/rehost.service", V2 | {"memory.max": "max"})
    write(tmp_path / place, files)
    monkeypatch.setattr(sizing, "_CGROUP", tmp_path)
    monkeypatch.setattr(sizing, "_MEMBERSHIP", write(tmp_path, {"own": membership}) / "own")
    assert (sizing.has_spare(50), sizing.has_spare(51)) == (True, False)
