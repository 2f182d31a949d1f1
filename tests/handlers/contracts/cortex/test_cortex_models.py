"""Live reloading and the two-level cache."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import cortex, eventually, write

CODE = """
    import os, threading, weakref
    class Model:
        def __init__(self, text): self.value = int(text)
    class PythonPredictor:
        def __init__(self, config, python_client):
            self.client, self.lock = python_client, threading.Lock()
            self.alive, self.loads, self.most = weakref.WeakSet(), [], [0, 0]
            if config:
                python_client.get_model(config["first"])
        def load_model(self, model_path):
            model = Model(open(os.path.join(model_path, os.listdir(model_path)[0])).read())
            with self.lock:
                self.alive.add(model)
                self.loads.append(model.value)
                on_disk = len(os.listdir(os.path.dirname(model_path)))
                self.most = [max(self.most[0], len(self.alive)), max(self.most[1], on_disk)]
            return model
        def predict(self, payload):
            if not payload:
                return {"loads": self.loads, "most": self.most}
            return self.client.get_model(*payload).value
"""


@pytest.fixture
def serve(load, tmp_path):
    def serve(models, settings=None, **keys):
        folder = cortex.project(
            tmp_path / "project",
            [cortex.predictor(multi_model_reloading=models, **keys)],
            {"p.py": CODE},
        )
        return load(folder, cortex={"poll_s": 0.05, **(settings or {})})

    return serve


@contextmanager
def traffic(model, payload):
    """Yields the set of answers that a steady caller gets."""
    answers, stop = set(), threading.Event()

    def call():
        while not stop.wait(0.002):
            answers.add(model(payload).text)

    thread = threading.Thread(target=call)
    thread.start()
    try:
        yield answers
    finally:
        stop.set()
        thread.join()


def versions(model):
    return {
        name: each["versions"] for name, each in model(method="GET").json["model_metadata"].items()
    }


@pytest.mark.parametrize(
    "sizes", [{}, {"cache_size": 1, "disk_cache_size": 2}], ids=["mirrored", "cached"]
)
def test_new_changed_broken_and_removed_versions_fail_no_request(serve, tmp_path, caplog, sizes):
    store = write(tmp_path / "store", {"m/1/v": "10"})
    model = serve({"dir": "s3://bucket/all", **sizes}, {"mounts": {"s3://bucket/all": str(store)}})

    def publish(name, text):
        (store / name).mkdir(exist_ok=True)
        (write(tmp_path, {"next": text}) / "next").rename(store / name / "v")

    def reaches(value):
        eventually(lambda: model(["m"]).json == value, 20)

    reaches(10)
    with traffic(model, ["m"]) as answers:
        publish("m/2", "20")
        reaches(20)
        publish("m/2", "21")
        reaches(21)
        publish("m/2", "broken")
        eventually(lambda: "version 2 cannot be loaded" in caplog.text, 20)
        assert model(["m"]).json == 21
        publish("m/10", "broken too")
        eventually(lambda: "version 10 cannot be loaded" in caplog.text, 20)
        assert model(["m"]).json == 21
        shutil.rmtree(store / "m/10")
        shutil.rmtree(store / "m/2")
        reaches(10)
    assert answers <= {"10", "20", "21"}
    assert versions(model) == {"m": ["1"]}
    assert [model(payload).status for payload in (["m", 1], ["m", "2"], ["other"], [None])] == [
        200,
        404,
        404,
        400,
    ]
    assert not sizes or model([]).json["most"] == [1, 2]


def test_an_older_version_does_not_stand_in_for_a_broken_one_at_the_start(serve, tmp_path):
    store = write(tmp_path / "store", {"1/v": "10", "2/v": "broken"})
    model = serve({"path": str(store)})
    assert model([None, "1"]).json == 10
    latest = model([None])
    assert (latest.status, "version 2 cannot be loaded" in latest.text) == (500, True)


def test_two_hundred_models_through_a_cache_of_ten(serve, tmp_path):
    store = write(tmp_path / "store", {f"m{n}/v": str(n) for n in range(200)})
    model = serve(
        {"dir": str(store), "cache_size": 10, "disk_cache_size": 20},
        {"poll_s": 5},
        config={"first": "m0"},
    )
    order = random.Random(0).sample(range(200), 200) * 2
    assert list(ThreadPoolExecutor(16).map(lambda n: model([f"m{n}"]).json, order)) == order
    assert model([]).json["most"] == [10, 20]


def test_a_version_loads_once_however_many_callers_wait(serve, s3):
    s3.put_object(Bucket="models", Key="cortex/a/3/v", Body=b"7")
    model = serve(
        {
            "paths": [{"name": "a", "path": "s3://models/cortex/a/"}],
            "cache_size": 1,
            "disk_cache_size": 1,
        }
    )
    assert set(ThreadPoolExecutor(16).map(lambda _: model(["a"]).json, range(16))) == {7}
    assert model([]).json["loads"] == [7]
    s3.put_object(Bucket="models", Key="cortex/a/4/v", Body=b"8")
    eventually(lambda: model(["a"]).json == 8, 20)


def test_a_half_uploaded_saved_model_is_not_taken_up(load, tmp_path):
    cortex.saved_model(tmp_path / "m/1")
    whole = cortex.saved_model(tmp_path / "next", 3.0)
    code = "class TensorFlowPredictor:\n  def __init__(self, config, tensorflow_client): self.c = tensorflow_client\n  def predict(self): return self.c.predict({'x': 1})['y']"
    model = load(
        cortex.project(
            tmp_path, [cortex.predictor(type="tensorflow", models={"path": "m"})], {"p.py": code}
        ),
        cortex={"poll_s": 3600},
    )
    listing = model.handler._predictor.client._versions

    def after_polls(count):
        for _ in range(count):
            listing.refresh()
        return model("1").json

    shutil.copytree(whole, tmp_path / "m/2", ignore=shutil.ignore_patterns("*.data-*"))
    assert after_polls(3) == [2]
    shutil.copytree(whole, tmp_path / "m/2", dirs_exist_ok=True)
    assert (after_polls(1), after_polls(1)) == ([2], [3])


def test_a_staging_folder_does_not_hide_the_versions(serve, tmp_path):
    folder = write(tmp_path / "m", {"1/w": "1", "2/w": "2"})
    model = serve({"paths": [{"name": "m", "path": str(folder)}]})
    write(folder, {"4.tmp/w": "4", "3/w": "3"})
    eventually(lambda: versions(model) == {"m": ["1", "2", "3"]}, 10)
    assert model(["m"]).json == 3


def test_a_predictors_own_threads_leave_the_cache_free(load, tmp_path):
    write(tmp_path / "models", {f"{n}/w": str(n) for n in range(3)})
    code = """
        from concurrent.futures import ThreadPoolExecutor
        class PythonPredictor:
            def __init__(self, config, python_client): self.client, self.pool = python_client, ThreadPoolExecutor(3)
            def load_model(self, model_path): return open(model_path + "/w").read()
            def predict(self, payload): return [*self.pool.map(self.client.get_model, payload), self.client.get_model("0")]
    """
    models = {"dir": str(tmp_path / "models"), "cache_size": 1, "disk_cache_size": 1}
    model = load(
        cortex.project(
            tmp_path / "p", [cortex.predictor(multi_model_reloading=models)], {"p.py": code}
        )
    )
    assert [model(["2", "1", "0"]).json for _ in range(3)] == [["2", "1", "0", "0"]] * 3
