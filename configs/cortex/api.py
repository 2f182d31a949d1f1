"""One Cortex API, whatever release its YAML was written for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from .releases import Dialect

SINGLE_MODEL = "_cortex_default"

# How the user's code is written: a predictor class, the later Handler class, the functions `init`
# and `predict`, or the functions `pre_inference` and `post_inference`.
Style = Literal["predictor", "handler", "functions", "request_handler"]


@dataclass(frozen=True)
class ModelSource:
    name: str
    path: str
    signature_key: str | None = None


@dataclass(frozen=True)
class Api:
    name: str
    endpoint: str
    is_batch: bool
    is_async: bool
    runtime: Literal["python", "onnx", "tensorflow"]
    style: Style
    release: str  # such as "0.20", or "0.19 to 0.33"
    dialect: Dialect
    code: str | None
    config: dict[str, Any]
    python_path: str
    log_level: str
    requirements: str
    conda_file: str
    shell_file: str
    image: str | None
    models: tuple[ModelSource, ...]
    models_dir: ModelSource | None
    cache_size: int | None
    disk_cache_size: int | None
    threads: int
    batches_requests: bool
    tracker: tuple[str, str | None] | None  # the model type, and the key to track
    settings: dict[str, Any]  # defaults for the model's `args`
    ignored: tuple[str, ...]

    @property
    def has_models(self) -> bool:
        return bool(self.models or self.models_dir)
