"""The HF_* variables, and the task that a model implies."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from importlib import metadata
from pathlib import Path

from ....configs import ConfigError, LoadError
from ...errors import BadRequest
from ..container.hub import config

_TASK_BY_ENDING = {
    "TapasForQuestionAnswering": "table-question-answering",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
    "ForSequenceClassification": "text-classification",
    "ForMultipleChoice": "multiple-choice",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "GPT2LMHeadModel": "text-generation",
    "ForConditionalGeneration": "text2text-generation",
    "MTModel": "text2text-generation",
    "EncoderDecoderModel": "text2text-generation",
    "T5WithLMHeadModel": "text2text-generation",
    # The toolkit fails on these, or takes them for text.
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForCTC": "automatic-speech-recognition",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
    "VisionEncoderDecoderModel": "image-to-text",
    "BlipForConditionalGeneration": "image-to-text",
}
_REFUSED = ("conversational", "multiple-choice")
_TRUE = ("y", "yes", "t", "true", "on", "1")
_FALSE = ("n", "no", "f", "false", "off", "0", "")


def task(model_dir: Path, env: Mapping[str, str]) -> str:
    chosen = env.get("HF_TASK") or implied_task(model_dir)
    if chosen in _REFUSED:
        raise LoadError(
            f"The task {chosen!r} is not supported. Set HF_TASK to another, or add "
            "a script with model_fn and predict_fn."
        )
    return chosen


def endpoint_class(script: Path) -> str:
    """Inference Endpoints first had a `PreTrainedPipeline` in pipeline.py, and still runs that."""
    is_older = script.name == "pipeline.py" and b"EndpointHandler" not in script.read_bytes()
    return "PreTrainedPipeline" if is_older else "EndpointHandler"


def trusts_remote_code(env: Mapping[str, str]) -> bool:
    value = env.get("HF_TRUST_REMOTE_CODE", "").lower()
    if value not in _TRUE + _FALSE:
        raise ConfigError("args.env.HF_TRUST_REMOTE_CODE must be true or false.")
    return value in _TRUE


@lru_cache(None)
def transformers_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", metadata.version("transformers"))[:2]))


def require_transformers(version: tuple[int, int], what: str) -> None:
    if transformers_version() < version:
        raise BadRequest(
            f"{what} needs transformers {version[0]}.{version[1]} or later, and this model runs on "
            f"{metadata.version('transformers')}. Give it a later `image`."
        )


def untrusted(file_name: str) -> LoadError:
    return LoadError(
        f"The Hub repository has code of its own ({file_name}). Read it, then set "
        "HF_TRUST_REMOTE_CODE to true in `env` to run it."
    )


def implied_task(model_dir: Path, index: int = 0) -> str:
    architecture = (config(model_dir).get("architectures") or [""])[index]
    if endings := [ending for ending in _TASK_BY_ENDING if architecture.endswith(ending)]:
        return _TASK_BY_ENDING[max(endings, key=len)]
    if (model_dir / "model_index.json").is_file():
        return "text-to-image"
    cause = f"the architecture {architecture}" if architecture else "a config.json"
    raise LoadError(
        f"The task {'does not follow from' if architecture else 'cannot be told without'} {cause}. "
        "Set HF_TASK in `env`, for example to feature-extraction."
    )
