"""Real ONNX and TensorFlow models, and Cortex projects of every generation around them."""

import numpy as np
import yaml

from . import write


def onnx_model(path, factor=2.0, rows=None):
    """y = factor * x, for rows of two values."""
    from onnx import TensorProto, helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, 2]) for name in "xy")
    weight = numpy_helper.from_array(np.array(factor, np.float32), "factor")
    graph = helper.make_graph(
        [helper.make_node("Mul", ["x", "factor"], ["y"])], "scale", [x], [y], [weight]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return write(path.parent, {path.name: model.SerializeToString()}) / path.name


def saved_model(folder, factor=2.0):
    import tensorflow as tf

    module = tf.Module()
    module.factor = tf.Variable(factor)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32, "x")])
    def predict(x):
        return {"y": x * module.factor}

    @tf.function(input_signature=[tf.TensorSpec([None, 1], tf.float32, "x")])
    def kinds(x):
        return {
            "f": x,
            "nan": x / 0 * 0,
            "id": tf.cast(x, tf.int64),
            "small": tf.cast(x, tf.uint8),
            "name": tf.constant("cat"),
        }

    tf.saved_model.save(module, str(folder), {"serving_default": predict, "kinds": kinds})
    return folder


def project(folder, apis, files=None):
    return write(folder, {"cortex.yaml": yaml.safe_dump(apis), **(files or {})})


def predictor(name="api", kind="RealtimeAPI", **keys):
    return {"name": name, "kind": kind, "predictor": {"type": "python", "path": "p.py", **keys}}


_CODE = {
    "old.py": """
        def pre_inference(sample, metadata):
            assert metadata
            return {"x": sample["in"]}
        def post_inference(prediction, metadata):
            return {"out": prediction["y"] if isinstance(prediction, dict) else prediction[0][0]}
    """,
    "hooks.py": """
        import old
        def pre_inference(sample, signature, metadata): return {"x": sample[metadata["key"]]}
        def post_inference(prediction, signature, metadata): return old.post_inference(prediction, signature)
    """,
    "functions.py": """
        import onnxruntime
        def init(model_path, metadata):
            assert model_path.endswith("/scale.onnx")
            metadata["session"] = onnxruntime.InferenceSession(model_path)
        def predict(sample, metadata):
            return {"out": metadata["session"].run([], {"x": [sample["in"]]})[0][0]}
    """,
    "classes.py": """
        class ONNXPredictor:
            def __init__(self, onnx_client, config): self.client = onnx_client
            def predict(self, payload): return {"out": self.client.predict(payload["in"], "m")[0][0]}
        class TensorFlowPredictor:
            def __init__(self, config, tensorflow_client): self.client = tensorflow_client
            def predict(self, payload): return {"out": self.client.predict({"x": payload["in"]}, "m")["y"]}
        class Handler:
            def __init__(self, tensorflow_client, config): self.client = tensorflow_client
            handle_post = TensorFlowPredictor.predict
    """,
}


def generations(folder):
    """One project whose every API answers {"in": [1, 2]} with {"out": [2, 4]}."""
    onnx_model(folder / "models/scale.onnx")
    saved_model(folder / "models/tf/1")
    apis = [{"kind": "deployment", "name": "old"}]
    for runtime, path in (("onnx", "models/scale.onnx"), ("tensorflow", "models/tf")):
        code = {"type": runtime, "path": "classes.py"}
        hooks = {"model": path, "request_handler": "hooks.py", "metadata": {"key": "in"}}
        apis += [
            {"name": f"{runtime}-9", "kind": "api", "model": path, "request_handler": "old.py"},
            {"name": f"{runtime}-11", "kind": "api", runtime: hooks},
            {"name": f"{runtime}-12", "kind": "api", "predictor": code | {"model": path}},
            {
                "name": f"{runtime}-18",
                "predictor": code | {"models": [{"name": "m", "model_path": path}]},
            },
            {
                "name": f"{runtime}-25",
                "kind": "RealtimeAPI",
                "predictor": code | {"models": {"path": path}},
            },
        ]
    apis += [
        {
            "name": "functions",
            "kind": "api",
            "predictor": {"path": "functions.py", "model": "models/scale.onnx"},
        },
        {
            "name": "handler",
            "kind": "RealtimeAPI",
            "handler": code | {"models": {"paths": [{"name": "m", "path": path}]}},
        },
    ]
    project(folder, apis, _CODE)
    return [api["name"] for api in apis[1:]]
