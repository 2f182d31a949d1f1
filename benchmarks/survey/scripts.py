"""The survey's models for the contracts that run a user's script or saved model."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import joblib
import numpy as np
import torch
import transformers
import xgboost
from rehost import sources
from support import ASSETS, CSV, REPOSITORY, SENTIMENT, built_in, cortex, mx, neo, releases, write

from .. import tabular
from ..commands import application
from .case import Case, row_bodies, table, text_bodies

_SAGEMAKER = """
    def model_fn(folder): pass
    def predict_fn(rows, model): return rows.reshape(-1, 30).sum(1)
"""
_SKLEARN = """
    import joblib
    def model_fn(folder): return joblib.load(folder + "/model.joblib")
    def predict_fn(rows, model): return model.predict(rows.reshape(-1, 30))
"""
_MMS = """
    import json
    def handle(data, context):
        return data and [json.dumps(list(map(sum, each["body"]))) for each in data]
"""
_CORTEX = """
    class PythonPredictor:
        def __init__(self, config): pass
        def predict(self, payload): return list(map(sum, payload))
"""
_FLASK = """
    import flask
    app = flask.Flask(__name__)
    app.get("/ping", endpoint="ping")(lambda: "")
    app.post("/invocations")(lambda: list(map(sum, flask.request.json)))
"""
_PROGRAM = """
    import os, uvicorn
    from app import app
    port = int(os.environ["SAGEMAKER_BIND_TO_PORT"])
    uvicorn.run(app, port=port, interface="wsgi", access_log=False)
"""


def _json(rows: np.ndarray) -> str:
    return json.dumps(rows.tolist())


def _sums(body: str) -> list[float]:
    return list(map(sum, json.loads(body)))


def _numbers(answer: bytes) -> list[float]:
    return list(map(float, answer.replace(b",", b" ").split()))


def summing_cases(home: Path) -> Iterator[Case]:
    """These models only sum each row, so nearly all of their time is the server's."""
    yield Case(
        "SageMaker script, CSV",
        application("sagemaker", write(home / "sagemaker", {"inference.py": _SAGEMAKER})),
        row_bodies(built_in.csv),
        lambda body: table(body).sum(1).tolist(),
        CSV,
    )
    flask = write(home / "flask", {"app.py": _FLASK, "program.py": _PROGRAM})
    project = cortex.project(home / "cortex", [cortex.predictor("cortex")], {"p.py": _CORTEX})
    applications = {
        "TorchServe handler": application("mms", write(home / "mms", {"inference.py": _MMS})),
        "Cortex predictor": application("cortex", project),
        "Flask application": application("web", flask, app="app:app"),
        "Own program": application("command", flask, command=[sys.executable, "program.py"]),
    }
    for title, each in applications.items():
        yield Case(f"{title}, JSON", each, row_bodies(_json), _sums)


def tree_cases(home: Path) -> Iterator[Case]:
    tabular.save_forest(folder := write(home / "sklearn", {"inference.py": _SKLEARN}))
    forest = joblib.load(folder / "model.joblib")
    yield Case(
        "scikit-learn forest, CSV",
        application("sklearn", folder),
        row_bodies(built_in.csv),
        lambda body: forest.predict(table(body)).tolist(),
        CSV,
        image="sagemaker-scikit-learn:1.4-2",
    )
    tabular.save_xgboost(folder := write(home / "xgboost", {}))
    booster = xgboost.Booster(model_file=folder / "model.json")
    yield Case(
        "XGBoost, CSV",
        application("xgboost", folder),
        row_bodies(built_in.csv),
        lambda body: booster.predict(xgboost.DMatrix(table(body))).tolist(),
        CSV,
        _numbers,
        image="sagemaker-xgboost:3.2-0",
    )
    yield Case(
        "Neo trees, CSV",
        application("neo", neo.trees(home / "neo")),
        row_bodies(built_in.csv, width=3),
        lambda body: (table(body) @ np.float32([1, 2, 3])).tolist(),
        CSV,
        _numbers,
    )


def network_cases(home: Path) -> Iterator[Case]:
    network = torch.nn.Sequential(
        torch.nn.Linear(30, 256), torch.nn.ReLU(), torch.nn.Linear(256, 3)
    )
    torch.jit.script(network.requires_grad_(False)).save(write(home / "torch", {}) / "model.pt")
    yield Case(
        "TorchScript, JSON",
        application("pytorch", home / "torch"),
        row_bodies(_json),
        lambda body: network(torch.tensor(json.loads(body))).tolist(),
        image=releases.PYTORCH,
    )
    cortex.saved_model(home / "tensorflow/1")
    yield Case(
        "TensorFlow, JSON",
        application("tensorflow", home / "tensorflow"),
        row_bodies(lambda rows: json.dumps({"instances": rows.ravel().tolist()})),
        lambda body: {"predictions": (2 * np.float32(json.loads(body)["instances"])).tolist()},
        image="tensorflow-inference:2.20-cpu",
    )
    yield Case(
        "MXNet, JSON",
        application("mxnet", mx.linear(home / "mxnet")),
        row_bodies(_json, width=2),
        lambda body: (np.float32(json.loads(body)) @ np.float32([[1], [2]])).tolist(),
        image="mxnet-inference:1.9.0-cpu-py38",
    )
    pipeline = transformers.pipeline(
        "text-classification", str(sources.fetch(SENTIMENT, {}, 10**10))
    )
    yield Case(
        "Hugging Face, DistilBERT",
        application("huggingface", SENTIMENT),
        text_bodies(),
        lambda body: pipeline(json.loads(body)["inputs"]),
    )


def model_builder_case(home: Path) -> Case:
    builder = shutil.copy(REPOSITORY / "tests/support/build_with_sdk.py", write(home / "sdk", {}))
    subprocess.run([ASSETS / "sdk3/bin/python", builder, home / "sdk"], check=True)
    return Case(
        "ModelBuilder, JSON",
        application("model-builder", home / "sdk/sklearn"),
        row_bodies(_json, width=1),
        lambda body: (3 * np.ravel(json.loads(body))).tolist(),
    )


def cases(home: Path) -> Iterator[Case]:
    for make in (summing_cases, tree_cases, network_cases):
        yield from make(home)
    yield model_builder_case(home)
