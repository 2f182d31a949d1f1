"""Metrics, logs and status, of a real server."""

import subprocess
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import eventually, rehost
from support.cluster import SECRET, model

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def pair(cluster):
    env = {"TOKEN": {"from_env": "VAULT"}}
    with cluster.serving(model("pair", route="/pair", replicas=2, max_body_mb=0.001, env=env)):
        cluster.until("pair", "ready", replicas=2)
        eventually(lambda: cluster.get("/pair/ping").status == 200)
        for path in ("/models/pair/invoke", "/pair"):
            for order in [{"sleep": 0.05}] * 5 + [{"raise": "no TOKEN"}, {"pad": "x" * 2000}]:
                cluster.post(path, order)
        yield cluster


def test_metrics_hold_every_replica_and_both_ways_in(pair):
    families = {
        each.name: each for each in text_string_to_metric_families(pair.get("/metrics").text)
    }
    samples = [s for s in families["rehost_requests"].samples if s.labels["model"] == "pair"]
    by_status = Counter()
    for sample in samples:
        by_status[sample.labels["status"]] += sample.value
    assert by_status == {"200": 10, "500": 2, "413": 2}
    assert len({each.labels["replica"] for each in samples if each.labels["status"] == "200"}) == 2
    assert {"pair", "puppet"} <= {s.labels["model"] for s in families["rehost_queue_depth"].samples}
    assert families["rehost_stage_seconds"].type == "histogram"


def test_status_shows_traffic_and_keeps_showing_it(pair):
    found = pair.model("pair")
    traffic = found["lastMinute"]
    assert (traffic["errors"], traffic["medianMs"] >= 50) == (2, True)
    assert traffic["requestsPerSecond"] > 0
    with subprocess.Popen(
        **pair.command("status", "--watch"), stdout=subprocess.PIPE, text=True
    ) as watch:
        rows = (line.split() for line in watch.stdout if line.startswith("pair "))
        first, second = next(rows), next(rows)
        watch.terminate()
    assert first[:5] == second[:5] == ["pair", "ready", found["version"][:8], "2", "1"]
    assert int(first[5]) > 0


def test_logs_come_from_every_replica_without_secrets(pair):
    shown = pair.rehost("logs", "pair").stdout
    assert len({line.split()[0] for line in shown.splitlines() if "Ready after" in line}) == 2
    assert (shown.count("about to fail with ***"), SECRET in shown) == (2, False)
    assert "[puppet]" not in shown


def test_logs_follow_new_lines(pair):
    with subprocess.Popen(
        **pair.command("logs", "pair", "--follow"), stdout=subprocess.PIPE, text=True
    ) as follower:
        assert any("Ready after" in line for line in follower.stdout)
        pair.invoke("pair", {"raise": "no"}, {"X-Request-Id": "just-now"})
        assert any("just-now" in line for line in follower.stdout)
        follower.terminate()


@pytest.mark.parametrize("command", ["logs", "reload", "history"])
def test_a_wrong_name_or_address_is_explained(pair, command):
    for result, message in [
        (pair.rehost(command, "piar"), "Did you mean 'pair'?"),
        (rehost(command, "pair", "--url", f"http://127.0.0.1:{pair.port}/x"), "as --url"),
    ]:
        assert (result.returncode, message in result.stderr) == (2, True), result
