"""Scripts that lean on their container's toolkit."""

import json
import pickle
import re
import sys
import types

import pytest
from rehost.cli.check import findings
from rehost.configs import LoadError
from support import JSON, SENTIMENT, tiny, write
from support.local import planned

HOOKS = "def model_fn(d): return 3\ndef predict_fn(data, model): return data * model\n"
SERVICE = """
from sagemaker_inference.default_handler_service import DefaultHandlerService
class Service(DefaultHandlerService):
    def handle(self, data, context): return super().handle(data, context)
"""


@pytest.mark.parametrize("handler", ["service", "sagemaker_inference.default_handler_service"])
def test_a_handler_service_runs_the_scripts_hooks(script, handler):
    assert script(HOOKS, {"code/service.py": SERVICE}, env={"SAGEMAKER_HANDLER": handler})(
        [1, 2]
    ).json == [3, 6]


def test_the_toolkits_helpers(script):
    code = """
from sagemaker_inference import environment, utils
from sagemaker_huggingface_inference_toolkit.transformers_utils import _is_gpu_available
from sagemaker_mxnet_serving_container.utils import get_default_context, read_data_shapes
def model_fn(d): pass
def transform_fn(m, b, c, a, context):
    kind = utils.retrieve_content_type_header(context.get_all_request_header(0))
    return [kind, environment.Environment().module_name, _is_gpu_available(), str(get_default_context()), read_data_shapes("s.json")]
"""
    model = script(code, {"s.json": '[{"name": "x", "shape": [9, 2]}]'})
    assert model("1").json == [JSON, "inference", False, "cpu(0)", [["x"], [["x", [1, 2]]]]]


def test_an_archives_own_copy_of_a_toolkit_wins(script):
    code = "from sagemaker_inference import OWN\ndef model_fn(d): pass\ndef transform_fn(m, b, c, a): return OWN"
    assert script(code, {"code/sagemaker_inference/__init__.py": "OWN = [7]"})("1").json == [7]


def test_a_subclass_of_hugging_faces_service(load, tmp_path):
    code = """
from sagemaker_huggingface_inference_toolkit.handler_service import HuggingFaceHandlerService
class Service(HuggingFaceHandlerService):
    def postprocess(self, prediction, accept, context=None): return prediction[0]["label"]
"""
    write(
        tiny.encoder(tmp_path, "bert", "AutoModelForSequenceClassification"), {"service.py": code}
    )
    assert load(tmp_path, env={"SAGEMAKER_HANDLER": "service"})({"inputs": "a"}).text.startswith(
        "LABEL_"
    )


def test_hugging_face_gives_the_context_under_any_name(load, tmp_path):
    code = "def predict_fn(data, model, extra=None): return extra.get_request_header(0, 'X-Mine')\n"
    code += "def output_fn(prediction, accept, suffix='!'): return prediction + suffix"
    model = load(SENTIMENT, script=str(write(tmp_path, {"s.py": code}) / "s.py"))
    assert model({}, headers={"x-mine": "yes"}).text == "yes!"


def test_a_script_whose_model_takes_tensors_gets_pytorchs_defaults(load, tmp_path):
    code = """
import torch, transformers
class Pooled(torch.nn.Module):
    def forward(self, ids): return self.bert(ids.long())[1].shape
def model_fn(d):
    model = Pooled()
    model.bert = transformers.AutoModel.from_pretrained(d)
    return model
"""
    write(tiny.encoder(tmp_path, "bert", "AutoModel"), {"code/inference.py": code})
    assert load(tmp_path)([[5, 6]]).json == [1, 32]
    assert planned(tmp_path).plan.contract == "pytorch"


@pytest.mark.parametrize("home", ["inference.py", "train.py"])
def test_a_class_that_was_pickled_as_part_of_main(spawn, tmp_path, monkeypatch, home):
    defined = "class Scale:\n    def predict(self, rows): return rows * self.factor\n"
    main = types.ModuleType("__main__")
    exec(defined, vars(main))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", main)
        saved = main.Scale()
        saved.factor = 2
        content = pickle.dumps(saved)
    files = {
        "inference.py": "import joblib\ndef model_fn(d): return joblib.load(d + '/m.pkl')\n",
        "train.py": "",
    }
    files[home] += defined + "if __name__ == '__main__': raise SystemExit"
    assert spawn(write(tmp_path, {**files, "m.pkl": content}))([[1, 2]]).json == [[2, 4]]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("np.float(body)", 500),
        ("np.gone", 500),
        ("raise RuntimeError('CUDA error: busy')", 500),
        ("float(body)", 400),
    ],
)
def test_a_fault_of_the_model_in_input_fn_is_not_the_callers(script, line, status):
    assert (
        script(f"import numpy as np\n{HOOKS}def input_fn(body, kind): {line}")("x").status == status
    )


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"inference.py": "x = 1"}, "must define model_fn"),
        ({"inference.py": "def model_fn(d): pass"}, "must define predict_fn or transform_fn"),
        ({"inference.py": "import torch"}, "needs model.pt"),
        ({"inference.py": "import sklearn"}, "must define model_fn"),
        ({"m.joblib": ""}, "needs a script with model_fn.*sourcedir.tar.gz"),
        ({"cortex.yaml": "- name: a\n\tpredictor: {}"}, "cortex.yaml cannot be read"),
        (
            {
                "MAR-INF/MANIFEST.json": json.dumps(
                    {"model": {"handler": "h.py", "configFile": "c.yaml"}}
                ),
                "c.yaml": "continuousBatching: true",
                "h.py": "def handle(data, context): pass",
            },
            "continuousBatching",
        ),
    ],
)
def test_check_tells_what_cannot_load(load, tmp_path, files, reason):
    (found,) = findings.examine_named([("test", {"source": str(write(tmp_path, files))})])
    assert re.search(reason, found.problems[0])
    with pytest.raises(LoadError):
        load(tmp_path)
