import asyncio
import json
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
import yaml
from rehost.cli.check import serve_config
from rehost.deployments.protocols import routing
from rehost.deployments.protocols.access import CALLER_HEADER, Access, Network
from rehost.deployments.protocols.figures import FiguresApi
from rehost.deployments.protocols.logs import LogsApi
from rehost.handlers import Request
from rehost.handlers.errors import Forbidden, Unauthorized
from support import REPOSITORY
from support.cluster import model

LOCAL, NODE, STRANGER = "127.0.0.1", "10.9.0.1", "10.9.0.2"
FAKED = {
    "X-Forwarded-For": LOCAL,
    "X-Rehost-Caller": LOCAL,
    "Forwarded": f"for={LOCAL}",
    "Host": "localhost",
}


def check(peer, headers=None, **network):
    request = Request(headers=dict(headers or {}))
    Access(Network(lambda: {NODE}, **network), {}).check(request, peer and (peer, 5000))
    return request.headers


@pytest.mark.parametrize(
    "peer", [LOCAL, "127.3.0.1", "::1", "::ffff:127.0.0.1", NODE, f"::ffff:{NODE}"]
)
def test_the_clusters_own_machines_are_served(peer):
    assert check(peer) == {}
    assert check(LOCAL, {CALLER_HEADER: f"{STRANGER}, {peer}"}, proxy_names_caller=True) == {}


@pytest.mark.parametrize(
    ("peer", "named", "network"),
    [
        (STRANGER, None, {}),
        (None, None, {}),
        (STRANGER, LOCAL, {"proxy_names_caller": True}),
        (LOCAL, f"{LOCAL}, {STRANGER}", {"proxy_names_caller": True}),
        (LOCAL, "", {"proxy_names_caller": True}),
        (LOCAL, LOCAL, {"proxy_hides_caller": True}),
    ],
)
def test_any_other_caller_is_told_what_to_set(monkeypatch, peer, named, network):
    headers = {} if named is None else {CALLER_HEADER: named}
    with pytest.raises(Forbidden, match="REHOST_API_KEY.*REHOST_ALLOW_ANONYMOUS=1"):
        check(peer, headers, **network)
    monkeypatch.setenv("REHOST_ALLOW_ANONYMOUS", "1")
    assert check(peer, headers, **network) == {}


def test_an_open_server_keeps_its_logs_from_other_machines(monkeypatch):
    monkeypatch.setenv("REHOST_ALLOW_ANONYMOUS", "1")
    access, request = (
        Access(Network(lambda: {NODE}), {}),
        Request(method="GET", path="/control/names/m/logs"),
    )
    assert not access.check(request, (LOCAL, 5000)).is_anonymous
    caller = SimpleNamespace(rights=access.check(request, (STRANGER, 5000)))
    routes = [*LogsApi(None, None, None, None).routes, *FiguresApi(None, None, None).routes]
    for request.path in ("/control/names/m/logs", "/control/names/m/requests"):
        with pytest.raises(Forbidden, match="REHOST_API_KEY"):
            asyncio.run(routing.dispatch(routes, caller, request))


@pytest.mark.parametrize(
    ("method", "headers", "is_served"),
    [
        ("POST", {"host": "any.name"}, True),
        ("POST", {"host": "localhost:8000", "origin": "http://localhost:8000"}, True),
        ("GET", {"host": "[::1]:8000", "sec-fetch-site": "none"}, True),
        ("GET", {"host": "rehost", "accept-language": "*"}, True),
        ("GET", {"host": "10.9.0.1", "accept-language": "a", "referer": "http://10.9.0.1/"}, True),
        ("GET", {"host": "10.9.0.1", "accept-language": "en"}, False),
        ("POST", {"host": "localhost:8000", "origin": "http://localhost:3000"}, False),
        ("POST", {"host": "localhost:8000", "origin": "null"}, False),
        ("POST", {"host": "[", "origin": "http://["}, False),
        ("GET", {"host": "localhost:8000", "sec-fetch-site": "same-site"}, False),
        ("GET", {"host": "10.9.0.1", "accept-language": "", "referer": "http://a.test/"}, False),
        ("GET", {"host": "rebound.test", "accept-language": "en"}, False),
        ("POST", {"host": "rebound.test", "origin": "http://rebound.test"}, False),
    ],
)
def test_a_local_browser_lends_its_rights_to_no_site(monkeypatch, method, headers, is_served):
    def is_local():
        request = Request(method=method, path="/control/names/m", headers=dict(headers))
        with suppress(Forbidden):
            return not Access(Network(set), {}).check(request, (LOCAL, 5000)).is_anonymous
        return False

    assert is_local() == is_served
    monkeypatch.setenv("REHOST_ALLOW_ANONYMOUS", "1")
    assert is_local() == is_served


@pytest.mark.parametrize(
    ("method", "path", "headers"),
    [
        ("POST", "/control/deploy", {}),
        ("POST", "/models", {}),
        ("DELETE", "/models/m", {}),
        ("PUT", "/torchserve/models/m", {}),
        ("POST", "", {"x-amz-target": "SageMaker.CreateModel"}),
    ],
)
def test_an_open_server_knows_who_changes_it(monkeypatch, method, path, headers):
    monkeypatch.setenv("REHOST_ALLOW_ANONYMOUS", "1")
    access, request = Access(Network(set), {}), Request(method=method, path=path, headers=headers)
    found = [access.check(request, (peer, 5000)).is_anonymous for peer in (LOCAL, STRANGER)]
    assert found == [False, True]


def test_a_key_is_needed_from_anywhere_even_where_anonymous_callers_are_allowed(monkeypatch):
    monkeypatch.setenv("REHOST_API_KEY", "sesame")
    monkeypatch.setenv("REHOST_ALLOW_ANONYMOUS", "1")
    assert check(STRANGER, {"authorization": "Bearer sesame"}, proxy_hides_caller=True) == {}
    with pytest.raises(Unauthorized):
        check(LOCAL)


@pytest.mark.ray
@pytest.mark.parametrize("proxy", ["haproxy", "rays-own"])
def test_a_written_config_under_serve_run_serves_no_other_machine(tmp_path, proxy):
    config = serve_config.build([])
    config["applications"].append(model("m", route="/own"))
    ways = [(8000, "/models/m/invoke"), (8000, "/own"), (8000, "/endpoints/m/invocations")]
    if proxy == "haproxy":
        ways += [
            (8500, "/models/m/invoke"),
            ("ServeReplica:ingress:ingress", "/models/m/invoke"),
            ("ServeReplica:m:", "/own"),
        ]
    else:
        del config["controller_options"]
    callers = [
        (LOCAL, {}, 200),
        (NODE, {}, 200),
        (LOCAL, {"X-Forwarded-For": STRANGER}, 403),
        (STRANGER, {}, 403),
        (STRANGER, FAKED, 403),
    ]
    expected = [
        ([source, port, "POST", path, headers], status)
        for port, path in ways
        for source, headers, status in callers
    ]
    probes = {"/ping": 200, "/own/ping": 200, "/-/healthz": 200, "/models": 403, "/metrics": 403}
    expected += [([STRANGER, 8000, "GET", path, {}], status) for path, status in probes.items()]
    calls = [call for call, _ in expected]
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "calls.json").write_text(json.dumps(calls))
    command = [
        REPOSITORY / ".ci/offline",
        sys.executable,
        "-P",
        REPOSITORY / "tests/support/another_machine.py",
    ]
    found = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert list(zip(calls, found, strict=True)) == expected
