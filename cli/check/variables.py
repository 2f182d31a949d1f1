"""Keeps the values of a model's variables out of its `args`, which Ray logs.

A secret cannot be recognized by its name or value, so all are hidden but rehost's own settings.
"""

import copy
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import output
from . import given_config


def file_beside(config: Path) -> Path:
    return config.absolute().with_name(f"{config.name}.secrets")


def set_aside(config: Mapping[str, Any], file: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a config whose `hidden` values refer to `file` instead, and that file's content."""
    made, values = copy.deepcopy(dict(config)), {}
    for model, args in given_config.applications(made, given_config.MODEL_PATH):
        for name, value in _marked(args).items():
            values[key := f"{model}/{name}"] = value
            args["env"] = args["env"] | {name: {"from_file": str(file), "key": key}}
    return made, values


def write(file: Path, values: Mapping[str, str]) -> None:
    # Write a new file, which has mode 600 from the start. An old one may have any mode, or be a
    # link.
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        descriptor, draft = tempfile.mkstemp(dir=folder)
        with open(descriptor, "w", encoding="utf-8") as opened:
            opened.write(json.dumps(values, indent=2) + "\n")
        os.replace(draft, file)


def kept_aside(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Move the `hidden` values to private files in `folder`, and return a config that names those.

    The same values get the same file at every start, so a restart does not look like a change of
    the model's entry. No file is rewritten or removed, since an earlier revision may name it.
    """
    made = copy.deepcopy(dict(config))
    for _, args in given_config.applications(made, given_config.MODEL_PATH):
        if values := _marked(args):
            file = str(_file_with(values, folder))
            args["env"] = args["env"] | {name: {"from_file": file, "key": name} for name in values}
    return made


def _marked(args: Any) -> dict[str, str]:
    env = args.get("env") if isinstance(args, dict) else None
    return {
        name: value["hidden"]
        for name, value in (env.items() if isinstance(env, dict) else ())
        if isinstance(value, dict) and "hidden" in value
    }


def _file_with(values: Mapping[str, str], folder: Path) -> Path:
    for file in sorted(folder.glob("*.json")):
        with suppress(OSError, ValueError):
            if json.loads(file.read_bytes()) == values:
                return file
    # The name is random, because Ray logs it, and a digest would let a reader test guesses.
    file = folder / f"{os.urandom(8).hex()}.json"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
        write(file, values)
    except OSError as error:
        raise output.Unable(
            f"The variables' values cannot be kept in {folder}: {error.strerror}. Start the server "
            "in a folder that you can write, or use a Serve config with `from_env`."
        ) from None
    return file
