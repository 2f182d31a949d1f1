"""`check` agrees with the load on each sample archive, and each way out that it names works."""

import json
import re
import shutil

import pytest
from rehost.cli.check import findings
from rehost.configs import LoadError
from support import CSV, REPOSITORY, close_to, releases, write

INPUTS = REPOSITORY / "tests/inputs"
ROWS = [[0.9, 0.1, 0.5], [0.1, 0.9, 0.5]]
SKLEARN, TENSORFLOW = "sagemaker-scikit-learn:1.2-1", "tensorflow-inference:2.13-cpu"


def quoted(pattern):
    """The setting that a message spells out."""
    return lambda message, folder: re.search(pattern, message).groupdict()


def pin_from_the_message(message, folder):
    return {"requirements": re.search(r"`requirements: \[(.*?)\]`", message)[1].split(", ")}


def script_from_the_message(message, folder):
    lines = re.findall(r"`(import .*?|def .*?)`", message)
    write(folder, {"code/inference.py": "\n".join(lines)})
    return re.search(r"`contract: (?P<contract>\w+)`", message).groupdict()


def script_that_builds_the_model(message, folder):
    assert "`script`" in message
    code = """
import torch
def model_fn(d):
    weights = torch.load(d + "/model.pth")
    weight, bias = weights.values()
    model = torch.nn.Linear(*weight.shape[::-1])
    model.load_state_dict({"weight": weight, "bias": bias})
    return model
"""
    return {"script": str(write(folder.parent, {"serve.py": code}) / "serve.py")}


def hooks_without_the_image(message, folder):
    advice = re.search(r"remove `image`.* set (?P<name>\w+)=(?P<value>\S+) in `env`", message)
    return {"image": None, "env": {advice["name"]: advice["value"]}}


# By folder: its settings, and what a user does about the error, if one is right.
CASES = {
    "flask_neighbour": ({}, quoted(r"`app: (?P<app>\S+)`")),
    "keras2_savedmodel": ({}, None),
    "mixed_sklearn": ({}, None),
    "numpy2_under_image": ({"image": SKLEARN}, pin_from_the_message),
    "sklearn020": ({}, pin_from_the_message),
    "state_dict_only": ({}, script_that_builds_the_model),
    "tf_image_with_hooks": ({"image": TENSORFLOW}, hooks_without_the_image),
    "xgb214_classifier": ({}, None),
    "xgb_protocol0": ({}, None),
    "xgb_wrapper_pickle": ({}, script_from_the_message),
}


def problems(source, args):
    (finding,) = findings.examine_named([("model", {"source": str(source), **args})])
    return finding.problems


@pytest.mark.parametrize("name", sorted(path.name for path in INPUTS.iterdir() if path.is_dir()))
def test_an_archive_is_served_as_it_is_or_as_its_error_says(spawn, tmp_path, monkeypatch, name):
    for variable, value in releases.PIP.items():
        monkeypatch.setenv(variable, value)
    source, (args, follow) = shutil.copytree(INPUTS / name, tmp_path / name), CASES[name]
    if follow:
        (message,) = problems(source, args)
        with pytest.raises(LoadError):
            spawn(source, **args)
        args = args | follow(message, source)
    assert problems(source, args) == []
    model = spawn(source, **args)
    if name == "xgb_protocol0":
        reply = model("\n".join(",".join(map(str, row)) for row in ROWS), CSV)
        found = list(map(float, re.split(r"[,\n]", reply.text.strip())))
    elif name == "keras2_savedmodel":
        found = model({"instances": ROWS}).json["predictions"]
    else:
        reply = model(ROWS)
        assert reply.status == 200, reply.text
        found = reply.text if name == "flask_neighbour" else reply.json
    if (recorded := INPUTS / f"{name}.expected.json").exists():
        assert found == close_to(json.loads(recorded.read_text())["expected"])
    else:
        assert found == "right" if name == "flask_neighbour" else len(found) == len(ROWS)
