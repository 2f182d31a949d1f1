"""NVIDIA's own client, through the ingress's routes and keys."""

import numpy as np
import pytest
from rehost.handlers.contracts.triton import schema
from support import write
from support.local import loaded
from support.over_http import over_http
from support.triton import DEFAULT, X_TO_Y, graph, python_model, script, small_model, tensor
from tritonclient import http
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

ROWS = np.array([[1, 2, 3], [4, 5, 6]], "f4")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    text = tensor("input", "X", "STRING") + tensor("output", "Y", "STRING")
    files = {
        **python_model("twice", "y(x + x, object)", text),
        **python_model("half", "y(x / 2, 'f2')", X_TO_Y.replace("FP32", "FP16")),
        **python_model("all", "y(x + 1)", f"version_policy {{ all {{}} }} {X_TO_Y}"),
        "all/2/model.py": script("y(x + 2)"),
        "free/1/model.onnx": graph(),
    }
    folder = write(small_model(tmp_path_factory.mktemp("client")), files)
    with loaded(folder, env={DEFAULT: "affine"}) as model:
        yield model


@pytest.fixture(scope="module")
def url(model):
    with over_http(model) as url:
        yield url


@pytest.fixture
def client(url):
    with connect(url) as client:
        yield client


def connect(url):
    return http.InferenceServerClient(url.removeprefix("http://"))


def inputs(values, binary=True):
    given = http.InferInput("X", values.shape, np_to_triton_dtype(values.dtype))
    return [given.set_data_from_numpy(values, binary)]


def failure(call, *values, **named):
    with pytest.raises(InferenceServerException) as raised:
        call(*values, **named)
    return f"{raised.value.status()} {raised.value.message()}"


def test_health(client):
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert all(client.is_model_ready(*each) for each in [["m"], ["affine"], ["all", "1"]])
    assert not any(client.is_model_ready(*each) for each in [["none"], ["m", "2"], ["all", "3"]])


def test_metadata_and_config(client):
    described = {"datatype": "FP32", "shape": [-1, -1]}
    assert client.get_model_metadata("m") == {
        "name": "affine",
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "X", **described}],
        "outputs": [{"name": "Y", **described}],
    }
    config = client.get_model_config("free", "1")
    assert (config["max_batch_size"], "dynamic_batching" in config) == (4, True)
    for describe in (client.get_model_metadata, client.get_model_config):
        assert failure(describe, "none").startswith("404 There is no model named 'none'")
        assert failure(describe, "all", "3").startswith("404 The model all has no version 3")


def test_versions(client):
    assert client.get_model_metadata("all")["versions"] == ["1", "2"]
    for asked, version in [("1", 1), ("2", 2), ("", 2)]:
        result = client.infer("all", inputs(ROWS[0]), asked)
        assert result.get_response()["model_version"] == str(version)
        np.testing.assert_array_equal(result.as_numpy("Y"), ROWS[0] + version)
    assert failure(client.infer, "all", inputs(ROWS[0]), "3").startswith("404")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize("binary_in", [True, False])
def test_tensors_as_bytes_or_json(client, binary_in, binary_out, compression):
    options = {
        "outputs": [http.InferRequestedOutput("Y", binary_out)],
        "request_id": "é",
        "request_compression_algorithm": compression,
        "response_compression_algorithm": compression,
    }
    result = client.infer("affine", inputs(ROWS, binary_in), **options)
    np.testing.assert_array_equal(result.as_numpy("Y"), ROWS * 2 + 1, strict=True)
    assert result.get_response()["id"] == "é"
    assert ("data" in result.get_output("Y")) != binary_out
    words = client.infer("twice", inputs(np.array(["é", ""], object), binary_in), **options)
    assert words.as_numpy("Y").tolist() == (["éé".encode(), b""] if binary_out else ["éé", ""])


