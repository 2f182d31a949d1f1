"""Under load, two nodes are updated, and then one is frozen, thawed and killed."""

import sys
from contextlib import suppress

import psutil
import pytest
import yaml
from support import REPOSITORY, driver, eventually, free_port, is_alive
from support.cluster import Client, Process, config, ingress, model
from support.traffic import sustained

pytestmark = [pytest.mark.ray, pytest.mark.long]


def deploy(folder, port, applications):
    settings = config(port, applications) | {"proxy_location": "HeadOnly"}
    (folder / "serve.yaml").write_text(yaml.safe_dump(settings))
    address = (folder / "address").read_text()
    command = ["serve", "run", "--non-blocking", "--address", address, "serve.yaml"]
    with Process(command, folder, folder / "serve.log") as process:
        assert process.popen.wait(120) == 0, process.log


def one_on_each_node(nodes, raylet, name):
    replicas = eventually(
        lambda: len(found := nodes.all_titled(f"ServeReplica:{name}")) == 2 and found
    )
    assert [raylet in each.parents() for each in replicas].count(True) == 1
    return replicas


def lines_of_failures(client):
    logs = client.get("/control/names/pair/logs?id=before-the-loss").json["logs"]
    return [(log["replica"], line) for log in logs for line in log["lines"] if '"failed"' in line]


def signal_all(processes, send):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send(process)


def test_a_frozen_or_dead_node_holds_up_only_the_requests_that_it_had(tmp_path):
    port, gate = free_port(), tmp_path / "gate"
    client, pair = Client(port), model("pair", replicas=2, timeout_s=2)
    command = [sys.executable, REPOSITORY / "tests/support/two_nodes.py", "1"]
    with Process(command, tmp_path, tmp_path / "nodes.log") as nodes:
        eventually((tmp_path / "address").exists, explain=lambda: nodes.log)
        raylet = psutil.Process(int((tmp_path / "raylet.pid").read_text()))
        deploy(tmp_path, port, [ingress(), pair])
        client.until("pair", "ready", replicas=2)
        one_on_each_node(nodes, raylet, "pair")
        old = one_on_each_node(nodes, raylet, "ingress:ingress")

        with sustained(client, "pair", callers=4, limit_s=240) as statuses:

            def serve(count):
                wanted = statuses[200] + count
                eventually(lambda: statuses[200] > wanted, 30, lambda: statuses)

            # The update needs no spare node.
            serve(1)
            slow = model("slow", replicas=2, env={"LOAD_GATE": str(gate)})
            crowd = model("crowd", replicas=3, gpus=1, env=driver.build(tmp_path / "driver"))
            deploy(tmp_path, port, [ingress(max_buffer_mb=200), pair, slow, crowd])
            eventually(lambda: not any(map(is_alive, old)))
            one_on_each_node(nodes, raylet, "ingress:ingress")
            one_on_each_node(nodes, raylet, "slow")
            assert "needs 1 GPU" in client.until("crowd", "ready", replicas=1)["waitingFor"]
            serve(1)

            for _ in range(20):
                client.invoke("pair", {"raise": "no"}, {"X-Request-Id": "before-the-loss"})
            assert len(lines_of_failures(client)) == 20
            for _ in range(4):  # Either ingress may answer, for both.
                eventually(lambda: client.model("pair")["lastMinute"]["statuses"].get("500") == 20)

            frozen = [raylet, *raylet.children(recursive=True)]
            try:
                signal_all(frozen, psutil.Process.suspend)
                serve(200)
                assert statuses[504] <= 4
            finally:
                signal_all(frozen, psutil.Process.resume)
            serve(40)

            def is_noticed():
                found = client.model("slow")
                assert found.get("status") != "failed", found
                return "another node" in (found.get("waitingFor") or "")

            (tmp_path / "kill-a-node").touch()
            serve(40)
            eventually(is_noticed, 60, lambda: client.model("slow"))
            gate.touch()
            assert client.invoke("slow", {}).status == 200
            serve(40)
        kept = lines_of_failures(client)
        assert (len(kept), "kept" in dict(kept)) == (20, True)
    assert "wrong" not in statuses
    assert statuses.total() - statuses[200] <= 16, statuses
