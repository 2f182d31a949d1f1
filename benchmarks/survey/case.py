"""A model of the survey, with its inputs and a plain function that does the same work."""

import io
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from support import JSON

from .. import tabular
from ..measuring import WrongAnswer, same
from ..workloads import WORDS


@dataclass(frozen=True)
class Case:
    title: str
    application: dict[str, Any]
    bodies: dict[str, str]  # a small one and a large one, by their size in words
    plain: Callable[
        [str], Any
    ]  # uses the usual libraries and no server, and gives the right answer
    content_type: str = JSON
    read: Callable[[bytes], Any] = json.loads
    path: str | None = None  # for a body that only this route takes
    image: str | None = None  # for `rehost import`, where the application names none

    @property
    def name(self) -> str:
        return self.application["name"]

    def require_right(self, answer: bytes, expected: Any) -> None:
        try:
            is_right = same(self.read(answer), expected)
        except (ValueError, TypeError, KeyError):
            is_right = False
        if not is_right:
            raise WrongAnswer(f"{self.title}: {answer[:300]}, and not {str(expected)[:300]}")


def row_bodies(
    write: Callable[[np.ndarray], str], count: int = 10_000, width: int = tabular.FEATURES
) -> dict[str, str]:
    rows = tabular.rows(count, 7)[:, :width]
    return {"1 row": write(rows[:1]), f"{count:,} rows": write(rows)}


def table(body: str) -> np.ndarray:
    return np.loadtxt(io.StringIO(body), np.float32, delimiter=",", ndmin=2)


def words(count: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def text_bodies() -> dict[str, str]:
    texts = {"1 text": [words(20)], "32 long texts": [words(50 + 6 * n, n) for n in range(32)]}
    return {size: json.dumps({"inputs": each}) for size, each in texts.items()}
