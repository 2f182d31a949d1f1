"""Reads the server settings among a SageMaker endpoint's variables into ours."""

from collections.abc import Mapping
from typing import Any

from .errors import ConfigError
from .model import ModelArgs

# Where several variables set one key, the later wins.
_KEYS = {
    "SAGEMAKER_MODEL_SERVER_TIMEOUT": "timeout_s",
    "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": "timeout_s",
    "SAGEMAKER_TS_RESPONSE_TIMEOUT": "timeout_s",
    "SAGEMAKER_STARTUP_TIMEOUT": "load_timeout_s",
    "SAGEMAKER_MAX_PAYLOAD_IN_MB": "max_body_mb",
    "SAGEMAKER_MODEL_SERVER_WORKERS": "replicas",
}
_BATCH_KEYS = {
    "SAGEMAKER_TS_BATCH_SIZE": "max_size",
    "SAGEMAKER_TS_MAX_BATCH_DELAY": "max_wait_ms",
}


def with_endpoint_settings(args: ModelArgs, env: Mapping[str, str]) -> ModelArgs:
    defaults: dict[str, Any] = _read(env, _KEYS)
    if batch := _read(env, _BATCH_KEYS):
        defaults["batch"] = batch
    return args.with_defaults(defaults)


def outside_script(env: Mapping[str, str]) -> str | None:
    """The address of the code, unless it is a path in the container and so in the archive."""
    address = env.get("SAGEMAKER_SUBMIT_DIRECTORY", "").removeprefix("file://")
    return address if address and not address.startswith("/opt/ml/") else None


def whole_number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    text = env.get(name, str(default)).strip()
    if not (text.isascii() and text.isdigit()):
        raise ConfigError(f"args.env.{name} must be a whole number.")
    return int(text)


def _read(env: Mapping[str, str], keys: Mapping[str, str]) -> dict[str, int]:
    # Zero is how SageMaker says "no setting".
    return {key: number for name, key in keys.items() if (number := whole_number(env, name))}
