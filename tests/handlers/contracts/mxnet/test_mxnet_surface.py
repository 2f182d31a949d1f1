"""All that sagemaker-mxnet-inference-toolkit 1.5 adds to the generic toolkit."""

import numpy as np
import pytest
from support import CSV, JSON, NPY, npy, parsed, write
from support.local import planned
from support.mx import linear

PACKAGE = "sagemaker_mxnet_serving_container"
EVALUATES = f"""
import importlib, os, mxnet as mx
from {PACKAGE} import utils
def transform_fn(model, body, kind, accept): return repr(eval(body))
"""
VALUES = {
    "utils.get_default_context() == mx.cpu()": True,
    "utils.parse_accept('a/b, c/d')": ["a/b", "c/d"],
    "utils.read_data_shapes('model-shapes.json')": (["data"], [("data", [1, 2])]),
    "utils.read_data_shapes('model-shapes.json', preferred_batch_size=None)[1]": [
        ("data", [100, 2])
    ],
}
# The server's own code. Importing one names it.
INTERNAL = ["default_inference_handler", "handler_service", "mxnet_module_transformer", "serving"]
THREADS = [f"MXNET_{pool}_NTHREADS" for pool in ("CPU_WORKER", "CPU_PRIORITY", "KVSTORE_REDUCTION")]
THREADS.append("OMP_NUM_THREADS")
GLUON = """
import mxnet as mx
def model_fn(d): return mx.gluon.SymbolBlock.imports("model-symbol.json", "data", "model-0000.params")
"""


@pytest.fixture
def folder(tmp_path):
    return write(linear(tmp_path), {"code/inference.py": EVALUATES})


def test_every_member_works_or_is_refused_by_name(load, folder):
    model = load(folder)
    for code, expected in VALUES.items():
        assert model(code).text == repr(expected)
    for module in INTERNAL:
        assert f"named '{PACKAGE}.{module}'" in model(f"__import__('{PACKAGE}.{module}')").text
    write(folder, {"code/inference.py": f"from {PACKAGE} import utils, {', '.join(INTERNAL)}"})
    assert (
        sorted(each.split(".")[1] for each in planned(folder).plan.recipe.report.problems)
        == INTERNAL
    )


def test_every_variable(load, folder):
    threads = f"[os.environ[name] for name in {THREADS}]"
    assert load(folder)(threads).text == repr(["1"] * 4)
    assert load(folder, env=dict.fromkeys(THREADS, "2"))(threads).text == repr(["2"] * 4)
    model = load(folder, env={"SAGEMAKER_DEFAULT_MODEL_FIRST_DIMENSION_SIZE": "3"})
    assert model("model.data_shapes[0].shape").text == "(3, 2)"
    # Elastic Inference has no bearing on an answer, so a script must take its path for the CPU.
    model = load(folder, env={"SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT": "true"})
    assert model("os.getenv('SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT')").text == "None"


@pytest.mark.parametrize(("code", "kinds"), [("", [JSON, CSV, NPY]), (GLUON, [JSON, NPY])])
def test_every_content_type_of_a_module_and_of_a_block(load, tmp_path, code, kinds):
    model = load(write(linear(tmp_path), {"code/inference.py": code}))
    bodies = {JSON: "[[1, 2]]", CSV: "1,2", NPY: npy(np.array([[1, 2]]))}
    for kind, body in bodies.items():
        for accept in bodies:
            answer = model(body, kind, accept)
            if kind in kinds and accept in kinds:
                assert np.ravel(parsed(answer.body, accept)).tolist() == [5]
            else:
                assert answer.status == (406 if kind in kinds else 415)
    assert model(b"1", "application/x-npz").status == 415
