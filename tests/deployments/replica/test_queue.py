"""The queue and its deadlines, over real workers and without Ray."""

import asyncio
import random
import signal

import psutil
import pytest
from rehost.deployments.replica import pool, worker
from support import eventually, orders, write
from support.local import request

EVERY_KIND = pytest.mark.parametrize("kind", [orders.plain, orders.batched])


def begun(model, folder, **order):
    """Sends a request, and returns once it has begun. It goes on when `folder`/go exists."""
    marker = folder / f"began-{random.random()}"
    future = model.send({"touch": str(marker), "gate": str(folder / "go"), **order})
    eventually(marker.exists)
    return future


def with_workers(model):
    return sum(each["requests"] for each in model.description["workerProcesses"])


@EVERY_KIND
@pytest.mark.parametrize(
    ("order", "status", "cause"),
    [
        ({"exit": 3}, 502, "exited with status 3"),
        ({"signal": signal.SIGSEGV}, 502, "Segmentation fault"),
        ({"signal": signal.SIGKILL}, 502, "out of memory"),
        ({"sleep": 3600}, 504, "made no progress for timeout_s"),
        ({"spin": True}, 504, "made no progress for timeout_s"),
        ({"signal": signal.SIGSTOP}, 504, "made no progress for timeout_s"),
    ],
    ids=["exit", "segfault", "kill", "hang", "spin", "frozen"],
)
def test_a_fault_fails_only_what_had_begun(spawn, tmp_path, kind, order, status, cause):
    model = spawn(kind(tmp_path / "m"), timeout_s=2)
    before = model({}).json["pid"]
    culprit = begun(model, tmp_path, **order)
    queued = [model.send({"n": n}) for n in range(28)]
    model.until(requests=29)
    (tmp_path / "go").touch()
    assert culprit.result().status == status
    answers = [each.result().json for each in queued]
    assert [each["n"] for each in answers] == answers[-1]["seen"] == list(range(28))
    assert before not in {each["pid"] for each in answers}
    assert cause in model.until(workerRestarts=1, workers=1)["lastError"]


@pytest.mark.parametrize("order", [{"exit": 3}, {"sleep": 3600}])
def test_an_answer_is_out_before_the_next_request_begins(spawn, tmp_path, order):
    model = spawn(orders.plain(tmp_path / "m"))
    model({})  # It is quick, so the next are sent ahead.
    *before, _ = [model.send(each) for each in [{"n": 0}, {"n": 1}, {"n": 2}, order]]
    assert [each.result(30).json["n"] for each in before] == [0, 1, 2]


@pytest.mark.parametrize("stops_reading", [worker.Worker.stop, worker.Worker.give_up])
def test_what_a_worker_wrote_before_it_ended_counts(spawn, tmp_path, stops_reading):
    """Otherwise both requests would run again. `stop` stands for any write that fails."""
    model, log = spawn(orders.plain(tmp_path / "m")), tmp_path / "log"
    model.together([request({})] * 40)  # It is quick, so the second is sent ahead.
    (only,) = model.running.pool.ready.values()

    async def miss_its_end():
        while len(only.requests) < 2:
            await asyncio.sleep(0)
        (tmp_path / "go").touch()
        eventually(lambda: psutil.Process(only.process.pid).num_threads() == 1)
        stops_reading(only)

    missed = model.run(miss_its_end())
    first = {"n": 0, "log": str(log), "gate": str(tmp_path / "go")}
    answers = model.together([request(first), request({"n": 1, "log": str(log), "exit": 3})])
    missed.result(60)
    assert [each.status for each in answers] == [200, 502]
    assert (model({}).status, log.read_text()) == (200, "0 1 ")


@EVERY_KIND
@pytest.mark.parametrize(("code", "status"), [(None, 0), (7, 7), ("a message", 1)])
def test_a_child_that_the_script_forks_exits_and_serves_nothing(
    spawn, tmp_path, kind, code, status
):
    model, log = spawn(kind(tmp_path / "m"), timeout_s=10), tmp_path / "log"
    model.together([request({})] * 40)
    behind = [request({"n": n, "log": str(log)}) for n in range(8)]
    forked, *rest = model.together([request({"fork": code, "sleep": 0.02}), *behind])
    assert forked.json == {"status": status}
    assert [each.json["n"] for each in rest] == [*map(int, log.read_text().split())] == [*range(8)]


def test_no_request_waits_beside_a_free_thread(spawn, tmp_path):
    model = spawn(orders.threaded(tmp_path / "m"), workers=2, timeout_s=600)
    model.together([request({})] * 80)
    eventually(lambda: with_workers(model) == 0)
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    held = [begun(model, folders[n % 2]) for n in range(4)]  # The workers take them in turn.
    (folders[0] / "go").touch()
    assert held[0].result(60).json["pid"] == held[2].result(60).json["pid"]
    eventually(lambda: with_workers(model) == 2)
    # Each goes on only once the other has begun.
    a, b = str(tmp_path / "began-a"), str(tmp_path / "began-b")
    answers = model.together([request({"touch": a, "gate": b}), request({"touch": b, "gate": a})])
    assert [each.status for each in answers] == [200, 200]
    (folders[1] / "go").touch()


