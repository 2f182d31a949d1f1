"""The models, their inputs, the right answers, and the rows of the comparison."""

import io
import json
import math
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rehost import sources

from .peers import predictor

HERE = Path(__file__).parent
STATE = HERE / ".peers"
FAULTY = HERE / "models/faulty"

_WORDS = (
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
    content_type: str = "application/json"

    @cached_property
    def folder(self) -> Path:
        if self.hub_model is None:
            return HERE / "models" / self.name
        return sources.fetch(f"hf://{self.hub_model}", {}, 10**10)

    @property
    def script(self) -> Path | None:
        path = HERE / "models" / self.name / "code/inference.py"
        return path if path.exists() else None

    @cached_property
    def bodies(self) -> list[bytes]:
        chance = random.Random(0)
        if self.content_type == "image/jpeg":
            return [_image(chance) for _ in range(self.distinct)]
        return [json.dumps({"inputs": _text(chance)}).encode() for _ in range(self.distinct)]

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
    variant: str = "default"  # how rehost is set up or called; see servers.py

    @property
    def by_latency(self) -> bool:
        return self.callers == 1


def _text(chance: random.Random) -> str:
    """Log-normal lengths with a mean of 29 tokens. Each of these words is one token."""
    length = min(max(round(chance.lognormvariate(math.log(27) - 0.32, 0.8)), 2), 250)
    return " ".join(chance.choices(_WORDS, k=length))


def _image(chance: random.Random) -> bytes:
    from PIL import Image

    out = io.BytesIO()
    noise = Image.frombytes("RGB", (20, 15), chance.randbytes(900))
    noise.resize((500, 375), Image.Resampling.BICUBIC).save(out, "JPEG", quality=90)
    return out.getvalue()


ECHO = Workload("echo", None, None, 256)
DISTILBERT = Workload(
    "distilbert",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "text-classification",
    256,
)
MINILM = Workload("minilm", "sentence-transformers/all-MiniLM-L6-v2", "feature-extraction", 512)
RESNET = Workload("resnet", "microsoft/resnet-50", "image-classification", 64, "image/jpeg")

ROWS = [
    Row("DistilBERT, 32 callers", DISTILBERT, 32, 256),
    Row("DistilBERT, 1 caller", DISTILBERT, 1, 64),
    Row("MiniLM script, 32 callers", MINILM, 32, 512),
    Row("MiniLM script merged, 32 callers", MINILM, 32, 512, "merge"),
    Row("MiniLM script, a replica a core, 32 callers", MINILM, 32, 512, "replicas"),
    Row("ResNet-50, 16 callers", RESNET, 16, 64),
    Row("Echo through the ingress, 64 callers", ECHO, 64, 8000),
    Row("Echo on its own route, 1 caller", ECHO, 1, 2000, "direct"),
]
