"""The stock model code that LitServe, TorchServe and plain Ray Serve run, and the reference."""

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
    import torch
    import transformers
    from PIL import Image

    torch.set_num_threads(int(threads))
    if workload == "minilm":
        hooks = runpy.run_path(script)
        model = hooks["model_fn"](model_dir)

        def embed(bodies: list[bytes]) -> list[Any]:
            vectors = hooks["predict_fn"]({"inputs": _texts(bodies)}, model)["vectors"]
            return [{"vectors": [vector]} for vector in vectors]

        return embed
    if workload == "resnet":
        pipe: Any = transformers.pipeline("image-classification", model_dir)
        return lambda bodies: pipe(
            [Image.open(io.BytesIO(body)).convert("RGB") for body in bodies], batch_size=len(bodies)
        )
    pipe = transformers.pipeline("text-classification", model_dir)

    def classify(bodies: list[bytes]) -> list[Any]:
        if len(bodies) == 1:
            return [pipe(_texts(bodies)[0])]
        return [[result] for result in pipe(_texts(bodies), batch_size=len(bodies))]

    return classify


def _texts(bodies: list[bytes]) -> list[str]:
    return [json.loads(body)["inputs"] for body in bodies]