@pytest.mark.parametrize(
    "order",
    [{"sleep": 3600}, {"spin": True}, {"signal": signal.SIGSTOP}],
    ids=["hang", "spin", "frozen"],
)
def test_no_request_stays_behind_a_stuck_one_while_another_worker_is_free(spawn, tmp_path, order):
    model = spawn(orders.plain(tmp_path / "m"), workers=2, timeout_s=600)
    model.together([request({})] * 20)  # Both are quick, so the next are sent ahead.
    held = [begun(model, tmp_path, **order), begun(model, tmp_path)]
    behind = [model.send({"n": n}) for n in range(20)]
    eventually(lambda: all(w["requests"] > 1 for w in model.description["workerProcesses"]))
    (tmp_path / "go").touch()
    answers = [each.result(60).json for each in behind]
    assert [each["n"] for each in answers] == list(range(20))
    assert {each["pid"] for each in answers} == {held[1].result().json["pid"]}
    assert not held[0].done()


@pytest.mark.parametrize(
    ("kind", "workers"), [(orders.plain, 1), (orders.plain, 3), (orders.threaded, 2)]
)
def test_a_request_that_is_taken_back_runs_once(spawn, tmp_path, monkeypatch, kind, workers):
    monkeypatch.setattr(worker, "TAKEN_BACK_AFTER_S", 0)
    monkeypatch.setattr(pool, "TICK_S", 0.002)
    model = spawn(kind(tmp_path / "m"), workers=workers, max_queue=1000)
    chance, log, taken = random.Random(0), tmp_path / "log", []
    put_back = model.running.queue.on_taken_back
    monkeypatch.setattr(
        model.running.queue, "on_taken_back", lambda calls: (taken.extend(calls), put_back(calls))
    )
    sent = {
        n: model.send({"n": n, "log": str(log), "sleep": chance.choice([0, 0, 0, 0.003])})
        for n in range(900)
    }
    for n in chance.sample(range(900), 50):
        sent.pop(n).cancel()
    assert [each.result(120).json["n"] for each in sent.values()] == list(sent)
    ran = log.read_text().split()
    assert (len(ran), bool(taken)) == (len(set(ran)), True)
    eventually(lambda: with_workers(model) == 0)
    assert model.description["workerRestarts"] == 0


def test_requests_wait_past_their_timeout_for_a_successor_that_is_slow_to_load(spawn, tmp_path):
    model = spawn(
        orders.plain(tmp_path / "m"), timeout_s=0.5, env={"HOLD_IF": str(tmp_path / "hold")}
    )
    (tmp_path / "hold").touch()
    assert model({"exit": 1}).status == 502
    waiting = model.send({"n": 1})
    with pytest.raises(TimeoutError):
        waiting.result(1.5)
    (tmp_path / "hold").unlink()
    assert waiting.result().json["n"] == 1


@pytest.mark.parametrize("kind", orders.KINDS)
def test_a_backlog_is_refused_rather_than_begun_too_late_and_replaces_nothing(
    spawn, tmp_path, kind
):
    code, workers = orders.KINDS[kind]
    model = spawn(code(tmp_path), timeout_s=3, workers=workers)
    for _ in range(3):
        model({"sleep": 0.4})
    answers = model.together([request({"n": n, "sleep": 0.4}) for n in range(40)])
    refused = {n for n, answer in enumerate(answers) if answer.status != 200}
    assert (0 in refused, 39 in refused) == (False, True)
    assert "overloaded" in next(answer.text for answer in answers if answer.status == 503)
    wasted = refused & set(eventually(lambda: model({}).json.get("seen")))
    assert len(wasted) <= 3  # A batch may be under way as the time runs out.
    assert model.description["workerRestarts"] == 0


def test_a_bad_item_in_a_slow_batch_fails_alone(spawn, tmp_path):
    code = """
        import time
        def model_fn(d): pass
        def predict_batch_fn(items, model):
            time.sleep(0.3)
            return [int(100 // int(item)) for item in items]
    """
    model = spawn(write(tmp_path, {"inference.py": code}), timeout_s=2, batch={"retry": True})
    numbers = [*range(1, 20), 0, *range(20, 32)]
    answers = model.together([request(str(n)) for n in numbers])
    assert [a.json if a.status == 200 else a.status for a in answers] == [
        100 // n if n else 500 for n in numbers
    ]
    assert model.description["workerRestarts"] == 0


