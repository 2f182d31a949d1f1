import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from rehost import sources
from rehost.sources import SourceError
from rehost.sources.fetching import hub
from support import SENTIMENT


def test_only_one_copy_of_the_weights_is_fetched():
    names = [
        "config.json",
        "model.safetensors",
        "pytorch_model.bin",
        "tf_model.h5",
        "onnx/model.onnx",
    ]
    assert hub.wanted(names) == ["config.json", "model.safetensors"]
    assert hub.wanted(["config.json", "pytorch_model.bin"]) == ["config.json", "pytorch_model.bin"]


def test_an_old_transformers_gets_bin_weights_where_there_are_some():
    safe = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    pickled = ["pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"]
    assert hub.wanted([*safe, *pickled, "tf_model.h5"], pickles=True) == pickled
    assert hub.wanted([*safe, *pickled]) == hub.wanted(safe, pickles=True) == safe


def test_a_cached_revision_is_found_offline():
    folder = sources.fetch(SENTIMENT, {}, 0)
    assert sources.fetch(f"{SENTIMENT}@{folder.name}", {}, 0) == folder
    with pytest.raises(SourceError, match="not in the local cache"):
        sources.fetch(SENTIMENT, {"HF_MODEL_REVISION": "another"}, 0)


def test_a_hub_that_never_answers_leaves_the_cache_to_serve():
    program = f"import rehost.sources as s; print(s.fetch({SENTIMENT!r}, {{}}, 0))"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        online = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": address, "HF_HUB_ETAG_TIMEOUT": "1"}
        found = subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | online, text=True, timeout=120
        )
    assert found.strip() == str(sources.fetch(SENTIMENT, {}, 0))


def test_the_token_and_revision_reach_the_hub_and_a_refusal_is_explained():
    seen = []

    class Refuses(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_error(403)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Refuses)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = json.dumps({"HF_API_TOKEN": "hunter2"})
    run = subprocess.run(
        [
            sys.executable,
            "-c",
            f"import rehost.sources as s; s.fetch('hf://a/b@v2', {variables}, 0)",
        ],
        env=os.environ
        | {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"},
        capture_output=True,
        text=True,
    )
    server.shutdown()
    assert [token for path, token in seen if "/a/b/revision/v2" in path] == ["Bearer hunter2"]
    assert "gated model needs HF_API_TOKEN" in run.stderr


def test_weights_beside_unrelated_safetensors_are_kept():
    names = ["pytorch_model.bin", "adapter_model.safetensors", "model.fp16.safetensors", "head.pt"]
    assert hub.wanted(names) == names
    assert hub.wanted(["pytorch_model-00001-of-00002.bin", "model.safetensors"]) == [
        "model.safetensors"
    ]


def test_a_new_commit_is_fetched_and_a_half_fetched_one_is_not_served(tmp_path):
    """The Hub here is a mirror that describes a commit which it does not hold."""
    head, is_down, lacking = ["1" * 40], [], "f" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            names = ["config.json", "a.safetensors", "b.safetensors"]
            if is_down and ("b.safetensors" in self.path or len(is_down) > 1):
                return self.send_error(400)
            if lacking in self.path:
                return self.send_error(404)
            if "/tree/" in self.path:
                content = [
                    {"type": "file", "path": name, "size": 42, "oid": name} for name in names
                ]
            elif "/api/" in self.path:
                content = {
                    "id": "a/b",
                    "sha": lacking,
                    "siblings": [{"rfilename": n} for n in names],
                }
            else:
                content = head[0]
            body = json.dumps(content).encode()
            self.send_response(200)
            for name, value in {
                "X-Repo-Commit": head[0],
                "ETag": f"{head[0][0]}{self.path[-13]}",
                "Content-Length": len(body),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}

    def fetched():
        program = f"from rehost.sources.fetching import hub; print(hub.fetch('hf://a/b', {variables}, ()).name)"
        env = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
        return subprocess.run(
            [sys.executable, "-c", program], env=env, capture_output=True, text=True
        ).stdout.strip()

    assert fetched() == head[0]
    head[0] = "2" * 40
    assert fetched() == head[0]
    head[0] = "3" * 40
    for _ in range(2):  # The download breaks off, and then the Hub is gone.
        is_down.append(True)
        assert fetched() == ""
    server.shutdown()
