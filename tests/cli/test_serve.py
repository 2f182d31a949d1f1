import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from rehost.cli.serve import announcing
from rehost.configs import ModelArgs
from rehost.deployments.cluster.model_info import ModelInfo
from rehost.deployments.cluster.state import State
from support import eventually, free_port, rehost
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
@pytest.mark.long
def test_a_broken_ingress_ends_the_server_since_its_models_would_wait_for_ever(tmp_path):
    applications = [ingress(max_buffer=1), model("a", route="/a")]
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config(free_port(), applications)))
    with Process(["rehost", "serve", "serve.yaml"], tmp_path, tmp_path / "log") as server:
        assert server.popen.wait(240) == 1
    assert re.search("^ingress failed: .*max_buffer", server.log, re.MULTILINE), server.log


def test_a_model_that_has_loaded_and_cannot_be_reached_is_mentioned(monkeypatch, capsys):
    state = State("a", "ready", ModelInfo.of(ModelArgs(source="?")))
    monkeypatch.setattr(announcing, "_UNREACHABLE_S", -1)
    announcer = announcing.Announcer(config(free_port(), [ingress(), model("a")]))
    assert not any(announcer._command_once_reachable(state) for _ in range(2))
    said = capsys.readouterr().out
    assert (said.count("a has loaded, but http://"), "does not answer" in said) == (1, True)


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
    # As in a container. A handle then belongs to its caller's event loop, also in `rehost serve`.
    exported = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"}
    with Process(command, tmp_path, tmp_path / "log", exported) as server:
        news = (
            "behind is ready",
            "direct is ready",
            "broken failed: ",
            "2 of 3 models are ready. Failed: broken.",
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

        assert client.post("/direct", {"ask": "OWN"}).json == "1"

        with sustained(client, "behind", callers=12, order={"sleep": 0.05}) as statuses:
            eventually(lambda: len(server.all_titled("ServeReplica:ingress:ingress")) == 2)
        assert set(statuses) == {200}

        stops_gracefully(server, client, tmp_path, signal.SIGTERM)


@pytest.mark.ray
@pytest.mark.long
def test_ctrl_c_is_graceful_with_rays_default_proxy_too(tmp_path):
    client = Client(port := free_port())
    plain = config(port, [ingress(), model("behind"), model("direct", route="/direct")])
    patient = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30"}
    plain["controller_options"]["runtime_env"]["env_vars"] = patient
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(plain))
    with Process(["rehost", "serve", "serve.yaml"], tmp_path, tmp_path / "log") as server:
        eventually(lambda: "2 of 2 models are ready" in server.log, 240, lambda: server.log)
        stops_gracefully(server, client, tmp_path, signal.SIGINT)


def stops_gracefully(server, client, folder, signal_number):
    """The requests in flight wait for a file, which is made only once new callers are refused."""
    paths, gate = ["/models/behind/invoke", "/direct"], folder / "go"
    orders = [{"touch": str(folder / f"began-{n}"), "gate": str(gate)} for n in range(2)]
    with ThreadPoolExecutor() as pool:
        pending = [pool.submit(client.post, *pair) for pair in zip(paths, orders, strict=True)]
        try:
            eventually(lambda: len(list(folder.glob("began-*"))) == 2)
            survivors = pool.submit(server.stop, signal_number)
            eventually(lambda: {client.get(f"{at}/ping").status for at in ("", "/direct")} == {503})
            for refused in (client.post(path, {}) for path in paths):
                assert (refused.status, refused.headers["retry-after"]) == (503, "1")
                assert "stopping" in refused.text
        finally:
            gate.touch()
        assert [each.result().json for each in pending] == orders
        assert (survivors.result(), server.popen.returncode) == ([], 0)
