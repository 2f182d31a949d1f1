"""The variables that MLflow's container reads. The library's own variables pass through as set."""

from __future__ import annotations

import argparse
import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ....configs import ConfigError
from ..container.variables import refuse, whole_number

_FLAVOR, _PLATFORM = "MLFLOW_DEPLOYMENT_FLAVOR_NAME", "SERVING_ENVIRONMENT"
_CONFIG, _WRAPPER = "SERVING_MODEL_CONFIG", "PREDICTIONS_WRAPPER_ATTR_NAME"
_GUNICORN = "GUNICORN_CMD_ARGS"
_KEYS = {"MLFLOW_MODELS_WORKERS": "workers", "MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT": "timeout_s"}
_REFUSED = {
    "ENABLE_MLSERVER": "had MLServer answer, whose formats are not MLflow's own. Remove it if the "
    "callers send MLflow's, or else install MLServer and start it with `command`.",
    "UVICORN_APP_DIR": "is not read. Put that code in the model's folder, as `code_paths` does.",
    "UVICORN_ENV_FILE": "is not read. Put that file's variables in `env`.",
}
# These gunicorn options are ignored: they affect queueing and logging, never the output.
_IGNORED_OPTIONS = (
    "-b", "-k", "--access-logfile", "--backlog", "--bind", "--capture-output", "--error-logfile",
    "--graceful-timeout", "--keep-alive", "--log-file", "--log-level", "--max-requests",
    "--max-requests-jitter", "--preload", "--threads", "--worker-class", "--worker-connections",
    "--worker-tmp-dir",
)  # fmt: skip
PUBLIC = (
    _FLAVOR, _PLATFORM, _WRAPPER, *_KEYS, "DISABLE_NGINX", "ENABLE_MLSERVER",
    "MLFLOW_DISABLE_ENV_CREATION", "MLFLOW_DISABLE_TELEMETRY",
)  # fmt: skip
FIRST_WITHOUT_FLASK = (2, 21)


def are_of_client(env: Mapping[str, str]) -> bool:
    """Whether MLflow's client for SageMaker made the endpoint."""
    return _FLAVOR in env or env.get(_PLATFORM) == "SageMaker"


def refuse_other_servers(env: Mapping[str, str]) -> None:
    refuse(env, _REFUSED)
    if env.get(_FLAVOR) == "mleap":
        raise ConfigError(
            f"args.env.{_FLAVOR} is mleap, which a Java server answered. Remove it to serve the "
            "model's python_function flavor, or start that server with `command`."
        )


def settings(env: Mapping[str, str], release: tuple[int, ...]) -> dict[str, Any]:
    found = {key: whole_number(env, name) for name, key in _KEYS.items()}
    if release < FIRST_WITHOUT_FLASK:
        found.update(_of_gunicorn(env.get(_GUNICORN, "")))
    if release >= (2, 18) and not _is_json_object(env.get(_CONFIG) or "{}"):
        raise ConfigError(f'args.env.{_CONFIG} must be a JSON object, such as {{"key": 1}}.')
    return {key: value for key, value in found.items() if value}


def unread(env: Mapping[str, str], release: tuple[int, ...]) -> list[str]:
    """Return the variables that are set but that only other MLflow releases read."""
    is_unread = {_CONFIG: release < (2, 18), _WRAPPER: release >= (2,)}
    return [name for name in is_unread if is_unread[name] and env.get(name)]


def _is_json_object(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(json.loads(text), dict)
    return False


def _of_gunicorn(text: str) -> dict[str, int]:
    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> Any:
            raise ValueError(message)

    parser = Parser(add_help=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("-w", "--workers", type=int)
    parser.add_argument("-t", "--timeout", type=int, dest="timeout_s")
    parser.add_argument(*_IGNORED_OPTIONS, nargs="?", dest="idle")
    try:
        known, others = parser.parse_known_args(shlex.split(text))
    except ValueError:
        raise ConfigError(f"args.env.{_GUNICORN} is not a command line of gunicorn's.") from None
    if others:  # Show only the option's name, because its value may be secret.
        name = others[0].partition("=")[0] if others[0].startswith("--") else others[0][:2]
        raise ConfigError(f"args.env.{_GUNICORN} has {name}, which is not supported. Remove it.")
    return {key: value for key, value in vars(known).items() if key != "idle"}
