"""Reads the server settings from a SageMaker endpoint's environment variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....configs import Address, ConfigError
from ....sources.compat import removeprefix

# Where several variables set one key, the later wins.
_KEYS = {
    "TS_DEFAULT_RESPONSE_TIMEOUT": "timeout_s",
    "TS_DEFAULT_STARTUP_TIMEOUT": "load_timeout_s",
    "TS_DEFAULT_WORKERS_PER_MODEL": "workers",
    "MMS_DEFAULT_RESPONSE_TIMEOUT": "timeout_s",
    "MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS": "timeout_s",
    "MMS_DEFAULT_WORKERS_PER_MODEL": "workers",
    "SAGEMAKER_NUM_MODEL_WORKERS": "workers",
    "SAGEMAKER_MODEL_SERVER_TIMEOUT": "timeout_s",
    "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": "timeout_s",
    "SAGEMAKER_TS_RESPONSE_TIMEOUT": "timeout_s",
    "SAGEMAKER_STARTUP_TIMEOUT": "load_timeout_s",
    "SAGEMAKER_MAX_PAYLOAD_IN_MB": "max_body_mb",
    "SAGEMAKER_MODEL_SERVER_WORKERS": "workers",
    "SAGEMAKER_TS_MIN_WORKERS": "workers",
}
_FACTORS = {"MMS_DEFAULT_RESPONSE_TIMEOUT": 60}  # This variable is in minutes.
_BATCH_KEYS = {
    "SAGEMAKER_TS_BATCH_SIZE": "max_size",
    "SAGEMAKER_TS_MAX_BATCH_DELAY": "max_wait_ms",
}
SETTINGS = (*_KEYS, *_BATCH_KEYS, "SAGEMAKER_CONTAINER_LOG_LEVEL", "SAGEMAKER_REGION")
# Multi Model Server and TorchServe read each of these under their own prefix.
_REFUSED_BY_SERVERS = {
    "CONFIG_FILE": "names a file that rehost does not read. Put its settings in `args`, as "
    "`rehost import` does for a config.properties, and remove the variable.",
    "DEFAULT_SERVICE_HANDLER": "is not read. Rename it SAGEMAKER_HANDLER.",
    "BLACKLIST_ENV_VARS": "is not supported. Remove it, and the variables that it hides.",
}


def settings(env: Mapping[str, str]) -> dict[str, Any]:
    whole_number(env, "SAGEMAKER_CONTAINER_LOG_LEVEL")  # Validate now, before a worker fails on it.
    found: dict[str, Any] = _read(env, _KEYS)
    if batch := _read(env, _BATCH_KEYS):
        found["batch"] = batch
    return found


def fetch_settings(env: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if address := outside_script(env):
        found["script"] = address
    if Address(address).is_s3 and "AWS_ENDPOINT_URL_S3" not in env:
        refuse(env, {"S3_ENDPOINT_URL": "is not read. Set AWS_ENDPOINT_URL_S3 to that address."})
    if region := env.get("SAGEMAKER_REGION"):
        found["env"] = {"AWS_REGION": region}
    return found


def outside_script(env: Mapping[str, str]) -> str:
    """Return the address of code outside the archive, or "" for a path under /opt/ml."""
    address = removeprefix(env.get("SAGEMAKER_SUBMIT_DIRECTORY", ""), "file://")
    return "" if address.startswith("/opt/ml/") else address


def refuse(env: Mapping[str, str], reasons: Mapping[str, str]) -> None:
    """Raise `ConfigError` if a variable in `reasons` is turned on.

    The message is the variable's name followed by its reason.
    """
    for name, reason in reasons.items():
        if env.get(name, "").strip().lower() not in ("", "0", "false"):
            raise ConfigError(f"args.env.{name} {reason}")


def refuse_for_servers(env: Mapping[str, str]) -> None:
    for prefix in ("TS_", "MMS_"):
        refuse(env, {prefix + name: reason for name, reason in _REFUSED_BY_SERVERS.items()})
    if env.get("SAGEMAKER_BASE_DIR", "/opt/ml").rstrip("/") != "/opt/ml":
        refuse(env, {"SAGEMAKER_BASE_DIR": "cannot move the model. Remove it, and set `source`."})


def refuse_for_scripts(env: Mapping[str, str]) -> None:
    refuse_for_servers(env)
    only_for_handlers = (
        "TS_SERVICE_ENVELOPE",
        "TS_DECODE_INPUT_REQUEST",
        "MMS_DECODE_INPUT_REQUEST",
    )
    reason = "is for a handle(data, context), not for a script's hooks. Remove it."
    refuse(env, dict.fromkeys(only_for_handlers, reason))
    if not env.get("SAGEMAKER_SERVING_MODULE", "").startswith("sagemaker_"):
        reason = "names a WSGI application of your own. Remove it, and give its value as `app`."
        refuse(env, {"SAGEMAKER_SERVING_MODULE": reason})


def is_multi_model(env: Mapping[str, str]) -> bool:
    return env.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"


def whole_number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    text = env.get(name, str(default)).strip()
    if not (text.isascii() and text.isdigit()):
        raise ConfigError(f"args.env.{name} must be a whole number.")
    return int(text)


def _read(env: Mapping[str, str], keys: Mapping[str, str]) -> dict[str, int]:
    # Zero is how SageMaker says "no setting".
    given = {name: whole_number(env, name) * _FACTORS.get(name, 1) for name in keys}
    return {keys[name]: number for name, number in given.items() if number}
