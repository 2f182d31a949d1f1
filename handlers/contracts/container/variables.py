"""The server settings among a SageMaker endpoint's variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....configs import ConfigError
from ....sources.compat import removeprefix

# Where several variables set one key, the later wins.
_KEYS = {
    "SAGEMAKER_MODEL_SERVER_TIMEOUT": "timeout_s",
    "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": "timeout_s",
    "SAGEMAKER_TS_RESPONSE_TIMEOUT": "timeout_s",
    "SAGEMAKER_STARTUP_TIMEOUT": "load_timeout_s",
    "SAGEMAKER_MAX_PAYLOAD_IN_MB": "max_body_mb",
    "SAGEMAKER_MODEL_SERVER_WORKERS": "workers",
}
_BATCH_KEYS = {
    "SAGEMAKER_TS_BATCH_SIZE": "max_size",
    "SAGEMAKER_TS_MAX_BATCH_DELAY": "max_wait_ms",
}


def settings(env: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = _read(env, _KEYS)
    if batch := _read(env, _BATCH_KEYS):
        found["batch"] = batch
    return found


def fetch_settings(env: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    address = removeprefix(env.get("SAGEMAKER_SUBMIT_DIRECTORY", ""), "file://")
    # A path in the container is one in the archive.
    if address and not address.startswith("/opt/ml/"):
        found["script"] = address
    if region := env.get("SAGEMAKER_REGION"):
        found["env"] = {"AWS_REGION": region}
    return found


def refuse(env: Mapping[str, str], reasons: Mapping[str, str]) -> None:
    """Fails for an unsupported variable that is turned on. Each reason follows its name."""
    for name, reason in reasons.items():
        if env.get(name, "").strip().lower() not in ("", "0", "false"):
            raise ConfigError(f"args.env.{name} {reason}")


def is_multi_model(env: Mapping[str, str]) -> bool:
    return env.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"


def whole_number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    text = env.get(name, str(default)).strip()
    if not (text.isascii() and text.isdigit()):
        raise ConfigError(f"args.env.{name} must be a whole number.")
    return int(text)


def _read(env: Mapping[str, str], keys: Mapping[str, str]) -> dict[str, int]:
    # Zero is how SageMaker says "no setting".
    return {key: number for name, key in keys.items() if (number := whole_number(env, name))}
