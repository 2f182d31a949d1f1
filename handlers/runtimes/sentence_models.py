"""The files that sentence-transformers saves beside a model, and the poolings that they name."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Callable

from ...configs import LoadError

# Each turns a tensor with one row a token into one vector.
POOLINGS: dict[str, Callable[[Any], Any]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0).values,
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "lasttoken": lambda rows: rows[-1],
}
_OLDER_NAMES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}


def read(folder: Path, name: str, kind: type = dict) -> Any:
    """A JSON file's content, which is empty if there is no such file."""
    try:
        found = json.loads((folder / name).read_bytes()) if (folder / name).is_file() else kind()
    except ValueError as error:
        raise LoadError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(found, kind):
        raise LoadError(f"{name} must hold a JSON {'object' if kind is dict else 'array'}.")
    return found


def modules(folder: Path) -> list[tuple[str, str]]:
    """The class's name and the folder of each step from tokens to a vector."""
    listed = read(folder, "modules.json", list)
    try:
        return [(each["type"].rpartition(".")[2], str(each["path"])) for each in listed]
    except (AttributeError, KeyError, TypeError):
        raise LoadError("Each module in modules.json must have a type and a path.") from None


def poolings(folder: Path, module: str) -> list[str]:
    """The poolings of a Pooling module, in the order in which it joins their vectors."""
    stated, prefix = read(folder, f"{module}/config.json"), "pooling_mode_"
    if mode := stated.get("pooling_mode"):
        return mode if isinstance(mode, list) else [mode]
    flags = [key[len(prefix) :] for key, on in stated.items() if key.startswith(prefix) and on]
    named: set[Any] = {_OLDER_NAMES.get(name, name) for name in flags}
    return sorted(named, key=lambda name: [*POOLINGS, name].index(name))
