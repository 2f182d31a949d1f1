import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from support import eventually, free_port, is_alive, rehost
from support.cluster import PUPPET, Client, Process, config, ingress, model
from support.installs import installed
from support.traffic import sustained


def test_mistakes_are_named_before_ray_starts(tmp_path):
    (tmp_path / "twice.yaml").write_text(
        yaml.safe_dump(config(free_port(), [model("a"), model("a")]))
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, status, message in [
            (("serve", PUPPET, "--port", taken.getsockname()[1]), 2, "Choose another --port"),
            (("serve", tmp_path / "absent.tar.gz"), 1, "does not exist"),
            (("serve", tmp_path / "twice.yaml"), 2, "duplicate"),
            (("status", "--url", f"http://127.0.0.1:{free_port()}"), 2, "Is the server running?"),
        ]:
            result = rehost(*arguments)
            assert (result.returncode, message in result.stdout + result.stderr) == (
                status,
                True,
            ), result


@pytest.mark.ray
def test_a_proxy_that_cannot_start_is_explained(tmp_path):
    hasty, flag = config(free_port(), [ingress()]), "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"
    # The controller must run out of tries before the proxy is up.
    variables = {flag: "0.01", "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.01"}
    hasty["controller_options"]["runtime_env"]["env_vars"] |= variables
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(hasty))
    with Process(["rehost", "serve", "serve.yaml"], tmp_path, tmp_path / "log") as server:
        assert server.popen.wait(240) == 2
    assert f"raise {flag} under" in server.log


@pytest.mark.ray
def test_a_model_that_has_loaded_and_cannot_be_reached_is_mentioned(tmp_path):
    locked = ingress() | {"runtime_env": {"env_vars": {"REHOST_API_KEY": "of-the-ingress"}}}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config(free_port(), [locked, model("a")])))
    with Process(["rehost", "serve", "serve.yaml"], tmp_path, tmp_path / "log") as server:
        eventually(lambda: "a has loaded, but http://" in server.log, 240, lambda: server.log)
    assert "a is ready" not in server.log


@pytest.mark.ray
def test_a_config_served_from_a_git_install_scales_its_ingress_and_drains_on_sigterm(tmp_path):
    port = free_port()
    elastic = {"max": 2, "target": 2, "window_s": 2, "upscale_delay_s": 0}
    models = (
        model("behind"),
        model("direct", route="/direct") | {"runtime_env": {"env_vars": {"OWN": "1"}}},
        model("broken", env={"FAIL_LOAD": "no_weights"}),
    )
    (tmp_path / "serve.yaml").write_text(
        yaml.safe_dump(config(1, [ingress(replicas=elastic), *models]))
    )
    command = [installed(tmp_path, "git") / "rehost", "serve", "serve.yaml", "--port", str(port)]
    client, url = Client(port), f"http://127.0.0.1:{port}"
    with Process(command, tmp_path, tmp_path / "log") as server, ThreadPoolExecutor() as pool:
        news = (
            "behind is ready",
            "direct is ready",
            "broken failed: ",
            f"curl {url}/models/behind/invoke",
        )
        eventually(lambda: all(each in server.log for each in news), 240, lambda: server.log)

        table = rehost("status", "--url", url)
        assert (table.returncode, "no weights" in table.stdout, "not batched" in table.stdout) == (
            1,
            True,
            True,
        )
        states = json.loads(rehost("status", "--url", url, "--json").stdout)["models"]
        assert [each["status"] for each in states] == ["ready", "failed", "ready"]

        # One with a runtime environment of its own is started by Ray, and has it.
        (forks,) = server.all_titled("forking.server")
        (behind,), (direct,) = (server.all_titled(f"Replica:{e}") for e in ("behind", "direct"))
        assert (behind.parent(), direct.parent().name()) == (forks, "raylet")
        assert direct.environ()["OWN"] == "1"
        forked, started = (
            Path(f"/proc/{e.pid}/oom_score_adj").read_text() for e in (behind, direct)
        )
        assert (forked, behind.nice()) == (started, direct.nice())

        with sustained(client, "behind", callers=12, order={"sleep": 0.05}) as statuses:
            eventually(lambda: len(server.all_titled("ServeReplica:ingress")) == 2)
        assert set(statuses) == {200}

        orders = {
            path: {
                "touch": str(tmp_path / f"began-{n}"),
                "gate": str(tmp_path / "go"),
                "sleep": 4 * n + 4,
            }
            for n, path in enumerate(["/models/behind/invoke", "/direct"])
        }
        pending = [pool.submit(client.post, *pair) for pair in orders.items()]
        eventually(lambda: len(list(tmp_path.glob("began-*"))) == 2)
        survivors = pool.submit(server.stop, signal.SIGTERM)
        eventually(lambda: "Finishing the requests" in server.log)
        (tmp_path / "go").touch()
        assert [each.result().json for each in pending] == list(orders.values())
        assert (survivors.result(), server.popen.returncode) == ([], 0)


@pytest.mark.ray
def test_replicas_outlive_the_fork_server_and_ray_starts_the_next(tmp_path):
    client = Client(port := free_port())
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config(port, [ingress(), model("a")])))
    with Process(["rehost", "serve", "serve.yaml"], tmp_path, tmp_path / "log") as server:
        eventually(lambda: "a is ready" in server.log, 240, lambda: server.log)
        (forks,), (replica,) = map(server.all_titled, ("forking.server", "Replica:a:"))
        orphans = forks.children()
        forks.kill()
        assert client.post("/models/a/invoke", {"n": 1}).json == {"n": 1}
        replica.kill()
        eventually(lambda: server.all_titled("Replica:a:"), 120)
        assert client.post("/models/a/invoke", {"n": 2}).json == {"n": 2}
    eventually(lambda: not any(map(is_alive, orphans)))
