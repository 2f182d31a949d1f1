"""Lists and reads the locations that a Cortex project names, on S3 or in local folders."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....configs import Address
from ....sources import SourceError, layout, places
from ....sources.compat import removeprefix
from ...planning.archive import Archive
from . import MOUNTS


@dataclass(frozen=True, order=True)
class File:
    name: str  # relative to the listed address, or empty if that address is the file itself
    size: int
    tag: str  # changes when the content changes
    modified: float


@dataclass
class Storage:
    project: Path  # the user's own folder, where updates appear, rather than rehost's copy
    mounts: Mapping[str, str]
    env: Mapping[str, str] = field(repr=False)
    snapshot: Path | None = None  # rehost's copy, for an API that must not see updates

    @classmethod
    def of(cls, archive: Archive, is_live: bool = True) -> Storage:
        project, mounts = archive.origin or archive.root, MOUNTS.of(archive)
        return cls(project, mounts, archive.env, None if is_live else archive.root)

    def as_json(self) -> dict[str, Any]:
        return {"project": str(self.project), "mounts": dict(self.mounts), "env": dict(self.env)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Storage:
        return cls(Path(data["project"]), data["mounts"], data["env"])

    def local(self, address: str) -> Path | None:
        """The path that an address means, or None if it is on S3."""
        for prefix in sorted(self.mounts, key=len, reverse=True):
            if f"{address}/".startswith(f"{prefix.rstrip('/')}/"):
                return Path(self.mounts[prefix], address[len(prefix.rstrip("/")) :].lstrip("/"))
        if (parsed := Address(address)).is_s3:
            return None
        if not parsed.is_local:
            raise SourceError(
                f"rehost cannot read {address}. Copy it to a folder and name that in cortex.mounts."
            )
        if self.snapshot and ".." not in Path(address).parts and (self.snapshot / address).exists():
            return self.snapshot / address
        return self.project / os.path.expanduser(address)

    def files(self, address: str) -> list[File]:
        """The file at an address, or the files below it."""
        place, key = self._place(address.rstrip("/"))
        found = []
        for entry in place.entries(key):
            name, tag = entry.key[len(key) :], entry.etag or f"{entry.modified}:{entry.inode}"
            if (not key or name[:1] in ("", "/")) and not layout.is_litter(name):
                found.append(File(name.lstrip("/"), entry.size, tag, entry.modified))
        return found

    def starting_with(self, prefix: str) -> Iterator[str]:
        """The addresses of all files that start with `prefix`, which need not end at a slash."""
        if (path := self.local(prefix)) is None:
            bucket, key = self._place(prefix)
            yield from (bucket.address(entry.key) for entry in bucket.entries(key))
            return
        shown = str(path) if Address(prefix).is_local else prefix.rstrip("/")
        whole = prefix.endswith("/") or path in (self.project, *map(Path, self.mounts.values()))
        siblings = [path] if whole else layout.entries(path.parent) if path.parent.is_dir() else []
        for sibling in (each for each in siblings if each.name.startswith(path.name)):
            start = shown + removeprefix(sibling.name, path.name)
            for entry in places.at(os.path.realpath(path.parent)).entries(sibling.name):
                yield start + removeprefix(entry.key, sibling.name)

    def download(self, address: str, files: list[File], folder: Path) -> None:
        """Writes `files` below `folder`. A lone file keeps its own name."""
        place, key = self._place(address.rstrip("/"))
        base = address.rstrip("/").rpartition("/")[2]
        entries = {
            f.name or base: places.Entry(f"{key}/{f.name}".strip("/"), f.size, f.modified)
            for f in files
        }
        place.download(entries, folder)

    def copy(self, address: str, folder: Path) -> Path:
        """A copy in `folder` of the file or folder at an address, under its own name."""
        if not (files := self.files(address)):
            raise SourceError(f"The model {address} does not exist.")
        target = folder / address.rstrip("/").rpartition("/")[2]
        self.download(address, files, target if files[0].name else folder)
        return target

    @contextmanager
    def lines(self, address: str) -> Iterator[Iterator[bytes]]:
        place, key = self._place(address)
        with closing(place.open(key)) as file:
            yield io.BufferedReader(file)  # pyright: ignore[reportArgumentType]

    def _place(self, address: str) -> tuple[places.Place, str]:
        path = self.local(address)
        return places.of_file(os.path.realpath(path) if path else address, self.env)
