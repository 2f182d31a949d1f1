"""Times each family through the ingress, on one row and on a large body: `make families`.

Beside each figure stands the same work as a plain function in this process, written with the usual
libraries and no server. That function also gives the right answer.
"""

import io
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from rehost import sources
from sentence_transformers import SentenceTransformer
from sklearn.neighbors import KNeighborsRegressor
from support import CSV, JSON, built_in, lmi, mlflow_models, releases, tei, tgi, triton

from . import load, tabular
from .commands import application
from .measuring import WrongAnswer, same
from .servers import Server, Setting
from .workloads import ECHO, WORDS

ROUNDS, ROUND_S, NEW_TOKENS = 3, 0.7, 20
_GPT2 = "hf://distilbert/distilgpt2"


@dataclass(frozen=True)
class Case:
    title: str
    application: dict[str, Any]
    bodies: dict[str, str]  # by their size in words
    plain: Callable[[str], Any]
    content_type: str = JSON


def _table(body: str) -> np.ndarray:
    return np.loadtxt(io.StringIO(body), np.float32, delimiter=",", ndmin=2)


def _predictions(key: str, values: np.ndarray) -> dict[str, Any]:
    return {"predictions": [{key: value} for value in values.tolist()]}


def _words(count: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def built_in_cases(home: Path) -> Iterator[Case]:
    def bodies(write: Callable[[np.ndarray], str], count: int) -> dict[str, str]:
        return {
            "1 row": write(tabular.rows(1, 1)),
            f"{count:,} rows": write(tabular.rows(count, 1)),
        }

    weights, points = tabular.rows(1, 2)[0], tabular.rows(20_000, 3)
    linear = application("linear", built_in.linear(home / "linear", weights[:, None], [0]))
    yield Case(
        "Linear Learner, CSV",
        linear,
        bodies(built_in.csv, 10_000),
        lambda body: _predictions("score", _table(body) @ weights),
        CSV,
    )
    yield Case(
        "Linear Learner, JSON",
        linear,
        bodies(lambda rows: json.dumps(built_in.dense(rows)), 10_000),
        lambda body: _predictions(
            "score", np.array([row["features"] for row in json.loads(body)["instances"]]) @ weights
        ),
    )
    nearest = KNeighborsRegressor(10).fit(points, points[:, 0])
    yield Case(
        "k-NN of 20,000 points, CSV",
        application("knn", built_in.knn(home / "knn", points, points[:, 0], 10, "regressor")),
        bodies(built_in.csv, 1000),
        lambda body: _predictions("predicted_label", nearest.predict(_table(body))),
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
        application("triton", triton.small_model(home / "triton"), image=triton.IMAGE),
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


def tei_case() -> Case:
    model = SentenceTransformer(str(sources.fetch(tei.MINILM, {}, 10**10)), device="cpu")
    texts = {"1 text": [_words(20)], "32 long texts": [_words(50 + 6 * n, n) for n in range(32)]}
    return Case(
        "TEI, MiniLM",
        application("tei", tei.MINILM, image=tei.image()),
        {size: json.dumps({"inputs": each}) for size, each in texts.items()},
        lambda body: model.encode(json.loads(body)["inputs"]).tolist(),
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
        f"{count} words": json.dumps({"inputs": _words(count), "parameters": parameters})
        for count in (10, 900)
    }
    under_tgi = application("tgi", _GPT2, image=tgi.image("2.0.1"))
    yield Case("TGI, distilgpt2", under_tgi, bodies, lambda body: [plain(body)])
    rolling = {"OPTION_ROLLING_BATCH": "vllm"}
    under_lmi = application("lmi", _GPT2, image=lmi.image(31), env=rolling)
    yield Case("LMI, distilgpt2", under_lmi, bodies, plain)


def medians_ms(server: Server, case: Case, body: str) -> tuple[float, float]:
    """Through the ingress and plain. The two take turns, so that both meet the same noise."""
    path = f"/models/{case.application['name']}/invoke"
    call, served, plain = load.Call(path, body.encode(), case.content_type), [], []
    for _ in range(ROUNDS):
        calls = (call for _ in _for_a_round())
        # The first call opens the connection, and waits for the plain function's threads to rest.
        outcomes = load.run(server.port, itertools.chain([call], calls), 1)[0][1:]
        served += [each.seconds for each in outcomes]
        for _ in _for_a_round():
            started = time.perf_counter()
            encoded = json.dumps(case.plain(body))
            plain.append(time.perf_counter() - started)
        last = outcomes[-1]
        if last.status != 200 or not same(json.loads(last.body), json.loads(encoded)):
            raise WrongAnswer(f"{case.title}: {last.body[:300]}, and not {encoded[:300]}")
    return 1000 * statistics.median(served), 1000 * statistics.median(plain)


def _for_a_round() -> Iterator[None]:
    deadline = time.monotonic() + ROUND_S
    while time.monotonic() < deadline:
        yield


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        cases = [*built_in_cases(home), triton_case(home), mlflow_case(home), tei_case()]
        cases += generation_cases()
        others = list({case.application["name"]: case.application for case in cases}.values())
        # In this environment, since nothing can be installed offline.
        with Server("rehost", ECHO, Setting(), others=others, prefix=Path(sys.prefix)) as server:
            print("| Model | Body | Through the ingress, ms | Plain function, ms |")
            for case in cases:
                for size, body in case.bodies.items():
                    served, plain = medians_ms(server, case, body)
                    print(f"| {case.title} | {size} | {served:.1f} | {plain:.1f} |", flush=True)


if __name__ == "__main__":
    main()
