import base64
import itertools
import json
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from rehost.cli.client import Reply
from rehost.cli.output import Unable
from rehost.cli.replay import captures
from rehost.handlers.comparing import Comparison
from support import CSV, JSON, NPY, free_port, npy, rehost


@pytest.fixture
def server():
    """Starts a server that answers a function of the JSON body, and gives its URL."""
    with ExitStack() as stack:

        def start(function):
            class Handler(BaseHTTPRequestHandler):
                def do_POST(self):
                    answer = function(
                        json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                    )
                    self.send_response(404 if answer is None else 200)
                    self.send_header("Content-Type", self.headers["Accept"] or JSON)
                    self.end_headers()
                    self.wfile.write(json.dumps(answer).encode())

            running = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=running.serve_forever, args=[0.01]).start()
            stack.callback(running.shutdown)
            return f"http://127.0.0.1:{running.server_port}"

        yield start


@pytest.fixture
def capture(tmp_path):
    lines = [
        json.dumps({"body": n, "expected": {"body": {"y": [n / 2], "t": 0}}}) for n in range(12)
    ]
    path = tmp_path / "capture.jsonl"
    path.write_text("\r\n\r\n".join(lines), "utf-8-sig")
    return path


def replayed(*arguments):
    result = rehost("replay", "--json", *arguments)
    return result.returncode, json.loads(result.stdout)


def test_the_same_and_a_difference_by_its_path(server, capture):
    url = server(lambda n: {"t": 0, "y": [n / 2 + (0.01 if n == 3 else n * 1e-6)]})
    status, report = replayed(capture, "--url", url)
    assert (status, report["verdict"], report["same"]) == (1, "differs", 11)
    assert report["differences"] == [
        {"request": "capture.jsonl:7", "path": "$.y[0]", "expected": "1.5", "found": "1.51"}
    ]
    lenient = rehost("replay", capture, "--url", url, "--tolerance", "0.1")
    assert (lenient.returncode, "same. 12 of 12" in lenient.stdout, "p99" in lenient.stdout) == (
        0,
        True,
        True,
    )


@pytest.mark.parametrize(("offset", "outcome"), [(0, (3, "random")), (1, (1, "differs"))])
def test_a_random_value_does_not_hide_a_wrong_one(server, capture, offset, outcome):
    ticks = itertools.count(1)
    url = server(lambda n: {"t": next(ticks), "y": [n / 2 + offset * (n == 11)]})
    status, report = replayed(capture, "--url", url)
    assert ((status, report["verdict"]), report["random_fields"]) == (outcome, ["$.t"])
    assert report["differences"][0]["path"] == ("$.y[0]" if offset else "$.t")
    assert replayed(capture, "--url", url, "--ignore", "$.t")[0] == offset


def test_noise_does_not_hide_a_shift(server, capture):
    ticks = itertools.count(1)
    url = server(lambda n: {"t": 0, "y": [n / 2 + 5 + next(ticks) / 1000]})
    assert replayed(capture, "--url", url)[1]["verdict"] == "differs"


def test_state_shared_between_requests_shows_only_under_load(server, capture):
    latest = []

    def leaky(n):
        latest.append(n)
        time.sleep(0.03)
        return {"t": 0, "y": [latest[-1] / 2]}

    url = server(leaky)
    assert replayed(capture, "--url", url)[1]["verdict"] == "differs under load"
    assert replayed(capture, "--url", url, "--concurrency", 1)[1]["verdict"] == "same"


def test_data_capture_on_s3_and_a_second_server(server, s3):
    def record(mode, data, encoding):
        return {
            "observedContentType": "application/x-score",
            "mode": mode,
            "data": data,
            "encoding": encoding,
        }

    for hour, sent in enumerate(
        [record("INPUT", "1", "JSON"), record("INPUT", base64.b64encode(b"1").decode(), "BASE64")]
    ):
        data = {"endpointInput": sent, "endpointOutput": record("OUTPUT", "2\n", "CSV")}
        line = json.dumps(
            {"captureData": data, "eventMetadata": {"eventId": "e"}, "eventVersion": "0"}
        )
        s3.put_object(
            Bucket="models", Key=f"capture/AllTraffic/2026/01/01/0{hour}/a.jsonl", Body=line
        )
    doubling, tripling = server(lambda n: 2 * n), server(lambda n: 3 * n)
    assert replayed("s3://models/capture", "--url", doubling)[1]["same"] == 2
    for below in ("", "AllTraffic/2026/", "AllTraffic/2026/01/01/00/a.jsonl"):
        found = captures.read(f"s3://models/capture/{below}")
        assert {each.headers[captures.VARIANT] for each in found} == {"AllTraffic"}
    assert replayed("s3://models/capture", "--url", tripling, "--against", tripling)[0] == 0
    status, report = replayed("s3://models/capture", "--url", doubling, "--against", tripling)
    assert (status, len(report["latency"])) == (1, 2)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_capture_with_any_line_end(tmp_path, end):
    lines = ['{"body": "a\u2028b"}', "", '{"body": 2}']
    (tmp_path / "a").write_text(end.join(lines), "utf-8-sig", newline="")
    found = [(each.place, each.body) for each in captures.read(str(tmp_path / "a"))]
    assert found == [("a:1", "a\u2028b".encode()), ("a:3", b"2")]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_a_capture_in_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "a").write_text('{"body": "é"}' if encoding == "latin-1" else "{}", encoding)
    with pytest.raises(Unable, match="not UTF-8"):
        list(captures.read(str(tmp_path / "a")))


