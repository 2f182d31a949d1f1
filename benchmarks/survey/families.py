"""The survey's models for the contracts that stand in for a whole server or algorithm."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from rehost import sources
from sentence_transformers import SentenceTransformer
from sklearn.neighbors import KNeighborsRegressor
from support import CSV, built_in, lmi, mlflow_models, releases, tei, tgi, triton

from .. import tabular
from ..commands import application
from .case import Case, row_bodies, table, text_bodies, words

NEW_TOKENS = 20
_GPT2 = "hf://distilbert/distilgpt2"


def _predictions(key: str, values: np.ndarray) -> dict[str, Any]:
    return {"predictions": [{key: value} for value in values.tolist()]}


def built_in_cases(home: Path) -> Iterator[Case]:
    weights, points = tabular.rows(1, 2)[0], tabular.rows(20_000, 3)
    linear = application("linear", built_in.linear(home / "linear", weights[:, None], [0]))
    yield Case(
        "Linear Learner, CSV",
        linear,
        row_bodies(built_in.csv),
        lambda body: _predictions("score", table(body) @ weights),
        CSV,
    )
    yield Case(
        "Linear Learner, JSON",
        linear,
        row_bodies(lambda rows: json.dumps(built_in.dense(rows))),
        lambda body: _predictions(
            "score", np.array([row["features"] for row in json.loads(body)["instances"]]) @ weights
        ),
    )
    nearest = KNeighborsRegressor(10).fit(points, points[:, 0])
    yield Case(
        "k-NN of 20,000 points, CSV",
        application("knn", built_in.knn(home / "knn", points, points[:, 0], 10, "regressor")),
        row_bodies(built_in.csv, 1000),
        lambda body: _predictions("predicted_label", nearest.predict(table(body))),
        CSV,
    )


def triton_case(home: Path) -> Case:
    def plain(body: str) -> dict[str, Any]:
        (given,) = json.loads(body)["inputs"]
        data = (2 * np.array(given["data"], np.float32) + 1).tolist()
        output = given | {"name": "Y", "data": data}
        return {"model_name": "affine", "model_version": "1", "outputs": [output]}

    large = tabular.rows(10_000, 1).reshape(50, -1).astype(np.float32)
    bodies = {"30 values": large[:1, :30], "300,000 values": large}
    return Case(
        "Triton, ONNX, JSON",
        application("affine", triton.small_model(home / "triton"), image=triton.IMAGE),
        {size: triton.body({"X": values}) for size, values in bodies.items()},
        plain,
    )


def mlflow_case(home: Path) -> Case:
    sizes = {"1 row": 1, "10,000 rows": 10_000}
    return Case(
        "MLflow 3, JSON",
        application("mlflow", mlflow_models.write_model(home / "mlflow"), env=releases.PIP),
        {size: json.dumps({"inputs": tabular.rows(n, 1).tolist()}) for size, n in sizes.items()},
        lambda body: {"predictions": np.sum(json.loads(body)["inputs"], axis=1).tolist()},
    )


def tei_cases() -> Iterator[Case]:
    model = SentenceTransformer(str(sources.fetch(tei.MINILM, {}, 10**10)), device="cpu")
    served, bodies = application("tei", tei.MINILM, image=tei.image()), text_bodies()
    yield Case(
        "TEI, MiniLM", served, bodies, lambda b: model.encode(json.loads(b)["inputs"]).tolist()
    )
    yield Case(
        "TEI, OpenAI's embeddings",
        served,
        {
            size: body.replace('"inputs"', '"model": "tei", "input"')
            for size, body in bodies.items()
        },
        lambda body: model.encode(json.loads(body)["input"]).tolist(),
        read=lambda answer: [each["embedding"] for each in json.loads(answer)["data"]],
        path="/v1/embeddings",
    )


def generation_cases() -> Iterator[Case]:
    folder = sources.fetch(_GPT2, {}, 10**10)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    parameters = {"max_new_tokens": NEW_TOKENS, "return_full_text": False}

    def plain(body: str) -> dict[str, str]:
        prompt = tokenizer(json.loads(body)["inputs"], return_tensors="pt")
        (ids,) = model.generate(**prompt, max_new_tokens=NEW_TOKENS, pad_token_id=0)
        return {"generated_text": tokenizer.decode(ids[-NEW_TOKENS:])}

    bodies = {
        f"{count} words": json.dumps({"inputs": words(count), "parameters": parameters})
        for count in (10, 900)
    }
    under_tgi = application("tgi", _GPT2, image=tgi.image("2.0.1"))
    yield Case("TGI, distilgpt2", under_tgi, bodies, lambda body: [plain(body)])
    streamed = {
        size: json.dumps(json.loads(body) | {"stream": True}) for size, body in bodies.items()
    }
    yield Case(
        "TGI, distilgpt2, token by token",
        under_tgi,
        streamed,
        lambda body: plain(body)["generated_text"],
        read=lambda answer: json.loads(answer.rpartition(b"data:")[2])["generated_text"],
        path="/models/tgi/invoke",
    )
    rolling = {"OPTION_ROLLING_BATCH": "vllm"}
    under_lmi = application("lmi", _GPT2, image=lmi.image(31), env=rolling)
    yield Case("LMI, distilgpt2", under_lmi, bodies, plain)


def cases(home: Path) -> Iterator[Case]:
    yield from built_in_cases(home)
    yield (case := triton_case(home))
    yield replace(case, title="Triton, its own route", path="/v2/models/affine/infer")
    yield mlflow_case(home)
    yield from tei_cases()
    yield from generation_cases()