@pytest.mark.parametrize("kind", orders.KINDS)
def test_streams_longer_than_the_timeout_fail_no_neighbour(spawn, tmp_path, kind):
    code, workers = orders.KINDS[kind]
    model = spawn(code(tmp_path), timeout_s=1, workers=workers)
    long = {"stream": {"count": 12, "pause": 0.25}}
    answers = model.together([request(each) for each in (long, long, {"n": 1}, {"n": 2})])
    assert [(each.text, each.broken) for each in answers[:2]] == [("x" * 12, None)] * 2
    assert [each.json["n"] for each in answers[2:]] == [1, 2]
    assert model.description["workerRestarts"] == 0


@pytest.mark.parametrize(
    ("order", "status"), [({"sleep": 3600}, 504), ({"sleep_after": 3600}, 200)]
)
def test_a_hang_on_one_thread_or_after_the_response_is_seen(spawn, tmp_path, order, status):
    model = spawn(orders.threaded(tmp_path), timeout_s=1)
    before = model({}).json["pid"]
    assert model(order).status == status
    eventually(lambda: (answer := model({})).status == 200 and answer.json["pid"] != before)


@EVERY_KIND
def test_callers_who_left_cost_nothing_and_the_rest_are_refused_past_max_queue(
    spawn, tmp_path, kind
):
    model = spawn(kind(tmp_path / "m"), max_queue=4)
    model({})
    first = begun(model, tmp_path)
    callers = [model.send({"n": n}) for n in range(4)]
    assert (model({}).status, "max_queue (4)" in model({}).text) == (503, True)
    for caller in callers[:3]:
        caller.cancel()
    model.until(requests=2)
    (tmp_path / "go").touch()
    assert (first.result().status, callers[3].result().json["seen"]) == (200, [None, None, 3])


def test_a_stream_outlives_the_timeout_stops_with_its_caller_and_breaks_with_its_worker(
    spawn, tmp_path
):
    code = """
        import itertools, os, time
        def model_fn(d): pass
        def transform_fn(model, body, kind, accept):
            for n in range(8) if body == "long" else itertools.count():
                time.sleep(0.25)
                yield str(n)
                if body == "crash": os._exit(1)
                if body.startswith("/"): open(body, "w").close()
    """
    model = spawn(write(tmp_path / "m", {"inference.py": code}), timeout_s=1)
    endless = model.send(str(tmp_path / "began"))
    eventually((tmp_path / "began").exists)
    endless.cancel()
    eventually(lambda: model.description["workerProcesses"][0]["requests"] == 0)
    assert (model("long").text, model.description["workerRestarts"]) == ("01234567", 0)
    crashed = model("crash")
    assert (crashed.text, "exited with status 1" in crashed.broken) == ("0", True)


def test_an_exception_that_cannot_be_printed_fails_alone(spawn, tmp_path):
    code = """
        class Mute(Exception):
            def __str__(self): raise ValueError
        def model_fn(d): pass
        def predict_batch_fn(items, model):
            if 0 in items: raise Mute
            return items
    """
    model = spawn(write(tmp_path, {"inference.py": code}), batch={"retry": True})
    assert [a.status for a in model.together([request(n) for n in "1012"])] == [200, 500, 200, 200]


@pytest.mark.parametrize(
    ("kind", "workers"),
    [(orders.plain, 1), (orders.plain, 3), (orders.batched, 2), (orders.threaded, "auto")],
)
def test_under_random_crashes_each_caller_gets_its_own_answer_or_shared_the_worker(
    spawn, tmp_path, kind, workers
):
    model, chance, sent = (
        spawn(kind(tmp_path / "m"), workers=workers, batch={"retry": True}),
        random.Random(0),
        [],
    )
    for n in range(400):
        order = {"n": n, "sleep": chance.choice([0, 0, 0.002])}
        order |= chance.choices([{}, {"raise": f"only {n};"}, {"exit": 1}], [90, 8, 2])[0]
        sent.append((order, model.send(order)))
        if chance.random() < 0.05:
            sent.pop()[1].cancel()
        elif chance.random() < 0.2:
            sent[-1][1].result()
    for order, future in sent:
        answer = future.result(60)
        if answer.status == 502:
            assert "exit" in order or kind is not orders.plain
        elif "raise" in order:
            assert (answer.status, order["raise"] in answer.text) == (500, True)
        else:
            assert answer.json["n"] == order["n"]
    model.until(requests=0)


def test_a_request_that_had_begun_is_never_refused_as_busy(spawn, tmp_path):
    model = spawn(orders.plain(tmp_path / "m"))
    running, waiting = begun(model, tmp_path), model.send({})
    model.until(requests=2)
    model.loop.call_soon_threadsafe(model.running.queue.on_down)
    assert (running.result(30).status, waiting.result(30).status) == (502, 503)
    (tmp_path / "go").touch()