def test_two_servers_that_are_both_busy_are_not_the_same():
    busy, refusal = Reply(503, JSON, b"busy"), Reply(400, JSON, b"bad")
    assert (len(Comparison()(busy, busy)), Comparison()(refusal, refusal)) == (1, [])


def test_a_recorded_text_with_no_type_may_be_a_json_string():
    assert Comparison()(Reply(200, None, b"cat"), Reply(200, JSON, b'"cat"')) == []


def test_what_cannot_be_compared_is_no_verdict(server, capture, tmp_path):
    (tmp_path / "bad").write_text('{"body": 1}\n{"bdy": 1}')
    (tmp_path / "bare").write_text('{"body": 1}')
    refusing = server(lambda n: None)
    for arguments, message in [
        ((capture, "--url", f"http://127.0.0.1:{free_port()}"), "does not answer"),
        ((tmp_path / "bad", "--url", refusing), "bad:2 is not a recorded request"),
        ((tmp_path / "bare", "--url", refusing), "--against"),
        ((capture, "--url", refusing, "--against", refusing), "Every request was refused"),
    ]:
        result = rehost("replay", *arguments)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("kind", "expected", "found", "paths"),
    [
        (CSV, b"a,1.00001\r\nb,2\r\n", b"a,1\nb,3", ["$[1][1]"]),
        (NPY, npy(np.array([1, np.nan], "f4")), npy(np.array([1.1, np.nan])), ["$[0]"]),
        (
            JSON,
            b'{"id": 10000000, "ok": true}',
            b'{"id": 10000001, "ok": 1, "x": null}',
            ["$.id", "$.ok", "$.x"],
        ),
        (JSON, b"[250000.0, 1]", b"[250000.02]", ["$.length"]),
        ("image/png", b"\x89a", b"\x89b", ["$"]),
        (JSON, b"0.00001", b"0.00009", ["$"]),
        (JSON, b"[0.99999, 0.00001]", b"[0.99991, 0.00009]", ["$[1]"]),
        (JSON, b"[-250000.0, 0.00001]", b"[-250000.0, 0.00009]", ["$[1]"]),
        (JSON, b'{"p": 1e-30, "q": 2e-9}', b'{"p": 1.00001e-30, "q": -2e-9}', ["$.q"]),
        (CSV, b"0.001\n0.002\n", b"0.00105\n0.002000001", ["$[0][0]"]),
        (JSON, b"[-0.8, 0.000001, 0.4]", b"[-0.8000001, -0.000002, 0.4]", []),
        (JSON, b"[1.0, 0.0]", b"[0.99999994, 6e-8]", []),
        (JSON, b"[10000000, 3]", b"[10000001.0, 3.0]", ["$[0]"]),
        (JSON, b"[Infinity, Infinity, NaN]", b"[Infinity, 1e300, 0.0]", ["$[1]", "$[2]"]),
        (CSV, b"007,1_000,1e-05, 2", b"7,1000,0.00001,2", ["$[0][0]", "$[0][1]"]),
        (CSV, b"1\n\n2\n", b"1\n2\n\n", ["$.length", "$[1].length"]),
        (JSON, b'"cat"', b"cat", ["$"]),
        (JSON, b'{"a": "(absent)"}', b"{}", ["$.a"]),
    ],
)
def test_values_are_compared_by_type(kind, expected, found, paths):
    compare = Comparison(1e-4)
    differences = compare(Reply(200, f"{kind}; charset=utf-8", expected), Reply(200, kind, found))
    assert [each.path for each in differences] == paths
    assert (
        compare(Reply(200, "text/html", expected), Reply(200, kind, expected))[0].path
        == "content type"
    )
    assert compare(Reply(200, kind, expected), Reply(500, kind, expected))[0].path == "status"
