"""Where the family is a guess, what would change a number is refused until `contract` is set."""

import pytest
from rehost.configs import LoadError
from support import CSV, NPY, npy, tiny, write

SAME = "def model_fn(d): pass\ndef predict_fn(data, model): return data\n"


@pytest.mark.parametrize("sign", ["", "import sklearn\n", "import torch\n"])
def test_a_number_that_float32_would_change(script, sign):
    model = script(sign + SAME)
    assert model([0.5, 2**24, 2**40]).json == [0.5, 2**24, 2**40]
    assert model(npy([2**24 + 1]), NPY).json == [2**24 + 1]
    for answer in (model([2**24 + 1]), model("1,16777217", CSV), model([2**60 + 1])):
        assert (answer.status, "`contract`" in answer.text) == (400, True)
    assert script(sign + SAME, contract="sagemaker")([2**24 + 1]).json == [2**24 + 1]
    assert script(sign + SAME, contract="sklearn")([2**24 + 1]).json == [2**24]


def test_a_script_that_hands_its_input_to_an_estimator_needs_no_contract(script):
    code = """
from sklearn.dummy import DummyClassifier
def model_fn(d): return DummyClassifier().fit([[0]], [0])
def predict_fn(data, model): return model.predict_proba(data)
"""
    assert script(code)([2**24 + 1]).json == [[1]]


def test_a_script_that_decodes_for_itself_needs_no_contract(script):
    code = "def model_fn(d): pass\ndef predict_fn(data, model): return [data.std(), data[0]]\n"
    code += "import json, numpy\ndef input_fn(body, kind): return numpy.array(json.loads(body))"
    assert script(code)([2**24 + 1]).json == [0, 2**24 + 1]


def test_a_spread_that_differs_between_an_array_and_a_tensor(script):
    code = "def model_fn(d): pass\ndef predict_fn(data, model): return data.var()\n"
    with pytest.raises(LoadError, match="spread of `data`.*`contract`"):
        script(code)
    assert script(code, contract="sklearn")([1, 3]).json == 1
    assert script("import torch\n" + code)([1, 3]).json == 2


def test_a_model_that_can_be_called_and_has_predict(script):
    code = """
import torch
class Net(torch.nn.Module):
    def forward(self, rows): return rows
    def predict(self, rows): return rows.argmax(1)
def model_fn(d): return Net()
"""
    assert script(code)([[1, 3]]).json == [[1, 3]]
    with pytest.raises(LoadError, match="calls its `predict`.*`contract`"):
        script("import joblib" + code)
    assert script("import joblib" + code, contract="sklearn")([[1, 3]]).json == [1]


def test_bare_numbers_for_a_script_that_either_container_could_have_run(load, tmp_path):
    code = "import torch, transformers\n" + SAME
    write(tiny.encoder(tmp_path, "bert", "AutoModel"), {"code/inference.py": code})
    model = load(tmp_path)
    assert model({"inputs": [0.1]}).json == {"inputs": [0.1]}
    answer = model([[0.1]])
    assert (answer.status, "pytorch or huggingface" in answer.text) == (400, True)
    assert load(tmp_path, contract="huggingface")([[0.1]]).json == [[0.1]]
