"""Releases under `serve run` on two nodes, with HAProxy, two ingresses and a store on S3."""

import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import yaml
from support import REPOSITORY, eventually, free_port, is_alive, tar
from support.cluster import PUPPET, Client, Process, config, ingress, model
from support.control import Control
from support.traffic import sustained

pytestmark = [pytest.mark.ray, pytest.mark.long]

SOURCE, SECRET = "s3://models/survival/puppet.tar.gz", "token-value-31c7"


@contextmanager
def two_nodes(folder):
    folder.mkdir()
    command = [sys.executable, REPOSITORY / "tests/support/two_nodes.py"]
    variables = {"REHOST_STATE_KEY": "a-key-for-the-store", "REHOST_CACHE": str(folder / "cache")}
    with Process(command, folder, folder / "nodes.log", variables) as nodes:
        eventually((folder / "address").exists, explain=lambda: nodes.log)
        yield nodes


def serve_run(folder, port, endpoint, *models):
    own = ingress(
        state="s3://models/survival-state",
        allow_sources=["s3://models/survival"],
        endpoints={"split": endpoint},
    )
    listed = [own, model("churn", SOURCE, env={"VERSION": "file"}), *models]
    settings = config(port, listed) | {"proxy_location": "HeadOnly"}
    (folder / "serve.yaml").write_text(yaml.safe_dump(settings))
    address = (folder / "address").read_text()
    command = ["serve", "run", "--non-blocking", "--address", address, "serve.yaml"]
    with Process(command, folder, folder / "serve.log") as process:
        assert process.popen.wait(120) == 0, process.log


def kill(processes):
    assert processes
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not any(map(is_alive, processes)))


def test_a_release_outlasts_the_reconciler_an_ingress_and_the_whole_server(tmp_path, s3):
    script = Path(PUPPET, "code/inference.py").read_text()
    packed = tar(tmp_path / "puppet.tar.gz", {"inference.py": script})
    s3.upload_file(str(packed), "models", "survival/puppet.tar.gz")
    port, gate, alone = free_port(), tmp_path / "gate", {"model": "churn"}
    client = Client(port)
    control = Control(client)

    with two_nodes(first := tmp_path / "first") as nodes:
        variants = {"variants": {"A": alone, "B": {"model": "extra"}}}
        serve_run(first, port, variants, model("extra", SOURCE, env={"VERSION": "extra"}))
        client.until("churn", "ready")
        client.until("extra", "ready")
        control.until_versions("split", "file", "extra")
        with sustained(client, "split", 3) as statuses:
            # The previous file takes a variant back: its model goes before the ingresses change.
            old = nodes.all_titled("ServeReplica:ingress:")
            serve_run(first, port, alone)
            eventually(lambda: not any(map(is_alive, old)), 240)

            control.start("churn", 50, env={"VERSION": "2", "LOAD_GATE": str(gate), "T": SECRET})
            eventually(lambda: nodes.all_titled("ServeReplica:churn@canary"))
            kill(nodes.all_titled("ServeReplica:ingress:control"))
            assert control.versions("churn") == {"file"}
            gate.touch()
            assert control.settled("churn")["outcome"] == "canary"
            control.until_versions("churn", "file", "2")
        assert set(statuses) == {200}

        ingresses = nodes.all_titled("ServeReplica:ingress:ingress")
        assert len(ingresses) == 2
        kill(ingresses[:1])
        gate.unlink()
        assert control.ask("names/churn/promote", {}).json["changes"]
        eventually(lambda: len(nodes.all_titled("ServeReplica:churn:")) == 2)
        control.until_versions("churn", "file", "2")
        server = psutil.Process(nodes.popen.pid)
        kill([server, *server.children(recursive=True)])

    gate.touch()
    with two_nodes(second := tmp_path / "second"):  # It has no cache, and no folder of the first.
        serve_run(second, port, alone)
        eventually(lambda: client.model("churn"))
        assert "The server stopped" in control.settled("churn")["error"]
        assert control.outcomes("churn") == ["released", "canary"]
        control.until_versions("split", "file", "2")
        assert control.change("churn", "promote")["outcome"] == "released"
        control.until_versions("split", "2")
        assert client.invoke("churn", {"ask": "T"}).json == SECRET
        assert control.history("churn")["overridesFile"]
