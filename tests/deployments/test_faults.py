"""Each fault happens while other callers keep calling."""

from concurrent.futures import ThreadPoolExecutor, as_completed, wait

import pytest
from support import eventually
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


def test_an_update_loses_no_request_and_a_broken_one_leaves_the_old_serving(cluster):
    def version():
        return cluster.invoke("updated", {"ask": "VERSION"}).json

    with (
        cluster.serving(model("updated", env={"VERSION": 1})),
        sustained(cluster, "updated") as statuses,
    ):
        cluster.deploy(model("updated", env={"VERSION": 2}))
        eventually(lambda: version() == "2" and cluster.model("updated")["replicas"] == 1)
        for broken, message in [
            ({"env": {"FAIL_LOAD": "bad_weights"}}, "bad weights"),
            ({"sorce": "x"}, "sorce"),
        ]:
            cluster.deploy(model("updated", **broken))
            eventually(lambda m=message: m in (cluster.model("updated")["lastError"] or ""))
            assert version() == "2"
    assert set(statuses) == {200}


def test_a_crash_hangs_no_caller_and_the_model_returns(frail):
    before = eventually(lambda: pid(frail, "frail"))
    with sustained(frail, "frail") as statuses:
        assert frail.invoke("frail", {"crash": True}).status == 502
        after = eventually(lambda: pid(frail, "frail"))
        answered = statuses[200]
        eventually(lambda: statuses[200] > answered + 20)
    assert before != after == pid(frail, "frail")
    assert set(statuses) <= {200, 502, 503, 504}


@pytest.mark.parametrize(
    ("order", "status"),
    [
        ({"sleep": 3600}, 504),
        ({"raise": "CUDA error: an illegal memory access was encountered"}, 500),
    ],
)
def test_a_hang_or_a_lasting_cuda_fault_replaces_the_replica(frail, order, status):
    before = eventually(lambda: pid(frail, "frail"))
    with sustained(frail, "frail") as statuses:
        assert frail.invoke("frail", order).status == status
        eventually(lambda: pid(frail, "frail") not in (None, before))
    assert set(statuses) <= {200, 502, 503, 504}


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
