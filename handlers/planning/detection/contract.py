"""What planning asks of a contract. None of it runs the model's code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..archive import Archive, Key
from ..plan import Recipe


@dataclass(frozen=True)
class Conventions:
    """What planning must know of a contract before it has fetched an archive."""

    # Files, or folders with a closing slash, that mark the folder around them as a model.
    markers: tuple[str, ...] = ()
    project_files: tuple[str, ...] = ()  # endings of files that `source` may name for their folder
    model_archives: tuple[str, ...] = ()  # endings of archives that are surely models
    other_archives: tuple[str, ...] = ()  # names of archives that lie beside models but are not
    # Pairs of suffixes. Replacing the first by the second in an archive's address gives the address
    # where its script may be.
    code_beside: tuple[tuple[str, str], ...] = ()
    ignore_files: tuple[str, ...] = ()  # files that exclude others, in the syntax of .gitignore
    hub_scripts: tuple[str, ...] = ()  # code in a Hub repository, which may read any of its files
    # Settings that rehost reads and that are never secret. Configs and errors show their values.
    public_variables: tuple[str, ...] = ()
    # What the old server set for the archives of a multi-model endpoint, and in a batch transform.
    multi_model_variables: tuple[tuple[str, str], ...] = ()
    transform_variables: tuple[tuple[str, str], ...] = ()
    archive_folders: tuple[str, ...] = ()  # absolute paths below which a script finds its archive
    # Functions that yield (variable, address) for each variable that names code or a model outside
    # the archive.
    read_addresses: tuple[Callable[[Mapping[str, str]], Iterable[tuple[str, str]]], ...] = ()
    # The settings that a model's variables imply for fetching it.
    fetch_settings: Callable[[Mapping[str, str]], dict[str, Any]] | None = None
    find_script: Callable[[Archive], Path | None] | None = None


class Contract(ABC):
    name: str
    order: int  # an archive is tried against the contracts from the lowest number up
    keys: tuple[Key[Any], ...] = ()
    conventions = Conventions()
    overrides_image = False  # whether a match by `detect` wins over the image's contract

    @abstractmethod
    def detect(self, archive: Archive) -> str | None:
        """Why the archive follows this contract, or None."""

    @abstractmethod
    def recipe(self, archive: Archive) -> Recipe:
        """How to serve it. Raises `LoadError` for what cannot be served."""

    def fallback(self, archive: Archive) -> str | None:
        """As `detect`, for weaker signs, which count only if no contract has detected its own."""
        return None

    def advice(self, archive: Archive) -> str | None:
        """What to set, if the archive looks as if it needs this contract and lacks a key."""
        return None

    def parts(self, archive: Archive) -> list[dict[str, Any]]:
        """If the archive holds several models, the settings that pick each."""
        return []
