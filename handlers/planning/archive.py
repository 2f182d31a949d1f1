"""A model's files and settings, as a contract sees them in the server and in a worker."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...configs import Address
from ...sources import layout
from ...sources.compat import is_relative_to

# The names of the two folders in a plan's paths, and in a worker's private copy.
MODEL, SCRIPT = "model", "script"
# The first release that gets fast paths. Earlier pipelines store a request's arguments.
OLDEST_TRANSFORMERS = (4, 17)

T = TypeVar("T")


@dataclass(frozen=True)
class BatchOptions:
    max_size: int | None
    max_wait_ms: float
    merge: bool
    retry: bool | None = None


@dataclass(frozen=True)
class Options:
    """The keys of `args` that apply to every contract, without pydantic."""

    source: str
    contract: str | None
    image: str | None
    libraries: str
    python: str | None
    requirements: str | Sequence[str]
    cpus: float | None
    accelerate: bool
    precision: str
    allow_inputs: Sequence[str]
    timeout_s: float
    max_body_mb: float
    max_unpacked_gb: float
    batch: BatchOptions
    every_key: Mapping[str, Any] = field(repr=False)  # for `Key` to read

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Options:
        values = {**settings, "batch": BatchOptions(**settings["batch"]), "every_key": settings}
        return cls(**{name: values[name] for name in cls.__dataclass_fields__})


@dataclass(frozen=True)
class Key(Generic[T]):
    """A key of `args` that a contract owns. The contract lists it in `Contract.keys`."""

    name: str  # dotted for a nested key
    only_for: str | None = None  # if set, other contracts refuse the key, and name this as its use
    names_server: bool = False  # the key names the code that serves, so the user needs no advice

    def of(self, archive: Archive) -> T:
        value: Any = archive.options.every_key
        for part in self.name.split("."):
            value = value[part]
        return value


@dataclass(frozen=True)
class Archive:
    """A fetched model."""

    options: Options
    env: Mapping[str, str]
    root: Path
    script: Path | None = None  # a file or folder of code kept outside the archive
    named_file: str | None = None  # the file in `root` that `source` names, if it names one
    origin: Path | None = None  # the user's own folder, if `root` is a copy of one
    stepped_into: tuple[str, ...] = ()  # the single-child folders between the source and `root`
    image_version: tuple[int, ...] = ()  # if `image` names one of this contract's images

    @property
    def from_hub(self) -> bool:
        return Address(self.options.source).is_hub

    @property
    def max_bytes(self) -> int:
        return int(self.options.max_unpacked_gb * 1e9)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """The files at the top level with one of these endings."""
        entries = layout.entries(self.root)
        return [p for p in entries if p.name.lower().endswith(suffixes) and p.is_file()]

    def portable(self, path: Path | None) -> str | None:
        """Return a name for a file of the archive that is valid on any node and in any copy."""
        if path is None:
            return None
        if self.script and (is_relative_to(path, self.script) or path == self._script_folder):
            return f"{SCRIPT}/{path.relative_to(self._script_folder)}"
        return f"{MODEL}/{os.path.relpath(path, self.root)}"

    def located(self, portable: str | None) -> Path | None:
        if portable is None:
            return None
        folder, _, name = portable.partition("/")
        return Path(
            os.path.normpath((self.root if folder == MODEL else self._script_folder) / name)
        )

    @property
    def _script_folder(self) -> Path:
        assert self.script
        return self.script if self.script.is_dir() else self.script.parent
