"""Each update happens while callers keep calling, by both ways in."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import eventually, tar, wheels, write
from support.cluster import PUPPET, model
from support.traffic import sustained

pytestmark = pytest.mark.ray

SCRIPT = Path(PUPPET, "code/inference.py").read_text()


@contextmanager
def called(cluster, name):
    """Yields a function that waits for further answers on both ways."""
    eventually(lambda: cluster.get(f"/{name}/ping").status == 200)
    with sustained(cluster, name, 2) as routed, sustained(cluster, f"/{name}", 2) as direct:

        def still_answers():
            before = routed[200], direct[200]
            eventually(lambda: routed[200] > before[0] + 20 and direct[200] > before[1] + 20, 30)

        yield still_answers
    assert set(routed) == set(direct) == {200}


@pytest.fixture
def slow_server(tmp_path):
    """Serves `tmp_path`, but holds every download until `go` is set."""

    class Held(SimpleHTTPRequestHandler):
        def do_GET(self):
            server.asked.set()
            server.go.wait()
            super().do_GET()

        def end_headers(self):
            self.send_header("ETag", '"1"')
            super().end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Held, directory=tmp_path))
    server.asked, server.go = threading.Event(), threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever).start()
    yield server
    server.go.set()
    server.shutdown()


def version(cluster, name):
    return cluster.invoke(name, {"ask": "VERSION"}).json


@pytest.mark.parametrize("slow", ["download", pytest.param("environment", marks=pytest.mark.long)])
def test_a_slow_update_holds_up_nobody(cluster, tmp_path, slow_server, slow):
    if slow == "download":
        tar(tmp_path / "models/new.tar.gz", {"inference.py": SCRIPT})
        new = model(slow, "s3://models/new.tar.gz", f"/{slow}", env={"VERSION": "2"})
        new["runtime_env"] = {"env_vars": {"AWS_ENDPOINT_URL_S3": slow_server.url}}
    else:
        wheels.wheel(tmp_path, "tardy", "1.0")
        env = {"VERSION": "2", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": slow_server.url}
        new = model(slow, route=f"/{slow}", env=env, requirements=["tardy"])
    with (
        cluster.serving(model(slow, route=f"/{slow}", env={"VERSION": "1"})),
        called(cluster, slow) as still_answers,
    ):
        cluster.deploy(new)
        assert slow_server.asked.wait(120)
        cluster.until(slow, "ready", update="in progress")
        still_answers()
        assert version(cluster, slow) == "1"
        slow_server.go.set()
        eventually(lambda: version(cluster, slow) == "2" and "update" not in cluster.model(slow))


def test_after_a_broken_update_the_old_version_serves_on_and_survives_a_lost_replica(cluster):
    def replicas():
        return set(cluster.process.all_titled("ServeReplica:updated:"))

    with cluster.serving(model("updated", route="/updated", env={"VERSION": "1"})):
        with called(cluster, "updated") as still_answers:
            before = replicas()
            cluster.deploy(model("updated", route="/updated", sorce="x"))
            eventually(lambda: "sorce" in (cluster.model("updated")["lastError"] or ""))
            cluster.until("updated", "ready", update="failed")
            eventually(lambda: not before & replicas())  # Control has run it anew.
            still_answers()
        assert "update failed" in cluster.rehost("status").stdout
        (replica,) = eventually(lambda: only(replicas()))
        replica.kill()
        eventually(lambda: cluster.invoke("updated", {"ask": "VERSION"}).body == b'"1"')


def test_a_replica_lost_while_the_old_version_drains_is_waited_for(cluster, tmp_path):
    """Serve says that the deploy has failed, and starts another all the same."""
    began, done, gate = (tmp_path / name for name in ("began", "done", "gate"))
    gate.touch()
    with cluster.serving(model("twice", env={"VERSION": "1"})), ThreadPoolExecutor() as pool:
        try:
            long = pool.submit(cluster.invoke, "twice", {"touch": str(began), "gate": str(done)})
            eventually(began.exists)
            (old,) = cluster.process.all_titled("ServeReplica:twice:")
            cluster.deploy(model("twice", env={"VERSION": "2", "LOAD_GATE": str(gate)}))
            eventually(lambda: len(cluster.process.all_titled("ServeReplica:twice:")) == 2)
            eventually(lambda: cluster.model("twice").get("requests") == 0)
            assert version(cluster, "twice") == "2"
            gate.unlink()
            (new,) = set(cluster.process.all_titled("ServeReplica:twice:")) - {old}
            new.kill()
            assert cluster.until("twice", "loading", "failed")["status"] == "loading"
            waiting = pool.submit(version, cluster, "twice")
        finally:
            gate.touch()
            done.touch()
        assert (waiting.result(), long.result().status) == ("2", 200)


def only(processes):
    return len(processes) == 1 and processes


def test_reload_rolls_out_a_changed_source_and_keeps_the_old_if_that_is_broken(cluster, tmp_path):
    def save(extra):
        write(tmp_path, {"inference.py": SCRIPT + extra})

    save("os.environ['VERSION'] = '1'")
    neighbour = cluster.invoke("puppet", {"ask": "pid"}).json
    with cluster.serving(model("edited", tmp_path, "/edited")), called(cluster, "edited"):
        save("raise OSError('half saved')")
        result = cluster.rehost("reload", "edited")
        assert (result.returncode, "half saved" in result.stdout) == (1, True), result
        assert version(cluster, "edited") == "1"
        save("os.environ['VERSION'] = '2'")
        result = cluster.rehost("reload", "edited")
        assert (result.returncode, version(cluster, "edited")) == (0, "2"), result
        assert f"version {cluster.model('edited')['version'][:8]}." in result.stdout
    assert cluster.invoke("puppet", {"ask": "pid"}).json == neighbour


def test_a_load_that_kills_its_replica_is_explained(cluster, tmp_path):
    """This rests on the wording of Ray's message."""
    cluster.deploy(model("struck", env={"LOAD_GATE": str(tmp_path / "never")}))
    del cluster.applications["struck"]

    def failed():
        for replica in cluster.process.all_titled("ServeReplica:struck:"):
            if replica.children():
                replica.kill()
        return (found := cluster.model("struck")).get("status") == "failed" and found

    assert "died while loading" in eventually(failed, 240)["lastError"]
