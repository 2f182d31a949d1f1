"""A real server that has only teams' keys."""

import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import boto3
import pytest
import yaml
from support import eventually, free_port
from support.cluster import ENVIRONMENT, PUPPET, Client, Process, config, ingress, model

pytestmark = [pytest.mark.ray, pytest.mark.long]

MARK = "5c1e77d0"
KEY, OTHER = f"churn/{MARK}+a=", f"fraud-{MARK}"


@pytest.fixture
def syslog():
    """Where HAProxy logs, and the lines that it has sent."""
    lines = []

    def collect():
        while line := listener.recv(65536):
            lines.append(line.decode(errors="replace"))

    with socket.socket(type=socket.SOCK_DGRAM) as listener, ThreadPoolExecutor() as pool:
        listener.bind(("127.0.0.1", 0))
        pool.submit(collect)
        yield f"127.0.0.1:{listener.getsockname()[1]}", lines
        listener.sendto(b"", listener.getsockname())


@pytest.mark.parametrize("proxy", ["haproxy", "rays-own"])
def test_a_team_works_with_its_key_and_nothing_keeps_that(tmp_path, syslog, request, proxy):
    port, (log_target, logged) = free_port(), syslog
    shutil.copytree(PUPPET, tmp_path / "allowed/puppet")
    keys = {
        team: {
            "from_env": f"{team.upper()}_KEY",
            "may": ["invoke", "deploy"],
            "names": [f"{team}*"],
        }
        for team in ("churn", "fraud")
    }
    endpoints = {"churn-kept": {"model": "churn", "capture": {"destination": "captured"}}}
    applications = [
        ingress(keys=keys, allow_sources=["allowed"], endpoints=endpoints),
        model("churn", route="/own"),
    ]
    settings = config(port, applications) | {"logging_config": {"log_level": "INFO"}}
    if proxy != "haproxy":
        del settings["controller_options"]
    else:  # HAProxy then logs every request, in the format that it uses for the failed ones.
        shipped = settings["controller_options"]["runtime_env"]["env_vars"]
        shipped["RAY_SERVE_HAPROXY_RETRY_ON"] += "\n no option dontlog-normal"
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(settings))
    session = Path(tempfile.mkdtemp())  # The paths of Ray's sockets must be short.
    request.addfinalizer(lambda: shutil.rmtree(session))
    variables = {
        "CHURN_KEY": KEY,
        "FRAUD_KEY": OTHER,
        "RAY_TMPDIR": str(session),
        "RAY_SERVE_HAPROXY_LOG_TARGET": log_target,
    }
    nobody, base = Client(port), f"/key/{quote(KEY, safe='')}"
    team, other = (Client(port, {"Authorization": f"Bearer {key}"}) for key in (KEY, OTHER))
    url = f"http://127.0.0.1:{port}"

    def rehost(key, *arguments):
        env = os.environ | {"PATH": ENVIRONMENT["PATH"], "REHOST_API_KEY": key}
        command = ["rehost", *arguments, "--url", url]
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True, timeout=180)

    with Process(
        ["rehost", "serve", "serve.yaml"], tmp_path, tmp_path / "log", variables
    ) as server:
        eventually(lambda: "churn is ready" in server.log, 180, lambda: server.log)
        assert [each.post("/own", {}).status for each in (nobody, other, team)] == [401, 403, 200]
        for variable in ("CHURN_KEY", "FRAUD_KEY", "REHOST_API_KEY"):
            assert nobody.post(f"{base}/own", {"ask": variable}).json is None
        runtime = boto3.client("sagemaker-runtime", endpoint_url=url + base)
        reply = runtime.invoke_endpoint(
            EndpointName="churn-kept", ContentType="application/json", Body='{"ask": "headers"}'
        )
        replies = [reply["Body"].read().decode(), team.post("/own", {"ask": "headers"}).text]
        replies += [nobody.post(base + path, {"raise": "no"}).text for path in ("", "/a", "/own")]
        replies += [nobody.get(f"{base}x/models").text, nobody.get(f"{base}/metrics").text]
        of_other = other.get("/metrics")

        rehost(OTHER, "deploy", "fraud", str(tmp_path / "allowed/puppet"))
        assert other.get("/control/names/fraud").json["revisions"][0]["key"] == "fraud"
        assert other.post("/invocations", {"ask": "CHURN_KEY"}).json is None
        shown = rehost(KEY, "status")
        assert ("churn" in shown, "fraud" in shown) == (True, False)
        assert "Ready after" in rehost(KEY, "logs", "churn")
    assert any("POST" in line for line in logged) == (proxy == "haproxy")
    assert MARK not in str([replies, logged])
    files = [path for top in (tmp_path, session) for path in top.rglob("*") if path.is_file()]
    assert {".jsonl", ".err"} <= {path.suffix for path in files}
    assert [path for path in files if MARK.encode() in path.read_bytes()] == []
    assert 'model="churn"' in replies[-1]
    assert (of_other.status, "churn" in of_other.text) == (200, False)
