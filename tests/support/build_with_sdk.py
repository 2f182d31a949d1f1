"""Run by a real SageMaker SDK: writes ModelBuilder archives into the folder given."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas
import torch
import xgboost
from sagemaker.serve.builder.schema_builder import SchemaBuilder
from sagemaker.serve.detector.pickler import save_pkl, save_xgboost
from sagemaker.serve.marshalling.custom_payload_translator import CustomPayloadTranslator
from sagemaker.serve.model_server.multi_model_server.prepare import prepare_for_mms
from sagemaker.serve.spec.inference_spec import InferenceSpec
from sklearn.linear_model import LinearRegression


class Twice(InferenceSpec):
    def load(self, model_dir):
        return 2

    def invoke(self, input_object, model):
        return input_object * model


class Steps(InferenceSpec):
    def load(self, model_dir):
        with open("/opt/ml/model/factor.txt") as file:
            return int(file.read())

    def preprocess(self, input_data):
        return np.array(input_data["values"])

    def invoke(self, input_object, model):
        return input_object * model

    def postprocess(self, predictions):
        return {"result": predictions}


class Bracketed(Twice):
    def postprocess(self, predictions):
        return f"({predictions})"


class Native(Twice):
    def load(self, model_dir):
        import ctypes

        return ctypes.CDLL("libouter.so").outer()


class Reversed(CustomPayloadTranslator):
    def serialize_payload_to_bytes(self, payload):
        return payload[::-1].encode()

    def deserialize_payload_from_stream(self, stream):
        return stream.read().decode()[::-1]


class Shouted(Reversed):
    def serialize_payload_to_bytes(self, payload):
        return payload.upper().encode()


class Labelled(Reversed):
    def deserialize(self, stream, content_type=None):
        return f"{content_type} "

    def serialize(self, payload, content_type=None):
        return f"{payload}{content_type}".encode()


def xgboost_name():
    try:
        from sagemaker.serve.constants import Framework
    except ImportError:
        return "xgboost"
    return Framework.XGBOOST


rows, frame, tensor = np.eye(2), pandas.DataFrame({"a": [1], "b": [2]}), torch.ones(1, 2)
subjects = {
    "json": (Steps(), SchemaBuilder({"values": [1]}, {"result": [1]})),
    "numpy": (Twice(), SchemaBuilder(rows, rows)),
    "text": (Twice(), SchemaBuilder("a", "aa")),
    "stepped": (Bracketed(), SchemaBuilder("a", "aa")),
    "bytes": (Twice(), SchemaBuilder(b"a", b"aa")),
    "frame": (Twice(), SchemaBuilder(frame, frame)),
    "native": (Native(), SchemaBuilder("a", "aa")),
    "translated": (Twice(), SchemaBuilder("a", "aa", Reversed(), Shouted())),
    "labelled": (Twice(), SchemaBuilder("a", "aa", Labelled(), Labelled())),
    "tensor": (torch.nn.Dropout(0.9), SchemaBuilder(tensor, tensor)),
    "sklearn": (LinearRegression().fit([[0], [1]], [0, 3]), SchemaBuilder([[1]], [1])),
    "xgboost": (xgboost_name(), SchemaBuilder(rows, rows)),
    "schema-only": SchemaBuilder([1], [1]),
}
keys = {}
for name, stored in subjects.items():
    root = Path(sys.argv[1], name)
    save_pkl(root / "code", stored)
    if name == "xgboost":
        save_xgboost(
            root / "code", xgboost.XGBRegressor(base_score=7, learning_rate=0).fit(rows, [7, 7])
        )
    (root / "factor.txt").write_text("3")
    keys[name] = prepare_for_mms(
        model_path=str(root),
        shared_libs=[],
        dependencies={"auto": False},
        session=None,
        image_uri="none",
    )
Path(sys.argv[1], "keys.json").write_text(json.dumps(keys))
