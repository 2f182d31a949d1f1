"""The contracts, in the order in which an archive is tried against them."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from ....configs import ConfigError, LoadError
from ....configs.errors import suggest
from ....sources import layout
from ..archive import Archive, Key
from .contract import Contract, Conventions


@cache
def contracts() -> dict[str, Contract]:
    """The `CONTRACT` of every subpackage of `contracts` that has a module `contract`."""
    package = import_module("...contracts", __package__)
    found = [
        import_module(f"{package.__name__}.{path.parent.name}.contract").CONTRACT
        for path in sorted(Path(package.__path__[0]).glob("*/contract.py"))
    ]
    return {each.name: each for each in sorted(found, key=lambda each: each.order)}


@cache
def conventions() -> Conventions:
    """The conventions of all contracts together."""
    each = [contract.conventions for contract in contracts().values()]

    def fetch_settings(env: Mapping[str, str]) -> dict[str, Any]:
        readers = {one.fetch_settings for one in each if one.fetch_settings}
        return {key: value for read in readers for key, value in read(env).items()}

    names = {
        field: tuple(dict.fromkeys(name for one in each for name in getattr(one, field)))
        for field, empty in vars(Conventions()).items()
        if empty == ()
    }
    find_script = next(filter(None, (one.find_script for one in each)), None)
    return Conventions(**names, fetch_settings=fetch_settings, find_script=find_script)


def named(name: str) -> Contract:
    if name not in contracts():
        raise ConfigError(f"args.contract: {name!r} is unknown. {suggest(name, contracts())}")
    return contracts()[name]


def detected(archive: Archive, in_any_image: bool = False) -> tuple[Contract, str] | None:
    for contract in contracts().values():
        if (contract.overrides_image or not in_any_image) and (reason := contract.detect(archive)):
            return contract, reason
    return None


def fallback(archive: Archive) -> tuple[Contract, str] | None:
    for contract in contracts().values():
        if reason := contract.fallback(archive):
            return contract, reason
    return None


def refuse_others_keys(contract: Contract, archive: Archive) -> None:
    for key in _keys_in_use(archive):
        if key.only_for and key not in contract.keys:
            raise ConfigError(f"args.{key.name} is for {key.only_for}, not for {contract.name}.")


def _keys_in_use(archive: Archive) -> list[Key[Any]]:
    return [key for each in contracts().values() for key in each.keys if key.of(archive)]


def advice(archive: Archive) -> str | None:
    if archive.from_hub or any(key.names_server for key in _keys_in_use(archive)):
        return None
    # The later contracts are the simpler ways to run a model.
    return next(
        filter(None, (each.advice(archive) for each in reversed(contracts().values()))), None
    )


def detect(archive: Archive) -> tuple[Contract, str]:
    """The archive's contract, and why."""
    if found := detected(archive) or fallback(archive):
        return found
    names = ", ".join(path.name for path in layout.entries(archive.root)[:12]) or "nothing"
    raise LoadError(
        f"{archive.options.source} has no script and no model file that rehost knows; it holds "
        f"{names}. A model has one of {', '.join(conventions().markers)}. Name a script that is "
        "elsewhere with `script`, or set `contract`."
    )
