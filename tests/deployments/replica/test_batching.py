"""The real `@serve.batch` in front of real workers. No Ray cluster is started."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
from ray import serve
from rehost.deployments.telemetry.outcomes import Observer
from support import eventually, orders, write
from support.local import request

SIZES = """
    import os, time
    def model_fn(d): pass
    def predict_batch_fn(items, model):
        time.sleep(max(map(float, items)))
        return [[os.getpid(), len(items)]] * len(items)
"""


class Formed(Observer):
    def __init__(self):
        self.sizes = []

    def batch(self, size):
        self.sizes.append(size)


@pytest.fixture
def formed():
    return Formed()


@pytest.fixture
def batched(spawn, formed, monkeypatch):
    # The decorator reads this one setting of its replica, to warn if it is too low.
    context = SimpleNamespace(_deployment_config=SimpleNamespace(max_ongoing_requests=1000))
    monkeypatch.setattr(serve, "get_replica_context", lambda: context)
    return partial(spawn, observer=formed, batcher=serve.batch)


def hold(model, folder, **order):
    """Sends a request that keeps its worker busy until `folder`/go exists."""
    future = model.send({"touch": str(folder / "began"), "gate": str(folder / "go"), **order})
    eventually((folder / "began").exists)
    return future


def test_each_batch_goes_whole_to_one_worker(batched, formed, tmp_path):
    model = batched(write(tmp_path, {"inference.py": SIZES}), workers=2, batch={"max_size": 8})
    answers = [each.json for each in model.together([request("0") for _ in range(6)])]
    assert (formed.sizes, answers) == ([6], [[answers[0][0], 6]] * 6)


def test_a_batch_is_waited_for_until_it_is_full(batched, formed, tmp_path):
    batch = {"max_size": 3, "max_wait_ms": 600_000}
    model = batched(write(tmp_path, {"inference.py": SIZES}), batch=batch)
    sent = []
    for count in (1, 2):
        sent.append(model.send("0"))
        model.until(requests=count)
    assert [each.result(60).json[1] for each in [*sent, model.send("0")]] == [3, 3, 3]


def test_batches_shrink_to_what_fits_in_the_timeout(batched, formed, tmp_path):
    model = batched(write(tmp_path, {"inference.py": SIZES}), timeout_s=60)
    # One request took a sixth of the timeout, and a batch is sized for a third.
    model.running.queue._pace.answered = partial(
        lambda answered, seconds, size: answered(10 * size, size),
        model.running.queue._pace.answered,
    )
    model("0")
    assert {each.status for each in model.together([request("0") for _ in range(4)])} == {200}
    assert formed.sizes == [1, 2, 2]


def test_a_caller_who_leaves_is_left_out_of_the_batch(batched, formed, tmp_path):
    model = batched(orders.batched(tmp_path / "m"))
    first, callers = hold(model, tmp_path), [model.send({"n": n}) for n in range(4)]
    model.until(requests=5)
    for caller in callers[:3]:
        caller.cancel()
    model.until(requests=2)
    (tmp_path / "go").touch()
    assert (first.result(60).status, callers[3].result(60).json["seen"]) == (200, [None, 3])


def test_a_crash_fails_only_what_had_begun(batched, tmp_path):
    model = batched(orders.batched(tmp_path / "m"), batch={"max_size": 4})
    culprit, queued = hold(model, tmp_path, exit=1), [model.send({"n": n}) for n in range(14)]
    model.until(requests=15)
    (tmp_path / "go").touch()
    assert culprit.result(60).status == 502
    assert [each.result(60).json["seen"] for each in queued][-1] == list(range(14))


def test_under_random_errors_and_departures_each_caller_gets_its_own_answer(
    batched, formed, tmp_path
):
    batch, chance, sent = {"max_size": 5, "retry": True}, random.Random(0), []
    model = batched(orders.batched(tmp_path / "m"), workers=2, batch=batch, max_queue=1000)
    for n in range(300):
        order = {"n": n} | ({"raise": f"only {n};"} if chance.random() < 0.08 else {})
        sent.append((order, model.send(order)))
        if chance.random() < 0.1:
            sent.pop()[1].cancel()
        elif chance.random() < 0.1:
            sent[-1][1].result(60)
    for order, future in sent:
        answer = future.result(60)
        if "raise" in order:
            assert (answer.status, order["raise"] in answer.text) == (500, True)
        else:
            assert answer.json["n"] == order["n"]
    model.until(requests=0)
    assert (max(formed.sizes) <= 5, model.running.queue._batching._tasks) == (True, {})
