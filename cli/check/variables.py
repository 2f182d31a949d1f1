"""Keeps the values of a model's variables out of its `args`, which Ray logs.

No name or value tells a secret from a setting, so only rehost's own settings stay in the open.
"""

import copy
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...handlers import secrets
from ...handlers.planning.detection import registry
from . import given_config


def hidden(env: Mapping[str, Any]) -> dict[str, Any]:
    """`env` with its values marked, so that they are neither shown nor written to a config."""
    public = registry.conventions().public_variables
    values = {k: v for k, v in env.items() if v and isinstance(v, str) and k not in public}
    secrets.register(values.values())
    return {**env, **{name: {"hidden": value} for name, value in values.items()}}


def file_beside(config: Path) -> Path:
    return config.absolute().with_name(f"{config.name}.secrets")


def set_aside(config: Mapping[str, Any], file: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A config that names `file` in place of each marked value, and what that file must hold."""
    made, values = copy.deepcopy(dict(config)), {}
    for model, args in given_config.applications(made, given_config.MODEL_PATH):
        env = args.get("env") if isinstance(args, dict) else None
        for name, value in env.items() if isinstance(env, dict) else ():
            if isinstance(value, dict) and "hidden" in value:
                key = f"{model}/{name}"
                values[key] = value["hidden"]
                args["env"] = args["env"] | {name: {"from_file": str(file), "key": key}}
    return made, values


def write(file: Path, values: Mapping[str, str]) -> None:
    # A new file has the mode 600 from the start. An old one may have any mode, or be a link.
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        descriptor, draft = tempfile.mkstemp(dir=folder)
        with open(descriptor, "w", encoding="utf-8") as opened:
            opened.write(json.dumps(values, indent=2) + "\n")
        os.replace(draft, file)


@contextmanager
def kept_aside(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """For a config that is served on this machine, and never written."""
    with tempfile.TemporaryDirectory(prefix="rehost-") as folder:
        made, values = set_aside(config, file := Path(folder, "secrets"))
        write(file, values)
        yield made
