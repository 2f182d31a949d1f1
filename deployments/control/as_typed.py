"""Rereads the Serve config, since Ray's parser turns a value such as 1.10 into the number 1.1.

If the file cannot be found, as under `serve deploy`, validation refuses such a number.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...configs import ConfigError, yamls
from ..cluster import ray_private


def restored(args: Mapping[str, Any]) -> Mapping[str, Any]:
    """`args` as they stand in the file that Serve was started with, if they came from it."""
    for word in ray_private.launch_command().split():
        if word.lower().endswith((".yaml", ".yml")):
            with suppress(OSError, yaml.YAMLError, LookupError, TypeError, AttributeError):
                return in_file(ray_private.launch_folder() / word, args)
    return args


def in_file(path: Path, args: Mapping[str, Any]) -> Mapping[str, Any]:
    content = path.read_bytes()
    # Compare the `args` as YAML text, since in Python 1, 1.0 and True are equal.
    parsed = [yaml.safe_dump(each.get("args")) for each in yaml.safe_load(content)["applications"]]
    if (wanted := yaml.safe_dump(args)) not in parsed:
        return args
    try:
        typed = yaml.load(content, yamls.Loader)["applications"]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path.name}, line {line}: {error.problem}.") from None
    # Another application may differ from this one only in how it spells a number.
    found = [each["args"] for each, dumped in zip(typed, parsed, strict=True) if dumped == wanted]
    return found[0] if all(each == found[0] for each in found) else args
