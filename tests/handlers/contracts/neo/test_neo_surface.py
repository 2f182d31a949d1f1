"""All that Neo's three serving templates (image classification, XGBoost, a script) take and give."""

import pytest
from PIL import Image
from rehost.configs import LoadError
from support import CSV, JSON, image_bytes, neo, write
from support.local import planned

SCRIPT = """
import numpy as np
def neo_preprocess(payload, content_type):
    global seen
    seen = payload, content_type
    return np.ones((1, 3))
def neo_postprocess(result):
    return eval(seen[0]) if seen[1] == "text/x-python" else (repr(seen[0]), "text/plain")
"""
# What Multi Model Server made of a body before the script saw it.
PAYLOADS = {
    CSV: (b"1,2", "1,2"),
    JSON: (b'{"a": 1}', {"a": 1}),
    "application/x-npy": (b"\x93", bytearray(b"\x93")),
    "application/x-www-form-urlencoded": (b"data=a", bytearray(b"a")),
}
RESULTS = {
    "'é', 'text/plain'": ("é".encode(), "text/plain"),
    "b'\\xff', 'a/b'": (b"\xff", "a/b"),
    "bytearray(b'a'), 'a/b'": (b"a", "a/b"),
    "[{'a': 1}, 'a/b']": (b'{\n  "a": 1\n}', "a/b"),
    "result.tolist()[0], 'a/b'": (b"[\n  6.0\n]", "a/b"),
}
NO_BEARING = {
    "TVM_BIND_THREADS": ("0", "it only pins threads to cores"),
    "TREELITE_BIND_THREADS": ("0", "it only pins threads to cores"),
    "TVM_NUM_THREADS": ("1", "it only sizes a pool"),
    "AWS_REGION": ("eu-west-1", "it only tells where the script's bucket is"),
    "SAGEMAKER_REGION": ("eu-west-1", "it only tells where the script's bucket is"),
    "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": (JSON, "the templates never read Accept"),
    "USE_GPU": ("true", "only 1 asks for a GPU"),
}
# test_neo.py has SAGEMAKER_SUBMIT_DIRECTORY.


def test_every_type_of_payload_and_of_result(load, tmp_path):
    model = load(write(neo.trees(tmp_path), {"code/s.py": SCRIPT}))
    for kind, (body, expected) in PAYLOADS.items():
        assert model(body, kind).text == repr(expected)
    for code, expected in RESULTS.items():
        answer = model(code, "text/x-python")
        assert (answer.body, answer.content_type) == expected
    assert "must return (body, content_type)" in model("'a'", "text/x-python").text


def test_every_content_type_of_the_built_in_models(load, tmp_path):
    model = load(neo.trees(tmp_path / "trees"))
    for body, kind in ("1,1,1", CSV), *(("0:1 1:1 2:1", f"text/{x}libsvm") for x in ("", "x-")):
        assert float(model(body, kind, JSON).text) == 6
    assert JSON in model("[1]", JSON).text

    neo.classifier(tmp_path / "image", (1, 1, 2, 2))
    shapes = {"model-shapes.json": '[{"name": "data", "shape": [1, 1, 2, 2]}]'}
    model, black = load(write(tmp_path / "image", shapes)), image_bytes(Image.new("RGB", (3, 3)))
    for kind in "image/jpeg", "image/png", "application/x-image":
        assert model(black, kind).json == pytest.approx([1 / 3] * 3)
    assert "image/gif" in model(black, "image/gif").text


def test_every_variable(load, tmp_path):
    folder = neo.trees(tmp_path)
    env = {name: value for name, (value, _) in NO_BEARING.items()}
    assert float(load(folder, env=env)("1,1,1", CSV).text) == 6
    assert planned(folder, env=env).args.gpus_per_replica == 0
    neo.classifier(tmp_path / "graph", (1, 3))
    write(tmp_path / "graph", {"code/s.py": SCRIPT})
    assert planned(tmp_path / "graph", env={"USE_GPU": "1"}).args.gpus_per_replica == 1


@pytest.mark.parametrize("package", ["neomx", "neopytorch", "neotensorflow"])
def test_the_later_images_packages_are_refused_by_name(tmp_path, package):
    with pytest.raises(LoadError, match=f"imports {package}"):
        planned(write(neo.trees(tmp_path), {"code/inference.py": f"import {package}"}))
