"""Whatever status and length a script states, the caller gets a whole reply on a kept connection."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest
from support import tar, write
from support.cluster import model

pytestmark = pytest.mark.ray

HANDLER = """
from ts.handler_utils.utils import send_intermediate_predict_response
def handle(data, context):
    if data is None:
        return
    if context.get_request_header(0, "describe") == "True":
        return [{"data": data}]
    order = data[0]["body"] or {}
    context.set_response_status(order.get("status", 200))
    context.set_response_header(0, "Content-Length", order.get("length", "4"))
    if order.get("streams"):
        send_intermediate_predict_response([""], context.request_ids, "", 200, context)
    return ["body"]
"""
HOOKS = "def model_fn(d): pass\ndef predict_fn(data, model): return data"


def test_replies(cluster, tmp_path):
    tar(tmp_path / "many/a.tar.gz", {"inference.py": HOOKS})
    models = [
        model("stating", write(tmp_path / "stating", {"h.py": HANDLER})),
        model("many", tmp_path / "many", multi_model=True),
    ]
    with (
        cluster.serving(*models),
        closing(HTTPConnection("127.0.0.1", cluster.port, timeout=60)) as kept,
    ):

        def send(path, order=None, method="POST", **headers):
            body = json.dumps(order) if order else None
            kept.request(method, path, body, {"Content-Type": "application/json", **headers})
            reply = kept.getresponse()
            return reply.status, reply.read()

        path = "/predictions/stating"
        for streams in (False, True):
            for status in (204, 205, 304):
                assert send(path, {"status": status, "streams": streams}) == (status, b"")
            for length in ("1", "100", "x"):
                assert send(path, {"length": length, "streams": streams}) == (200, b"body")
            assert send(path, {"streams": streams}, "HEAD") == (200, b"")
        for status in (100, 101, 103, 600):
            assert send(path, {"status": status})[0] == 500
        assert send("/endpoints/stating/invocations", {"status": 304})[0] == 424

        for path in (
            "/endpoints/many/invocations",
            "/endpoints/stating/invocations",
            "/invocations",
        ):
            for target in ("a" * 300, "a/" * 3000):
                assert send(path, [1], **{"X-Amzn-SageMaker-Target-Model": target})[0] in (400, 404)

        def described(name, value):
            _, body = send(f"/torchserve/models/{name}?customized={value}", method="GET")
            return json.loads(body)[0].get("customizedMetadata")

        assert described("stating", "true") == {"data": [{}]}
        assert (described("stating", "false"), described("many", "true")) == (None, None)
