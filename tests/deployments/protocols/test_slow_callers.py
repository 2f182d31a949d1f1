"""Callers who stall as they send or read, by both ways in."""

import select
import socket
from contextlib import ExitStack, suppress

import pytest
from support import eventually, orders
from support.cluster import model

pytestmark = [
    pytest.mark.ray,
    pytest.mark.parametrize(
        ("path", "holder"), [("/models/tight/invoke", "ingress:ingress"), ("/tight", "tight:")]
    ),
]

MB = 1 << 20


@pytest.fixture(scope="module")
def tight(cluster, tmp_path_factory):
    source = orders.plain(tmp_path_factory.mktemp("tight"))
    with cluster.serving(model("tight", source, "/tight", timeout_s=5)):
        eventually(lambda: cluster.get("/tight/ping").status == 200)
        yield cluster


def growth_of(cluster, name):
    (process,) = cluster.process.all_titled(f"ServeReplica:{name}")
    before = process.memory_info().rss
    return lambda: (process.memory_info().rss - before) / MB


def test_stalled_uploads_stay_within_the_budget_and_time_out(tight, path, holder):
    grown, peak, uploads = growth_of(tight, holder), 0, []
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {20 * MB}\r\n\r\n".encode()
    with ExitStack() as stack:
        for _ in range(60):
            uploads.append(stack.enter_context(socket.create_connection(("127.0.0.1", tight.port))))
            with suppress(ConnectionError):  # It was refused.
                uploads[-1].sendall(head + bytes(12 * MB))
            peak = max(peak, grown())
            assert tight.post(path, {"n": 1}).status == 200
        eventually(lambda: len(select.select(uploads, [], [], 0)[0]) == 60, 30)
        statuses = set()
        for upload in uploads:
            with suppress(ConnectionError):
                statuses.add(upload.recv(12)[-3:])
    assert b"408" in statuses <= {b"408", b"503", b""}
    assert peak < 330
    assert tight.post(path, {"pad": "x" * 20 * MB}).status == 200


def test_a_stalled_reader_holds_little_and_is_cut_off(tight, tmp_path, path, holder):
    grown, mark = growth_of(tight, holder), tmp_path / "made"
    before = tight.post(path, {}).json["pid"]
    reader = tight.open("POST", path, {"stream": {"count": 500, "size": MB, "mark": str(mark)}})
    eventually(mark.exists)
    assert tight.post(path, {}).json["pid"] == before  # It waits for the stream's end.
    assert (mark.stat().st_size < 50, grown() < 50) == (True, True)
    reader.close()
