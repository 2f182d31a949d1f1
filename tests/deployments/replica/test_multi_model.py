import os
import random
from pathlib import Path

import psutil
import pytest
from rehost.deployments.replica import load_slots
from support import eventually, is_alive, tar, write
from support.cluster import PUPPET
from support.local import request
from support.workers import spawned_collection

TARGET = "x-amzn-sagemaker-target-model"
SCRIPT = """
import json, os, time
def model_fn(folder):
    with open(os.environ["LOADS"], "a") as loads:
        print(name := open(folder + "/name").read(), file=loads)
    while name == "slow" and not os.path.exists(os.environ["LOADS"] + ".go"): time.sleep(0.01)
    return name, bytearray(os.urandom(1 << 20) * int(os.environ.get("MB", 0)))
def transform_fn(model, body, kind, accept):
    order = json.loads(body)
    time.sleep(order.get("sleep", 0))
    if order.get("crash"): os._exit(1)
    return json.dumps([model[0], order.get("n"), os.getpid(), os.getppid()])
"""


@pytest.fixture
def shop(tmp_path):
    """Archives without code, and the settings that give them all one script."""
    for name in ("a", "b", "c", "d", "slow", "é"):
        tar(tmp_path / f"models/{name}.tar.gz", {"name": name})
    script = write(tmp_path / "code", {"inference.py": SCRIPT})

    def shop(env=None, **args):
        env = {"LOADS": str(tmp_path / "loads"), **(env or {})}
        return spawned_collection(tmp_path / "models", script=str(script), env=env, **args)

    shop.loads = lambda: (tmp_path / "loads").read_text().split()
    return shop


def to(name, **order):
    return request(order, headers={TARGET: f"{name}.tar.gz".encode().decode("latin-1")})


def test_each_loads_once_in_a_worker_of_its_own_from_one_parent(shop):
    with shop() as models:
        answers = [each.json for each in models.together([to(name) for name in "abé" * 5])]
    assert [each[0] for each in answers] == list("abé" * 5)
    assert sorted(shop.loads()) == ["a", "b", "é"]
    assert (len({each[2] for each in answers}), len({each[3] for each in answers})) == (3, 1)


def test_the_least_recently_used_leaves(shop):
    with shop(multi_model={"max_loaded": 2}) as models:
        pids = [models.together([to(name)])[0].json[2] for name in "abac"]
        assert models.description["multiModel"] == {"loaded": ["a.tar.gz", "c.tar.gz"], "loads": 3}
        assert not psutil.pid_exists(pids[1])
        parent = psutil.Process(pids[0]).parent()
    eventually(lambda: not is_alive(parent))


def test_memory_mb_bounds_what_is_loaded(shop):
    with shop(env={"MB": "100"}, memory_mb=390) as models:
        assert [models.together([to(name)])[0].json[0] for name in "abcd"] == list("abcd")
        found = models.description
    assert found["multiModel"]["loaded"] in (
        ["b.tar.gz", "c.tar.gz", "d.tar.gz"],
        ["c.tar.gz", "d.tar.gz"],
    )
    assert found["memoryMb"] < 390


@pytest.mark.parametrize("most", [1, 2])
def test_with_too_little_room_every_caller_still_gets_its_own_answer(shop, most):
    chance = random.Random(most)
    with shop(multi_model={"max_loaded": most}) as models:
        for _ in range(4):
            asked = [(chance.choice("abcd"), number) for number in range(20)]
            answers = models.together(
                [to(name, n=n, sleep=chance.random() / 100) for name, n in asked]
            )
            assert [tuple(each.json[:2]) for each in answers] == asked
            found = models.description
            assert (len(found["multiModel"]["loaded"]) <= most, found["requests"]) == (True, 0)


def test_a_broken_archive_fails_alone_and_a_new_one_needs_no_deploy(shop, tmp_path):
    write(tmp_path / "models", {"torn.tar.gz": (tmp_path / "models/a.tar.gz").read_bytes()[:40]})
    tar(tmp_path / "models/empty.tar.gz", {"other": ""})
    with shop() as models:
        answers = models.together([to("torn"), to("empty"), to("new"), to("b", crash=1), to("a")])
        assert [each.status for each in answers] == [500, 500, 404, 502, 200]
        assert "'empty.tar.gz' failed to load" in answers[1].text
        for name in ("new", "torn"):
            tar(tmp_path / f"models/{name}.tar.gz", {"name": name})
        assert [a.json[0] for a in models.together([to("new"), to("torn"), to("b")])] == [
            "new",
            "torn",
            "b",
        ]


def test_a_target_cannot_leave_the_source(shop, tmp_path):
    outside = tar(tmp_path / "outside.tar.gz", {"name": "outside"})
    (tmp_path / "models/link.tar.gz").symlink_to(outside)
    with shop() as models:
        names = ["../outside", "x/../../outside", "link", str(tmp_path / "outside"), "a\0", "/a"]
        assert [each.status for each in models.together(list(map(to, names)))] == [
            400,
            400,
            404,
            404,
            400,
            200,
        ]
        assert "Give as TargetModel" in models({}).text
    assert shop.loads() == ["a"]


def test_a_slow_load_goes_on_after_its_caller_is_told_so(shop, tmp_path):
    with shop(timeout_s=3) as models:
        eventually(lambda: models.together([to("a")])[0].status == 200)
        slow, other = models.together([to("slow"), to("a")])
        assert (slow.status, "ModelNotReady" in slow.text, other.status) == (503, True, 200)
        (tmp_path / "loads.go").touch()
        assert models.together([to("slow")])[0].json[0] == "slow"
    assert shop.loads() == ["a", "slow"]


def test_archives_on_s3_with_their_own_code(s3, tmp_path):
    packed = tar(
        tmp_path / "a.tar.gz", {"code/inference.py": Path(PUPPET, "code/inference.py").read_text()}
    )
    for key in ("many/deep/a.tar.gz", "many-more/b.tar.gz"):
        s3.upload_file(str(packed), "models", key)
    with spawned_collection("s3://models/many") as models:
        found, beside, folder = models.together(
            [
                to("deep/a", ask="SAGEMAKER_MULTI_MODEL"),
                to("-more/b"),
                request({}, headers={TARGET: "deep"}),
            ]
        )
    assert (found.json, beside.status, folder.status) == ("true", 404, 404)
    assert "SAGEMAKER_MULTI_MODEL" not in os.environ


@pytest.mark.parametrize("most", [2, 8])
def test_archives_that_hang_while_loading_hold_up_no_other(shop, tmp_path, monkeypatch, most):
    monkeypatch.setattr(load_slots, "STALLED_AFTER_S", 0.3)
    names = [f"slow{number}" for number in range(4)]
    for name in names:
        tar(tmp_path / f"models/{name}.tar.gz", {"name": "slow"})
    with shop(multi_model={"max_loaded": most}) as models:
        hung = [models.send({}, headers={TARGET: f"{name}.tar.gz"}) for name in names]
        eventually(lambda: (tmp_path / "loads").exists() and len(shop.loads()) == 4, 30)
        assert [models.together([to(name)])[0].json[0] for name in "aba"] == list("aba")
        assert models.description["multiModel"] == {"loaded": ["b.tar.gz", "a.tar.gz"], "loads": 2}
        (tmp_path / "loads.go").touch()
        assert [each.result(60).json[0] for each in hung] == ["slow"] * 4
        assert len(models.description["multiModel"]["loaded"]) == min(most, 6)
