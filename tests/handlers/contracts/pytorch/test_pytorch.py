import numpy as np
import pytest
import torch
from rehost.configs import LoadError
from support import CSV, NPY, from_npy, npy


@pytest.fixture
def folder(tmp_path):
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 2.0]])
    torch.jit.script(torch.nn.Sequential(layer, torch.nn.Dropout(0.9))).save(tmp_path / "net.pth")
    return tmp_path


def test_the_defaults_serve_torchscript_in_eval_mode(load, folder):
    model = load(folder)
    assert model([[1, 2], [3, 4]]).json == [[5], [11]]
    assert model("1,2.5\n3,4", CSV, accept=CSV).text == "6.0\n11.0\n"
    result = from_npy(model(npy(np.float32([[1, 1]])), NPY, accept=NPY).body)
    assert (result.tolist(), result.dtype) == ([[3]], np.float64)


@pytest.mark.parametrize(
    ("body", "message"), [([[1, 2, 3]], "shape [1, 3]"), ({"a": 1}, "list of numbers")]
)
def test_a_wrong_input_is_the_callers_fault(load, folder, body, message):
    answer = load(folder)(body)
    assert answer.status == 400
    assert message in answer.text


def test_weights_that_are_not_torchscript_ask_for_a_script(load, tmp_path):
    torch.save({}, tmp_path / "a.pt")
    with pytest.raises(LoadError, match="not a TorchScript model"):
        load(tmp_path)
    torch.save({}, tmp_path / "b.pt")
    with pytest.raises(LoadError, match="it has a.pt, b.pt"):
        load(tmp_path)
