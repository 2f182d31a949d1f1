"""The models, their inputs, the right answers, and the rows of the comparison."""

import io
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rehost import sources

from . import tabular
from .peers import predictor

HERE = Path(__file__).parent
STATE = HERE / ".peers"
FAULTY = HERE / "models/faulty"

# What a row adds to the settings that `rehost check --write` gives.
VARIANTS = {
    "default": {},
    "merge": {"batch": {"merge": True}},
    "tei": {"contract": "tei", "script": None, "workers": "auto"},
}

WORDS = (
    "the", "a", "film", "story", "was", "is", "not", "very", "quite", "good", "bad", "slow",
    "bright", "plot", "acting", "music", "and", "but", "with", "ending", "scene", "long", "short",
    "dull", "funny", "warm", "cold", "never", "always", "people", "city", "night", "little",
    "great",
)  # fmt: skip


@dataclass(frozen=True)
class Workload:
    name: str
    hub_model: str | None
    task: str | None
    distinct: int
    peers: tuple[str, ...]
    content_type: str = "application/json"
    train: Callable[[Path], None] | None = None
    image: str | None = None  # whose libraries rehost and the peer both run on

    @cached_property
    def folder(self) -> Path:
        if self.train:
            if not (folder := STATE / "models" / self.name).exists():
                folder.mkdir(parents=True)
                self.train(folder)
            return folder
        if self.hub_model is None:
            return HERE / "models" / self.name
        return sources.fetch(f"hf://{self.hub_model}", {}, 10**10)

    @property
    def script(self) -> Path | None:
        path = HERE / "models" / self.name / "code/inference.py"
        return path if path.exists() else None

    @property
    def script_folder(self) -> Path | None:
        """If the model's own folder does not hold it."""
        return self.script.parent if self.script and (self.hub_model or self.train) else None

    @cached_property
    def bodies(self) -> list[bytes]:
        chance = random.Random(0)
        if self.train:
            return tabular.lines(self.distinct)
        if self.content_type == "image/jpeg":
            return [_image(chance) for _ in range(self.distinct)]
        make = _prompt if self.task == "text-generation" else lambda c: {"inputs": _text(c)}
        return [json.dumps(make(chance)).encode() for _ in range(self.distinct)]

    @cached_property
    def answers(self) -> list[Any]:
        """What the stock model gives for each body alone."""
        saved = STATE / f"{self.name}-{self.distinct}.json"
        if not saved.exists():
            STATE.mkdir(exist_ok=True)
            run = predictor.build(self.name, str(self.folder), str(self.script), "2")
            saved.write_text(json.dumps([run([body])[0] for body in self.bodies]))
        return json.loads(saved.read_text())


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    callers: int
    requests: int
    variant: str = "default"  # a key of VARIANTS
    against: tuple[str, ...] = ()  # the peers to report, if not just the fastest

    @property
    def by_latency(self) -> bool:
        return self.callers == 1


def _text(chance: random.Random) -> str:
    """Log-normal lengths with a mean of 29 tokens. Each of these words is one token."""
    length = min(max(round(chance.lognormvariate(math.log(27) - 0.32, 0.8)), 2), 250)
    return " ".join(chance.choices(WORDS, k=length))


def _prompt(chance: random.Random) -> dict[str, Any]:
    parameters = {"max_new_tokens": chance.randint(16, 64), "do_sample": False}
    prompt = " ".join(chance.choices(WORDS, k=chance.randint(5, 80)))
    return {"inputs": prompt, "parameters": parameters}


def _image(chance: random.Random) -> bytes:
    from PIL import Image

    out = io.BytesIO()
    noise = Image.frombytes("RGB", (20, 15), chance.randbytes(900))
    noise.resize((500, 375), Image.Resampling.BICUBIC).save(out, "JPEG", quality=90)
    return out.getvalue()


_TABULAR, _CSV = ("gunicorn", "MLServer"), "text/csv"
_TORCH = ("LitServe", "TorchServe", "Hugging Face toolkit")
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_IMAGES = "image-classification"

FOREST = Workload("forest", None, None, 4096, _TABULAR, _CSV, tabular.save_forest)
FOREST_SCRIPT = Workload("forest-script", None, None, 4096, _TABULAR, _CSV, tabular.save_forest)
XGBOOST = Workload("xgboost", None, None, 8192, _TABULAR, _CSV, tabular.save_xgboost)
DISTILBERT = Workload(
    "distilbert",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "text-classification",
    256,
    (*_TORCH, "Infinity", "Ray Serve"),
)
DISTILGPT2 = Workload("distilgpt2", "distilbert/distilgpt2", "text-generation", 32, _TORCH)
_ON_IMAGE: dict[str, Any] = {
    "image": "huggingface-pytorch-inference:2.1.0-transformers4.37.0-cpu-py310-ubuntu22.04",
    "peers": ("Hugging Face image",),
}
DISTILBERT_ON_IMAGE = replace(DISTILBERT, name="distilbert-image", **_ON_IMAGE)
DISTILGPT2_ON_IMAGE = replace(DISTILGPT2, name="distilgpt2-image", **_ON_IMAGE)
SENTENCES = Workload("sentences", _MINILM, "feature-extraction", 512, (*_TORCH, "Infinity"))
RESNET = Workload("resnet", "microsoft/resnet-50", _IMAGES, 64, _TORCH, "image/jpeg")
VIT = Workload("vit", "google/vit-base-patch16-224", _IMAGES, 32, _TORCH, "image/jpeg")
ECHO = Workload("echo", None, None, 8192, ("LitServe", "Ray Serve", "TorchServe"))

ROWS = [
    Row("Random forest, 32 callers", FOREST, 32, 4096, against=_TABULAR),
    Row("Forest with its own predict_fn, 32 callers", FOREST_SCRIPT, 32, 2048, against=_TABULAR),
    Row("Forest with its own predict_fn, 1 caller", FOREST_SCRIPT, 1, 512),
    Row("XGBoost, 32 callers", XGBOOST, 32, 8192),
    Row("DistilBERT, 32 callers", DISTILBERT, 32, 256),
    Row("DistilBERT, 1 caller", DISTILBERT, 1, 64),
    Row("DistilBERT on the 4.37 image, 32 callers", DISTILBERT_ON_IMAGE, 32, 256),
    Row("distilgpt2, 16 callers", DISTILGPT2, 16, 48),
    Row("distilgpt2 on the 4.37 image, 16 callers", DISTILGPT2_ON_IMAGE, 16, 32),
    Row("SentenceTransformer, 32 callers", SENTENCES, 32, 512),
    Row("SentenceTransformer with merge, 32 callers", SENTENCES, 32, 512, "merge"),
    Row("MiniLM under tei, 32 callers", SENTENCES, 32, 512, "tei"),
    Row("ResNet-50, 16 callers", RESNET, 16, 64),
    Row("ViT, 16 callers", VIT, 16, 32),
    Row("Echo, 64 callers", ECHO, 64, 8192, against=ECHO.peers),
    Row("Echo, 1 caller", ECHO, 1, 2048, against=ECHO.peers),
]
