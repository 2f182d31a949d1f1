"""The stock model code that the peers run, and the reference."""

import io
import json
import os
import runpy
from collections.abc import Callable
from typing import Any

Predictor = Callable[[list[bytes]], list[Any]]


def from_environment() -> Predictor:
    return build(
        *(os.environ[f"BENCH_{name}"] for name in ("WORKLOAD", "MODEL", "SCRIPT", "THREADS"))
    )


def build(workload: str, model_dir: str, script: str, threads: str) -> Predictor:
    if workload == "echo":
        return lambda bodies: [json.loads(body) for body in bodies]
    if workload.startswith(("forest", "xgboost")):
        return _tabular(workload, model_dir)
    import torch
    import transformers
    from PIL import Image

    torch.set_num_threads(int(threads))
    if workload == "sentences":
        hooks = runpy.run_path(script)
        model = hooks["model_fn"](model_dir)

        def embed(bodies: list[bytes]) -> list[Any]:
            vectors = hooks["predict_fn"]({"inputs": _texts(bodies)}, model)["vectors"]
            return [{"vectors": [vector]} for vector in vectors]

        return embed
    if workload in ("resnet", "vit"):
        pipe: Any = transformers.pipeline("image-classification", model_dir)
        return lambda bodies: pipe(
            [Image.open(io.BytesIO(body)).convert("RGB") for body in bodies], batch_size=len(bodies)
        )
    if workload.startswith("distilgpt2"):
        pipe = transformers.pipeline("text-generation", model_dir)
        # Each text has its own length, so a pipeline cannot take two in one call.
        return lambda bodies: [
            pipe(each["inputs"], **each["parameters"]) for each in map(json.loads, bodies)
        ]
    pipe = transformers.pipeline("text-classification", model_dir)

    def classify(bodies: list[bytes]) -> list[Any]:
        if len(bodies) == 1:
            return [pipe(_texts(bodies)[0])]
        return [[result] for result in pipe(_texts(bodies), batch_size=len(bodies))]

    return classify


def _tabular(workload: str, model_dir: str) -> Predictor:
    import numpy

    def rows(bodies: list[bytes]) -> Any:
        return numpy.array([list(map(float, body.split(b","))) for body in bodies], numpy.float32)

    if workload == "xgboost":
        import xgboost

        booster = xgboost.Booster({"nthread": 1}, model_file=f"{model_dir}/model.json")
        return lambda bodies: booster.predict(xgboost.DMatrix(rows(bodies), nthread=1)).tolist()
    import joblib

    forest = joblib.load(f"{model_dir}/model.joblib")
    return lambda bodies: forest.predict(rows(bodies))[:, None].tolist()


def _texts(bodies: list[bytes]) -> list[str]:
    return [json.loads(body)["inputs"] for body in bodies]