def test_what_only_binary_data_can_carry_and_classes(client):
    raw = client.infer("twice", inputs(np.array([b"\xff\0"], object)))
    assert raw.as_numpy("Y").tolist() == [b"\xff\0\xff\0"]
    half = client.infer("half", inputs(ROWS[0].astype("f2"))).as_numpy("Y")
    np.testing.assert_array_equal(half, np.array([0.5, 1, 1.5], "f2"), strict=True)
    best = client.infer("m", inputs(ROWS), outputs=[http.InferRequestedOutput("Y", class_count=1)])
    assert best.as_numpy("Y").tolist() == [[b"7.000000:2"], [b"13.000000:2"]]


def test_errors_reach_the_caller_in_words(client):
    assert failure(client.infer, "affine", inputs(ROWS[0])).startswith("400 The input 'X'")
    assert failure(client.infer, "none", inputs(ROWS)).startswith("404 Model not found: none")
    assert failure(client.load_model, "affine").startswith("404 There is no route")


@pytest.mark.parametrize("below", ["/m", "/models/m/invoke"])
def test_the_routes_are_also_below_a_models_address(url, below):
    with connect(url + below) as client:
        assert client.is_server_ready() and client.is_model_ready("all", "2")
        assert client.infer("all", inputs(ROWS[0])).as_numpy("Y").tolist() == [3, 4, 5]


def test_a_name_that_two_repositories_have_is_not_guessed(model):
    with over_http(model, other=model) as url, connect(url) as client:
        assert failure(client.infer, "affine", inputs(ROWS)).startswith("409 m, other all have")
        assert client.infer("other", inputs(ROWS)).as_numpy("Y")[0, 0] == 3


def test_a_key_reaches_the_models_within_its_own_repositories_only(model, monkeypatch):
    keys = {
        "owner": {"may": ["invoke", "read"], "names": ["m"]},
        "caller": {"may": ["invoke"], "names": ["m"]},
        "reader": {"may": ["read"], "names": ["m"]},
        "stranger": {"may": ["invoke", "read"], "names": ["affine", "x*"]},
    }
    for name, key in keys.items():
        key["from_env"] = name.upper()
        monkeypatch.setenv(name.upper(), f"key-of-{name}")
    owner, caller, reader, stranger = ({"Authorization": f"Bearer key-of-{each}"} for each in keys)
    rows = inputs(ROWS)
    with over_http(model, keys, hidden=model) as url, connect(url) as client:
        assert client.infer("affine", rows, headers=owner).as_numpy("Y")[0, 0] == 3
        assert client.get_model_config("affine", headers=reader)["name"] == "affine"
        assert failure(client.infer, "affine", rows).startswith("401 The API key")
        assert failure(client.infer, "affine", rows, headers=reader).startswith("403")
        assert failure(client.get_model_config, "affine", headers=caller).startswith("403")
        assert failure(client.infer, "hidden", rows, headers=owner).startswith("403")
        for name, status in [("affine", "404"), ("free", "403"), ("m", "403")]:
            assert failure(client.infer, name, rows, headers=stranger).startswith(status)
            assert failure(client.get_model_config, name, headers=stranger).startswith(status)
            assert not client.is_model_ready(name, headers=stranger)
        assert client.is_model_ready("affine", headers=caller)
        assert not (client.is_server_live() or client.is_server_ready(headers=stranger))
        with connect(f"{url}/key/key-of-caller") as in_path:
            assert in_path.infer("affine", rows).as_numpy("Y")[0, 0] == 3


def test_the_schema_has_every_field_of_the_clients():
    def fields(message, path=""):
        for field in message.fields:
            values = field.enum_type and tuple(each.name for each in field.enum_type.values)
            is_choice = bool(field.containing_oneof) and len(field.containing_oneof.fields) > 1
            yield path + field.name, field.type, field.is_repeated, is_choice, values
            if field.message_type:
                yield from fields(field.message_type, f"{path}{field.name}.")

    theirs = set(fields(model_config_pb2.ModelConfig.DESCRIPTOR))
    assert theirs - set(fields(schema.message_class().DESCRIPTOR)) == set()
