"""Each fault happens while other callers keep calling."""

import json
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from pathlib import Path

import psutil
import pytest
from rehost.sources import cache
from support import eventually, is_alive, orders, rehost, write
from support.cluster import model
from support.traffic import sustained

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def frail(cluster):
    with cluster.serving(model("frail", route="/frail", timeout_s=4, max_queue=8)):
        yield cluster


@pytest.fixture(autouse=True)
def bystander(cluster):
    """Another model answers every request throughout, from the same process."""
    before = cluster.invoke("puppet", {"ask": "pid"}).json
    with sustained(cluster, "puppet", callers=2) as statuses:
        yield
    assert set(statuses) == {200}
    assert cluster.invoke("puppet", {"ask": "pid"}).json == before


def pid(cluster, name):
    answer = cluster.invoke(name, {"ask": "pid"})
    return answer.json if answer.status == 200 else None


@pytest.fixture(scope="module")
def kinds(cluster, tmp_path_factory):
    models = [
        model(name, code(tmp_path_factory.mktemp(name)), f"/{name}", workers=workers, timeout_s=4)
        for name, (code, workers) in orders.KINDS.items()
    ]
    with cluster.serving(*models):
        yield cluster


def occupy(cluster, path, folder, workers, **order):
    """Callers whose requests have begun, one a worker. They go on when `folder`/go exists."""
    callers = []
    for number in range(workers):
        marker = folder / f"began-{number}"
        held = {"touch": str(marker), "gate": str(folder / "go"), **order}
        callers.append(cluster.open("POST", path, held))
        eventually(marker.exists)
    return callers


@pytest.mark.parametrize("kind", orders.KINDS)
@pytest.mark.parametrize("path", ["/models/{}/invoke", "/{}"])
@pytest.mark.parametrize(
    ("order", "status"),
    [
        ({"signal": 9}, 502),
        ({"sleep": 3600}, 504),
    ],
)
def test_a_fault_costs_its_worker_and_no_other_request(kinds, tmp_path, kind, path, order, status):
    path, workers, title = path.format(kind), orders.KINDS[kind][1], f"ServeReplica:{kind}:"
    eventually(lambda: kinds.post(path, {}).status == 200)
    before, replicas = kinds.until(kind, "ready", workers=workers), kinds.process.all_titled(title)
    culprits = occupy(kinds, path, tmp_path, workers, **order)
    queued = [kinds.open("POST", path, {"n": n}) for n in range(28)]
    kinds.until(kind, "ready", requests=28 + workers)
    (tmp_path / "go").touch()
    assert [each.getresponse().status for each in culprits] == [status] * workers
    assert [json.load(each.getresponse())["n"] for each in queued] == list(range(28))
    kinds.until(kind, "ready", workerRestarts=before["workerRestarts"] + workers)
    assert kinds.process.all_titled(title) == replicas


@pytest.mark.parametrize("kind", orders.KINDS)
def test_a_killed_replicas_queue_is_served_by_its_successor(kinds, tmp_path, kind):
    path, workers = f"/models/{kind}/invoke", orders.KINDS[kind][1]
    kinds.until(kind, "ready", workers=workers)
    (replica,) = kinds.process.all_titled(f"ServeReplica:{kind}:")
    begun = occupy(kinds, path, tmp_path, workers)
    queued = [kinds.open("POST", path, {"n": n}) for n in range(28)]
    kinds.until(kind, "ready", requests=28 + workers)
    replica.kill()
    assert [each.getresponse().status for each in begun] == [502] * workers
    assert [json.load(each.getresponse())["n"] for each in queued] == list(range(28))


def test_the_ingress_waits_for_a_successor_that_loads_for_longer_than_the_timeout(
    cluster, tmp_path
):
    (gate := tmp_path / "go").touch()
    with (
        cluster.serving(model("slow", timeout_s=1, env={"LOAD_GATE": str(gate)})),
        ThreadPoolExecutor() as pool,
    ):
        gate.unlink()
        assert cluster.invoke("slow", {"crash": True}).status == 502
        waiting = pool.submit(cluster.invoke, "slow", {"n": 1})
        assert not wait([waiting], timeout=5).done
        gate.touch()
        assert waiting.result().json == {"n": 1}


def test_a_killed_replica_takes_its_workers_and_their_files_with_it(frail):
    worker = psutil.Process(eventually(lambda: pid(frail, "frail")))
    parent = worker.parent()
    folder = Path(parent.cwd())
    assert any(folder.rglob("inference.py"))
    (replica,) = frail.process.all_titled("ServeReplica:frail:")
    replica.kill()
    eventually(lambda: not (is_alive(worker) or is_alive(parent) or folder.exists()), 20)
    eventually(lambda: pid(frail, "frail"))


