"""A plain POST takes the short path, and what Serve does for a request still happens."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import JSON, eventually

REPLICA_PORTS = range(30000, 31000)

pytestmark = [
    pytest.mark.ray,
    pytest.mark.parametrize(
        ("path", "application"), [("/models/puppet/invoke", "ingress"), ("/own", "puppet")]
    ),
]


def counted(cluster, application, status, metric="num_http_requests_total"):
    labels = rf'application="{application}".*method="POST".*status_code="{status}"'
    found = re.findall(rf"ray_serve_{metric}\{{.*{labels}.*\}} (.+)", cluster.metrics())
    return sum(map(float, found))


def test_rays_metrics_count_each_and_time_a_sample(cluster, path, application):
    def both():
        names = "num_http_requests_total", "http_request_latency_ms_count"
        return [counted(cluster, application, 413, name) for name in names]

    before, huge = both(), {"Content-Length": str(1 << 40)}
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cluster.post(path, b"", huge).status, range(400))) == {413}
    eventually(lambda: both()[0] >= before[0] + 400, 60)
    assert eventually(lambda: both()[1] - before[1], 60) < 400


def test_serves_own_time_limit_applies(cluster, tmp_path, path, application):
    order = {"gate": str(tmp_path / "go")}
    try:
        assert cluster.post(path, order, {"X-Request-Timeout-Seconds": "0.2"}).status == 408
    finally:
        (tmp_path / "go").touch()


def test_leaving_amid_an_upload_is_no_failure(cluster, path, application):
    before, logged = counted(cluster, application, 499), len(cluster.process.log)
    with socket.create_connection(("127.0.0.1", cluster.port)) as upload:
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {4 << 20}\r\n\r\n"
        upload.sendall(head.encode() + bytes(2 << 20))
    eventually(lambda: counted(cluster, application, 499) > before, 60)
    assert "Traceback" not in cluster.process.log[logged:]


def test_a_plain_post_takes_it(cluster, path, application):
    """Serve's own way shows by failing on a header of its own that is not UTF-8."""
    odd = {"serve_multiplexed_model_id": "\xff"}
    # Serve's proxy stands in until HAProxy knows of a new replica.
    eventually(lambda: cluster.post(path, {}, odd).status == 200, 30)
    assert cluster.post(path, {}, odd | {"X-Request-Timeout-Seconds": "60"}).status == 500


def test_replies_keep_their_order_and_precede_the_close(cluster, path, application):
    """On the replica's own port, since HAProxy neither pipelines nor asks to close."""
    (port,) = [
        each.laddr.port
        for process in cluster.process.all_titled(f"ServeReplica:{application}:")
        for each in process.net_connections()
        if each.status == "LISTEN" and each.laddr.port in REPLICA_PORTS
    ]
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {JSON}\r\nContent-Length: 2\r\n"
    extras = "X-Request-Id: a", "X-Request-Id: b\r\nConnection: close"
    sent = "".join(f"{head}{extra}\r\n\r\n{{}}" for extra in extras)
    with socket.create_connection(("127.0.0.1", port), 60) as caller:
        caller.sendall(sent.encode())
        replies = caller.makefile().read()
    assert re.findall(r"(?:HTTP/1.1|requestid:) (\w+)", replies) == ["200", "a", "200", "b"]
