"""Captured records wait on disk, through kills and outages, and are sent once."""

import json
import signal
import subprocess
import sys
import uuid

import pytest
from rehost.deployments.ingress.endpoints import capture
from support import eventually

KILLED_WHILE_WRITING = """
import os, signal, sys
from rehost.deployments.ingress.endpoints.spool import Spool
spool = Spool(sys.argv[1], "e", sys.argv[2], None)
line = b'{"captureData": {"endpointInput": {"data": "%d"}}}\\n'
for number in range(20):
    spool.append("AllTraffic/2027/01/01/00", line % number, 1e6)
spool.append("AllTraffic/2027/01/01/00", line[:20], 1e6)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def destination():
    return f"s3://models/capture-{uuid.uuid4()}"


@pytest.fixture
def stored(s3, destination):
    def stored():
        listed = s3.list_objects_v2(Bucket="models", Prefix=destination.split("/")[-1])
        return sorted(
            int(json.loads(line)["captureData"]["endpointInput"]["data"])
            for each in listed.get("Contents", [])
            for line in s3.get_object(Bucket="models", Key=each["Key"])["Body"].iter_lines()
        )

    return stored


def endpoint(destination, name="e", **more):
    return {name: {"model": "m", "capture": {"destination": str(destination), **more}}}


def on_disk(folder):
    return b"".join(path.read_bytes() for path in (folder / "cache").rglob("*.jsonl"))


def is_drained(folder):
    return not list((folder / "cache").rglob("*.jsonl"))


def test_what_a_killed_process_wrote_is_sent_and_a_living_ones_is_left(
    ingress, destination, stored, tmp_path
):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path, destination]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        ingress.start(endpoint(destination))
        ingress.invoke(b"20")
        assert eventually(stored, 20) == [20]
        ingress.start({})  # The endpoint has gone from the config, too.
        writer.send_signal(signal.SIGKILL)
    eventually(lambda: is_drained(tmp_path), 20)
    assert stored() == list(range(21))


@pytest.mark.parametrize(
    ("kind", "more"), [("deny", {}), ("reset", {}), ("reset", {"after": 0}), ("stall", {})]
)
def test_a_stop_during_an_outage_loses_and_repeats_nothing(
    ingress, storage, destination, stored, tmp_path, monkeypatch, kind, more
):
    monkeypatch.setattr(capture, "_CLOSING_S", 0.2)
    fault = getattr(storage, kind)("PUT", **more)
    ingress.start(endpoint(destination))
    for number in range(50):
        assert ingress.invoke(b"%d" % number).body == b"%d" % number
    eventually(lambda: fault.hits and on_disk(tmp_path).count(b"\n") == 50, 20)
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "cache/captures").glob("*/*")} == {
        0
    }
    ingress.run(ingress.router.close())
    ingress.kill(storage.heal)
    # The end of the process would close its files.
    ingress.router.dispatcher.copy_consumers["e"][0].spool.seal()
    ingress.start(endpoint(destination))
    eventually(lambda: is_drained(tmp_path), 20)
    assert stored() == list(range(50))


def test_the_disk_holds_no_more_than_its_bound(ingress, storage, destination, stored, tmp_path):
    storage.deny("PUT")
    ingress.start(endpoint(destination, max_disk_mb=0.01))
    for number in range(60):
        ingress.invoke(b"%d" % number)
    eventually(
        lambda: "max_disk_mb" in ingress.last_error or ingress.invoke(b"60").status != 200, 20
    )
    kept = on_disk(tmp_path)
    assert 0.009 < len(kept) / 2**20 <= 0.01
    storage.heal()
    eventually(lambda: is_drained(tmp_path), 20)
    ingress.invoke(b"99")
    eventually(lambda: 99 in stored(), 20)
    assert stored()[: kept.count(b"\n")] == list(range(kept.count(b"\n")))


def test_a_stalled_destination_holds_up_no_other_and_a_folder_is_private(
    ingress, storage, destination, tmp_path
):
    fault = storage.stall("PUT")
    ingress.start(endpoint(destination, kms_key="alias/ours") | endpoint(tmp_path / "logs", "f"))
    ingress.invoke(b"1")
    eventually(lambda: fault.hits, 20)
    ingress.invoke(b"2", "f")
    eventually(lambda: list((tmp_path / "logs").rglob("*.jsonl")), 20)
    written = [tmp_path / "logs", *(tmp_path / "logs").rglob("*")]
    assert {each.stat().st_mode & 0o077 for each in written} == {0}
    assert storage.calls[0].headers["x-amz-server-side-encryption-aws-kms-key-id"] == "alias/ours"
