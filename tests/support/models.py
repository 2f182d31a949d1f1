"""What the tests of the fast paths share."""

import random
import types

import torch

from . import close_to, parsed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS = [
    "the",
    "film",
    "was",
    "not",
    "very",
    "good",
    "but",
    "Maria",
    "from",
    "Lisbon",
    "loved",
    "its",
    "slow",
    "ending",
]
TASKS = {
    "text-classification": ("AutoModelForSequenceClassification", lambda text: text),
    "token-classification": ("AutoModelForTokenClassification", lambda text: text),
    "feature-extraction": ("AutoModel", lambda text: text),
    "fill-mask": ("AutoModelForMaskedLM", lambda text: f"{text} [MASK]"),
    "question-answering": (
        "AutoModelForQuestionAnswering",
        lambda text: {"question": "Who?", "context": text},
    ),
    "zero-shot-classification": ("AutoModelForSequenceClassification", lambda text: text),
}


def texts(*lengths):
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=length)) for length in lengths]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one.status, one.content_type) == (other.status, other.content_type)
        assert parsed(one.body, one.content_type) == close_to(
            parsed(other.body, other.content_type)
        )


def options(precision="float32"):
    batch = types.SimpleNamespace(max_size=None, merge=False)
    return types.SimpleNamespace(accelerate=True, precision=precision, batch=batch)
