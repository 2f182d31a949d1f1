"""Lists and reads the places that a Cortex project names: S3, or folders that stand in for it."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ....sources import SourceError, layout
from ....sources.compat import removeprefix, removesuffix
from ...planning.archive import Archive

if TYPE_CHECKING:
    from ....sources.fetching.s3 import Bucket


@dataclass(frozen=True, order=True)
class File:
    name: str  # below the address that was listed; empty if that is the file itself
    size: int
    tag: str  # changes with the content
    modified: float


@dataclass
class Storage:
    project: Path  # the user's own folder, where changes show, not the private copy
    mounts: Mapping[str, str]
    env: Mapping[str, str] = field(repr=False)
    snapshot: Path | None = None  # the private copy, for an API that must not see changes
    _buckets: dict[str, Bucket] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, archive: Archive, is_live: bool = True) -> Storage:
        project, mounts = archive.origin or archive.root, archive.options.cortex.mounts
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
        if address.startswith("s3://"):
            return None
        if "://" in address:
            raise SourceError(
                f"rehost cannot read {address}. Copy it to a folder and name that in cortex.mounts."
            )
        if self.snapshot and ".." not in Path(address).parts and (self.snapshot / address).exists():
            return self.snapshot / address
        return self.project / os.path.expanduser(address)

    def files(self, address: str) -> list[File]:
        """The file at an address, or the files below it."""
        if path := self.local(address):
            return list(_local_files(path))
        bucket, key = self._bucket(address)
        key = key.rstrip("/")
        found = []
        for item in bucket.objects(key):
            if item.key == key or not key or item.key.startswith(f"{key}/"):
                found.append(
                    File(item.key[len(key) :].lstrip("/"), item.size, item.etag, item.modified)
                )
        return [file for file in found if not layout.is_litter(file.name)]

    def starting_with(self, prefix: str) -> Iterator[str]:
        """The addresses of all files that start with `prefix`, which need not end at a slash."""
        if (path := self.local(prefix)) is None:
            bucket, key = self._bucket(prefix)
            yield from (f"s3://{bucket.name}/{item.key}" for item in bucket.objects(key))
            return
        shown = prefix.rstrip("/") if "://" in prefix else str(path)
        whole = prefix.endswith("/") or path in (self.project, *map(Path, self.mounts.values()))
        siblings = [path] if whole else layout.entries(path.parent) if path.parent.is_dir() else []
        for sibling in (each for each in siblings if each.name.startswith(path.name)):
            start = shown + removeprefix(sibling.name, path.name)
            yield from (f"{start}/{file.name}".rstrip("/") for file in _local_files(sibling))

    def download(self, address: str, files: list[File], folder: Path) -> None:
        """Writes `files` below `folder`. A lone file keeps its own name."""
        base = address.rstrip("/").rpartition("/")[2]
        if path := self.local(address):
            for file in files:
                target = folder / (file.name or base)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path / file.name, target)
            return
        from ....sources.fetching.s3 import Object

        bucket, key = self._bucket(address.rstrip("/"))
        objects = [Object(f"{key}/{f.name}".strip("/"), f.size, f.tag, f.modified) for f in files]
        bucket.download(objects, key if files[0].name else removesuffix(key, base), folder)

    def copy(self, address: str, folder: Path) -> Path:
        """A copy in `folder` of the file or folder at an address, under its own name."""
        if not (files := self.files(address)):
            raise SourceError(f"The model {address} does not exist.")
        target = folder / address.rstrip("/").rpartition("/")[2]
        self.download(address, files, target if files[0].name else folder)
        return target

    @contextmanager
    def lines(self, address: str) -> Iterator[Iterator[bytes]]:
        if path := self.local(address):
            with path.open("rb") as file:
                yield file
        else:
            bucket, key = self._bucket(address)
            with closing(bucket.open(key)) as body:
                yield io.BufferedReader(body)

    def _bucket(self, address: str) -> tuple[Bucket, str]:
        from ....sources.fetching import s3

        name, key = s3.split(address)
        if name not in self._buckets:
            self._buckets[name] = s3.Bucket(name, self.env)
        return self._buckets[name], key


def _local_files(path: Path) -> Iterator[File]:
    for file in layout.files(path) if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            stat = file.stat()
            name = "" if file == path else file.relative_to(path).as_posix()
            yield File(name, stat.st_size, f"{stat.st_mtime_ns}:{stat.st_ino}", stat.st_mtime)