def test_workers_over_http(cluster):
    def status():
        return rehost("status", "--url", f"http://127.0.0.1:{cluster.port}").stdout

    three = model("three", env={"SAGEMAKER_MODEL_SERVER_WORKERS": "3"})
    with cluster.serving(model("auto", workers="auto"), model("one"), three):
        assert (cluster.model("three")["workers"], cluster.model("three")["replicas"]) == (3, 1)
        assert (
            cluster.get("/execution-parameters?model_name=three").json["MaxConcurrentTransforms"]
            == 3
        )
        slow = {"sleep": 0.1}
        with sustained(cluster, "auto", 8, slow) as many, sustained(cluster, "one", 8, slow):
            cluster.until("auto", "ready", workers=cluster.model("auto")["maxWorkers"])
            eventually(lambda: "one: Requests wait beside idle cores" in status())
        assert (set(many), cluster.model("one")["workers"]) == ({200}, 1)


@pytest.mark.parametrize("path", ["/models/frail/invoke", "/frail"])
def test_past_max_queue_callers_are_turned_away_at_once(frail, tmp_path, path):
    eventually(lambda: frail.post(path, {}).status == 200)
    order = {"gate": str(tmp_path / "go")}
    with ThreadPoolExecutor(40) as pool:
        finished = as_completed([pool.submit(frail.post, path, order) for _ in range(40)])
        refused = [next(finished).result() for _ in range(31)]
        (tmp_path / "go").touch()
        assert [each.result().status for each in finished] == [200] * 9
    assert {(each.status, each.headers["retry-after"]) for each in refused} == {(503, "1")}
    assert "max_queue (8)" in refused[0].text


@pytest.mark.parametrize("path", ["/models/roomy/invoke", "/roomy"])
def test_the_work_of_callers_who_left_is_dropped(roomy, tmp_path, path):
    def waiting(count):
        eventually(lambda: roomy.model("roomy")["requests"] == count)

    blocker = roomy.open("POST", path, {"gate": str(tmp_path / "go")})
    waiting(1)
    callers = [roomy.open("POST", path, {"note": f"{path}{n}"}) for n in range(20)]
    waiting(21)
    for caller in callers[1:]:
        caller.close()
    waiting(2)
    (tmp_path / "go").touch()
    assert blocker.getresponse().status == callers[0].getresponse().status == 200
    assert [n for n in roomy.post(path, {"ask": "seen"}).json if n.startswith(path)] == [f"{path}0"]


@pytest.fixture(scope="module")
def roomy(cluster):
    with cluster.serving(model("roomy", route="/roomy", timeout_s=120)):
        eventually(lambda: cluster.get("/roomy/ping").status == 200)
        yield cluster


@pytest.mark.long
def test_a_minute_long_prediction_completes_while_health_checks_answer(roomy):
    before = pid(roomy, "roomy")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(roomy.invoke, "roomy", {"sleep": 61})
        while not wait([slow], timeout=1).done:
            assert roomy.get("/roomy/ping").status == 200
    assert (slow.result().status, pid(roomy, "roomy")) == (200, before)


def test_callers_waiting_for_a_load_that_fails_get_the_reason(cluster, tmp_path):
    cluster.deploy(
        model(
            "doomed",
            timeout_s=170,
            env={"LOAD_GATE": str(tmp_path / "go"), "FAIL_LOAD": "no_weights"},
        )
    )
    del cluster.applications["doomed"]
    cluster.until("doomed", "loading", contract="sagemaker")
    callers = [cluster.open("POST", "/models/doomed/invoke", {}) for _ in range(3)]
    (tmp_path / "go").touch()
    for reply in (caller.getresponse() for caller in callers):
        assert (reply.status, b"no weights" in reply.read()) == (503, True)


def test_replicas_follow_the_load_to_zero_and_back_with_no_failed_request(cluster):
    quick = {
        "min": 0,
        "max": 2,
        "target": 4,
        "window_s": 2,
        "upscale_delay_s": 0,
        "downscale_delay_s": 3,
    }
    with cluster.serving(model("elastic", replicas=quick)):
        cluster.until("elastic", "idle")
        woken = ThreadPoolExecutor(3).map(
            lambda _: cluster.invoke("elastic", {"ask": "pid"}).json, range(3)
        )
        assert len(set(woken)) == 1
        with sustained(cluster, "elastic", callers=1, order={"sleep": 0.3}) as steady:
            with sustained(cluster, "elastic", callers=16, order={"sleep": 0.05}) as burst:
                cluster.until("elastic", "ready", replicas=2)
            cluster.until("elastic", "ready", replicas=1)
        cluster.until("elastic", "idle")
    assert set(steady) == set(burst) == {200}


def test_a_model_at_zero_wakes_as_deployed_after_its_folder_is_edited_and_checked(
    cluster, tmp_path
):
    code = (
        "def model_fn(d): return open(d + '/word').read()\ndef transform_fn(m, b, c, a): return m"
    )
    write(tmp_path, {"inference.py": code, "word": "deployed"})
    quick = {"min": 0, "max": 1, "window_s": 1, "upscale_delay_s": 0, "downscale_delay_s": 1}
    with cluster.serving(model("dormant", tmp_path, replicas=quick)):
        entry = f"{cache.digest(str(tmp_path))}-{cluster.until('dormant', 'idle')['version']}"
        write(tmp_path, {"word": "edited"})
        assert rehost("check", tmp_path).returncode == 0
        assert entry in cache.pins.pinned()
        assert cluster.invoke("dormant", {}).text == "deployed"
    with cluster.serving(model("successor")):
        assert entry not in cache.pins.pinned()
