"""The image's variables, and the flags that it passed on to Triton."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ....configs import ConfigError

DEFAULT_MODEL = "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"
INFERENCE_TYPE = "SAGEMAKER_TRITON_INFERENCE_TYPE"
ADDITIONAL_ARGS = "SAGEMAKER_TRITON_ADDITIONAL_ARGS"
INFERENCE_TYPES = ("infer", "generate", "generate_stream")

# These flags are ignored: they concern ports, logs, threads and memory, not a model's output.
_IGNORED_FLAGS = re.compile(
    r"(allow|buffer-manager|cache|cuda|exit|grpc|host-policy|http|log|metrics|min-supported"
    r"|model-load|pinned|rate-limit|repository-poll|response-cache|reuse|sagemaker|trace)(-.+)?"
    r"|id|model-control-mode|model-namespacing|strict-readiness"
)


@dataclass
class Settings:
    default_model: str
    inference_type: str
    also_loaded: list[str] = field(default_factory=list)
    completes_configs: bool = True
    # The max_batch_size that auto-completion gives an ONNX model that can batch.
    default_max_batch_size: int = 4
    config_name: str = ""  # if set, configs/NAME.pbtxt replaces config.pbtxt


def read(env: Mapping[str, str]) -> Settings:
    found = Settings(env.get(DEFAULT_MODEL, "").strip(), env.get(INFERENCE_TYPE) or "infer")
    if found.inference_type not in INFERENCE_TYPES:
        raise ConfigError(f"args.env.{INFERENCE_TYPE} must be one of {', '.join(INFERENCE_TYPES)}.")
    for variable, flag, value in _flags(env):
        if flag == "load-model":
            found.also_loaded.append(value)
        elif flag in ("disable-auto-complete-config", "strict-model-config"):
            found.completes_configs = value.lower() in ("false", "off", "0")
        elif flag == "model-config-name" and "/" not in value:
            found.config_name = value
        elif flag == "backend-config":
            if size := re.fullmatch(r"(?:onnxruntime,)?default-max-batch-size=([0-9]{1,9})", value):
                found.default_max_batch_size = int(size[1])
        elif not _IGNORED_FLAGS.fullmatch(flag):
            raise ConfigError(f"args.env.{variable}: --{flag} is not supported. Remove it.")
    return found


def _flags(env: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yield the Triton flags in the SAGEMAKER_TRITON_ variables.

    The image put these variables on Triton's command line unquoted, so any of them may end in
    flags. AWS's examples load extra models that way: SAGEMAKER_TRITON_LOG_INFO="false
    --load-model=vae".
    """
    for variable in (name for name in env if name.startswith("SAGEMAKER_TRITON_")):
        for given in re.split(r"(?:^|\s+)--", env[variable].strip())[1:]:
            flag, value, *_ = *re.split(r"=|\s+", given, maxsplit=1), ""
            yield variable, flag, value
