"""Small Triton repositories, and the bodies that their models take."""

import json

import numpy as np
import onnx.parser
from rehost.handlers.contracts.triton.tensors import DATATYPES

from . import REPOSITORY, write

GOLDEN = REPOSITORY / "tests/golden/triton"
IMAGE = "785573368785.dkr.ecr.us-east-1.amazonaws.com/sagemaker-tritonserver:24.09-py3"
DEFAULT = "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"
MORE_ARGS = "SAGEMAKER_TRITON_ADDITIONAL_ARGS"
AFFINE = """affine (float[N, K] X) => (float[N, K] Y)
    <float two = {2.0}, float one = {1.0}> { twice = Mul(X, two) Y = Add(twice, one) }"""


def graph(text=AFFINE):
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


def tensor(side, name, data_type="FP32", dims=(-1,), more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{data_type} dims: {list(dims)} {more} }}\n'


X_TO_Y = tensor("input", "X") + tensor("output", "Y")


def script(answer, *, top="", members="", is_async=False):
    """A model.py whose expression `answer` sees `request`, its input `x`, and `requests`."""
    return f"""
import json, numpy as np, triton_python_backend_utils as pb
{top}
def y(values, dtype="f4"): return pb.InferenceResponse([pb.Tensor("Y", np.asarray(values, dtype))])
def x_of(request): return pb.get_input_tensor_by_name(request, "X").as_numpy()
class TritonPythonModel:
    {members}
    {"async " * is_async}def execute(self, requests):
        return [{answer} for request, x in zip(requests, map(x_of, requests))]
"""


def python_model(name, answer="y(x)", config=X_TO_Y, **options):
    return {f"{name}/config.pbtxt": config, f"{name}/1/model.py": script(answer, **options)}


def step(model, inputs, outputs, version=-1):
    maps = [
        f'{side}_map {{ key: "{key}" value: "{value}" }}'
        for side, pairs in [("input", inputs), ("output", outputs)]
        for key, value in pairs.items()
    ]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}'


def ensemble(name, *steps, config=X_TO_Y):
    text = f'platform: "ensemble" {config} ensemble_scheduling {{ {" ".join(steps)} }}'
    return {f"{name}/config.pbtxt": text}


def body(inputs, **more):
    """A JSON request. A list stands for float32."""
    entries = []
    for name, values in inputs.items():
        array = values if isinstance(values, np.ndarray) else np.array(values, "f4")
        entry = {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype]}
        entries.append(entry | {"data": array.ravel().tolist()})
    return json.dumps({"inputs": entries, **more})


def outputs(answer):
    return {
        each["name"]: np.array(each["data"], object).reshape(each["shape"]).tolist()
        for each in answer.json["outputs"]
    }


def small_model(folder):
    """An ONNX model named affine: Y = 2 X + 1, for up to 64 rows of any length, batched."""
    config = f'backend: "onnxruntime" max_batch_size: 64 dynamic_batching {{}} {X_TO_Y}'
    return write(folder, {"affine/config.pbtxt": config, "affine/1/model.onnx": graph()})
