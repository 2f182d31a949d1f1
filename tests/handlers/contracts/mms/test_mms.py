import json
import zipfile

import pytest
import torch
from rehost.configs import LoadError
from support import CSV, JSON, torchserve, write
from support.local import request

BATCHING = """
    from mms.service import PredictionException
    loads = []
    def handle(data, context):
        if data is None:
            return loads.append(context.system_properties["batch_size"])
        for index, item in enumerate(data):
            if item["body"].pop("bad", False):
                raise PredictionException("bad item", 422)
            context.set_response_header(index, "X-Tag", context.get_request_header(index, "X-Tag"))
        return [[item["body"].pop("n"), len(data), loads] for item in data]
"""


def test_a_handler_gets_real_batches_and_each_request_its_own_headers(load, tmp_path):
    model = load(write(tmp_path, {"service.py": BATCHING}), batch={"max_size": 3})
    answers = model.together([request({"n": n}, headers={"x-tag": f"t{n}"}) for n in range(4)])
    assert [a.json for a in answers] == [[0, 3, [3]], [1, 3, [3]], [2, 3, [3]], [3, 1, [3]]]
    assert [a.headers["X-Tag"] for a in answers] == ["t0", "t1", "t2", "t3"]


RECORDING = """
    import os
    def handle(data, context):
        bodies = [item["body"] for item in data or []]
        with open(os.environ["SEEN"], "a") as seen:
            print(*[body.get("n") for body in bodies if isinstance(body, dict)], file=seen)
        return [
            {1} if body.get("unsendable") else int(body["n"]) for body in bodies
        ]
"""


def test_a_failed_batch_is_not_run_again_and_shows_no_caller_anothers_error(load, tmp_path):
    seen = tmp_path / "seen"
    folder = write(tmp_path / "m", {"service.py": RECORDING})
    model = load(folder, batch={"max_size": 8}, env={"SEEN": str(seen)})
    answers = model.together([request({"n": n}) for n in (1, "private", 3)])
    assert seen.read_text().split() == ["1", "private", "3"]
    for answer in answers:
        assert answer.status == 500
        assert "batch.retry" in answer.text and "private" not in answer.text


def test_a_malformed_body_or_an_unsendable_result_fails_alone_with_no_retry(load, tmp_path):
    seen = tmp_path / "seen"
    folder = write(tmp_path / "m", {"service.py": RECORDING})
    model = load(folder, batch={"max_size": 8}, env={"SEEN": str(seen)})
    answers = model.together(
        [request(body) for body in ({"n": 1}, "{", {"n": 2, "unsendable": 1}, {"n": 3})]
    )
    assert [answer.status for answer in answers] == [200, 500, 500, 200]
    assert seen.read_text().strip() == "1 2 3"


def test_a_handler_that_reads_only_its_first_request_is_told_so(load, tmp_path):
    code = "def handle(data, context): return ['one']"
    model = load(write(tmp_path, {"service.py": code}), batch={"max_size": 8})
    assert "one item a request (2)" in model.together([request({}), request({})])[0].text


def test_with_retry_a_bad_request_fails_alone_and_the_rest_get_their_bodies_again(load, tmp_path):
    model = load(write(tmp_path, {"service.py": BATCHING}), batch={"max_size": 8, "retry": True})
    answers = model.together([request({"n": 0}), request({"bad": True}), request("{"), request({})])
    assert [a.status for a in answers] == [200, 422, 500, 500]
    assert answers[0].json[0] == 0


def test_bodies_are_decoded_as_the_server_did(load, tmp_path):
    code = "def handle(data, context): return data and [{k: type(v).__name__ for k, v in data[0].items()}]"
    model = load(write(tmp_path, {"service.py": code}))
    form = (
        b'--b\r\nContent-Disposition: form-data; name="data"; filename="a"\r\n\r\nxyz\r\n--b--\r\n'
    )
    assert model({}).json == {"body": "dict"}
    assert model("a", "text/plain").json == {"body": "str"}
    assert model(form, "multipart/form-data; boundary=b").json == {"data": "bytearray"}
    assert model(b"\xff\xd8", "application/x-www-form-urlencoded").json == {"body": "bytearray"}
    assert load(tmp_path, raw_body=True)({}).json == {"body": "bytearray"}


def test_a_result_that_is_no_list_is_explained(load, tmp_path):
    answer = load(write(tmp_path, {"service.py": "def handle(data, context): return 'x'"}))("1")
    assert (answer.status, "one item a request" in answer.text) == (500, True)


def test_a_mar_with_torchserves_base_handler(load, tmp_path):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(3)
    torch.jit.script(layer).save(tmp_path / "net.pt")
    described = {
        "modelName": "m",
        "handler": "h.py",
        "serializedFile": "net.pt",
        "configFile": "c.yaml",
    }
    with zipfile.ZipFile(tmp_path / "m.mar", "w") as mar:
        mar.write(tmp_path / "net.pt", "net.pt")
        mar.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": described}))
        mar.writestr("c.yaml", "batchSize: 4\nhandler: {offset: 1}")
        mar.writestr(
            "h.py",
            "import torch\nfrom ts.torch_handler.base_handler import BaseHandler\n"
            "class Mine(BaseHandler):\n  def preprocess(self, data):\n"
            "    return torch.tensor([d['body'] for d in data]) + self.model_yaml_config['handler']['offset']",
        )
    model = load(tmp_path / "m.mar")
    assert "up to 4" in model.description["batching"]
    assert [a.json for a in model.together([request([1.0]), request([2.0])])] == [[6], [9]]


def test_a_service_built_on_the_toolkits_transformer(load, tmp_path):
    code = """
        from sagemaker_inference.default_handler_service import DefaultHandlerService
        from sagemaker_inference.default_inference_handler import DefaultInferenceHandler
        from sagemaker_inference.transformer import Transformer
        class Hooks(DefaultInferenceHandler):
            def default_model_fn(self, model_dir): return 2
            def default_predict_fn(self, data, model): return data * model
        class Service(DefaultHandlerService):
            def __init__(self): super().__init__(Transformer(default_inference_handler=Hooks()))
    """
    answer = load(write(tmp_path, {"svc.py": code}), env={"SAGEMAKER_HANDLER": "svc"})("1,2", CSV)
    assert (answer.json, answer.content_type) == ([2, 4], JSON)


def test_a_missing_handler_is_named(load, tmp_path):
    with pytest.raises(LoadError, match="no gone.py"):
        load(
            write(tmp_path, {"MAR-INF/MANIFEST.json": '{"model": {"handler": "gone.py"}}', "x": ""})
        )


def test_kserves_envelopes(load, tmp_path):
    code = """
def handle(data, context):
    return data and [[2 * n for n in (row["data"] if isinstance(row, dict) else row)] for row in data]
"""
    packed = torchserve.mar(tmp_path / "a.mar", "two", "1", code)
    first = load(packed, envelope="kserve")({"instances": [[1, 2], [3]]})
    assert first.json == {"predictions": [[2, 4], [6]]}
    tensor = {"name": "x", "shape": [2], "datatype": "INT64", "data": [1, 2]}
    second = load(packed, envelope="kservev2")({"id": "mine", "inputs": [tensor]}).json
    assert (second["id"], second["outputs"]) == ("mine", [tensor | {"data": [2, 4]}])
