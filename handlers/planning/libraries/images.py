"""Looks up an image's contract and packages by its name, in tables. No image is pulled."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ....configs import ConfigError
from ....configs.errors import Unsupported

_DEVICE = re.compile(r"-(graviton|arm64|eia|cpu)$")


@dataclass(frozen=True)
class Image:
    name: str
    contract: str | None = None
    version: Sequence[int] = ()  # empty if rehost does not know it
    python: str | None = None  # None if rehost does not know what the image holds
    libraries: Mapping[str, str] = field(default_factory=dict)  # a version may end in `.*`
    has: Sequence[str] = ()  # its other packages, whose versions are not pinned
    for_training: Sequence[str] = ()  # see images.toml
    is_lean: bool = False  # see images.toml
    cuda: str | None = None
    known_tags: Sequence[str] = ()


def read(uri: str, contract_is_named: bool) -> Image:
    name = uri.strip().partition("@")[0].rpartition("/")[2]
    repository, _, tag = name.partition(":")
    repository = _DEVICE.sub("", repository)
    family = next((f for f in _table()["family"] if repository in f["repositories"]), None)
    if family is None:
        return _unknown(name, repository, contract_is_named)
    rows: dict[str, list[str]] = {}
    for keys, row in family.get("rows", {}).items():
        for key in keys.split():
            rows.setdefault(key, []).extend(row.split())
    parsed = re.match(family["tag"], tag)
    version = numbers(parsed["version"]) if parsed else ()
    keys = [key for key in rows if version[: len(numbers(key))] == numbers(key)]
    told = version if family.get("any_version") else ()
    if not (parsed and keys):
        return Image(name, family["contract"], told, known_tags=list(rows))
    key = max(keys, key=len)
    libraries = dict(pin.split("==") for pin in rows[key])
    libraries |= {k: v for k, v in parsed.groupdict().items() if v and k != "version"}
    python = libraries.pop("python")
    if (minor := re.search(r"-py3(\d+)", tag)) and int(minor[1]) >= 8:
        python = f"3.{minor[1]}"
    named_cuda = re.search(r"-(cu\d+)", tag)
    return Image(
        name,
        family["contract"],
        told or numbers(key),
        python,
        libraries,
        [*_table()["everywhere"], *family.get("has", ())],
        family.get("for_training", ()),
        family.get("lean", False),
        named_cuda[1] if named_cuda else _row_for(_table()["cuda"], libraries.get("torch", "99")),
    )


def packages_of_any() -> set[str]:
    families = _table()["family"]
    rows = [row for family in families for row in family.get("rows", {}).values()]
    lines = [*" ".join(rows).split(), *(name for each in families for name in each.get("has", ()))]
    return {re.split("[<=]", line)[0] for line in [*lines, *_table()["everywhere"]]}


def companions(library: str, version: str) -> list[str]:
    """The packages, with version limits, to install with this release if there is no image."""
    return _row_for(_table()["companions"].get(library, {}), version) or []


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _row_for(rows: Mapping[str, Any], version: str) -> Any:
    return next((row for end, row in rows.items() if numbers(version) < numbers(end)), None)


def _unknown(name: str, repository: str, contract_is_named: bool) -> Image:
    if re.search(r"-neuronx?$", repository):
        raise Unsupported(f"args.image: {name} is for Inferentia, which rehost cannot run.")
    if contract_is_named:
        return Image(name)
    if reason := _table()["refused"].get(repository):
        raise ConfigError(f"args.image: {name} {reason}.")
    known = ", ".join(family["repositories"][0] for family in _table()["family"])
    raise ConfigError(
        f"args.image: {name} is not an image that rehost knows. For a copy, name its original, one "
        f"of {known}. For your own container, set `app` or `command`. Otherwise remove `image`."
    )


@cache
def _table() -> dict[str, Any]:
    common = Path(__file__).with_suffix(".toml")
    table = tomllib.loads(common.read_text()) | {"family": []}
    for path in sorted(common.parents[2].glob("contracts/*/images.toml")):
        own = tomllib.loads(path.read_text())
        table["family"] += own.get("family", [])
        table["refused"] |= own.get("refused", {})
    return table
