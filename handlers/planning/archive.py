"""A model's files and settings, as a contract sees them in the server and in a worker."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...sources import layout
from ...sources.compat import is_relative_to

# The names of the two folders in a plan's paths, and in a worker's private copy.
MODEL, SCRIPT = "model", "script"


@dataclass(frozen=True)
class BatchOptions:
    max_size: int | None
    max_wait_ms: float
    merge: bool
    retry: bool | None = None


@dataclass(frozen=True)
class CortexOptions:
    release: str | None
    mounts: Mapping[str, str]
    poll_s: float


@dataclass(frozen=True)
class Options:
    """The keys of `args` that contracts read, without pydantic."""

    source: str
    contract: str | None
    image: str | None
    api: str | None
    app: str | None
    command: Sequence[str] | None
    libraries: str
    python: str | None
    requirements: str | Sequence[str]
    cpus: float | None
    accelerate: bool
    precision: str
    raw_body: bool | None
    envelope: str | None
    allow_inputs: Sequence[str]
    timeout_s: float
    max_body_mb: float
    max_unpacked_gb: float
    batch: BatchOptions
    cortex: CortexOptions

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Options:
        values = {name: settings[name] for name in cls.__dataclass_fields__}
        values["batch"] = BatchOptions(**settings["batch"])
        values["cortex"] = CortexOptions(**settings["cortex"])
        return cls(**values)


@dataclass(frozen=True)
class Archive:
    """A fetched model."""

    options: Options
    env: Mapping[str, str]
    root: Path
    script: Path | None = None  # a file or folder of code kept outside the archive
    named_file: str | None = None  # the file in `root` that `source` names, if it names one
    origin: Path | None = None  # the user's own folder, if `root` is a copy of one
    stepped_into: tuple[str, ...] = ()  # the lone folders that lead from the source to `root`
    image_version: tuple[int, ...] = ()  # if `image` names one of this contract's images

    @property
    def from_hub(self) -> bool:
        return self.options.source.startswith("hf://")

    @property
    def max_bytes(self) -> int:
        return int(self.options.max_unpacked_gb * 1e9)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        """The files at the top level with one of these endings."""
        entries = layout.entries(self.root)
        return [p for p in entries if p.name.lower().endswith(suffixes) and p.is_file()]

    def portable(self, path: Path | None) -> str | None:
        """A name for one of its files that holds on any node, and in any copy."""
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
