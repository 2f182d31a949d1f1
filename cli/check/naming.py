"""Short, distinct application names for a list of addresses."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...sources.fetching import archives

_RESERVED = ("ingress",)


def from_addresses(addresses: Sequence[str]) -> list[str]:
    """Name each address after its file. If names collide, use the folders that tell them apart."""
    paths = {address: address.rstrip("/").split("/") for address in addresses}
    namesakes = defaultdict(list)
    for address, parts in paths.items():
        namesakes[_stem(parts[-1])].append(address)
    names = {}
    for stem, group in namesakes.items():
        for address in group:
            folders = _distinguishing_folders(paths[address], [paths[other] for other in group])
            names[address] = "-".join(folders if folders and stem == "model" else [*folders, stem])
    return [names[address] for address in addresses]


def distinct(names: Iterable[str]) -> list[str]:
    """Make the names safe for URLs, and add a number to any that repeats."""
    taken: dict[str, None] = dict.fromkeys(_RESERVED)
    for name in names:
        plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        base = candidate = re.sub(r"[^\w.-]+", "-", plain).strip(".-")[:100] or "model"
        number = 1
        while candidate in taken:
            number += 1
            candidate = f"{base}-{number}"
        taken[candidate] = None
    return list(taken)[len(_RESERVED) :]


def _stem(name: str) -> str:
    endings = (*archives.SUFFIXES, ".yaml", ".yml")
    return next((name[: -len(end)] for end in endings if name.lower().endswith(end)), name)


def _distinguishing_folders(own: list[str], rivals: list[list[str]]) -> list[str]:
    folders: list[str] = []
    for up in range(2, len(own) + 1):
        alike = [path for path in rivals if path[-up:][0] == own[-up]]
        if len(alike) < len(rivals):
            folders.insert(0, own[-up])
        rivals = alike
    # SageMaker puts every training job's model in a folder named "output".
    if folders == ["output"] and len(own) > 2 and own[-2] == "output":
        return [own[-3]]
    return [name for name in folders if name != "output"] or folders
