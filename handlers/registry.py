"""The contracts, in the order in which an archive is tried against them."""

from functools import cache
from importlib import import_module

from ..configs import ConfigError, LoadError
from ..configs.errors import suggest
from ..sources import layout
from .contract import Archive, Contract

# Each subpackage has a `CONTRACT`, and imports its heavy libraries only in `load`.
_SUBPACKAGES = (
    "cortex",
    "model_builder",
    "mms",
    "neo",
    "mxnet",
    "huggingface",
    "pytorch",
    "sklearn",
    "sagemaker",
)


@cache
def contracts() -> dict[str, Contract]:
    found = [import_module(f".{name}", __package__).CONTRACT for name in _SUBPACKAGES]
    return {contract.name: contract for contract in found}


def named(name: str) -> Contract:
    if name not in contracts():
        raise ConfigError(f"args.contract: {name!r} is unknown. {suggest(name, contracts())}")
    return contracts()[name]


def detect(archive: Archive) -> tuple[Contract, str]:
    """The archive's contract, and why."""
    if archive.args.contract:
        return named(archive.args.contract), "`contract` names it"
    for contract in contracts().values():
        if reason := contract.detect(archive):
            return contract, reason
    names = ", ".join(path.name for path in layout.entries(archive.root)[:12]) or "nothing"
    raise LoadError(
        f"{archive.args.source} has no script and no model file that rehost knows; it holds "
        f"{names}. Put the script at code/inference.py or name it with `script`, or set `contract`."
    )
