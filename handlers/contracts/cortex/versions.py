"""Tracks which model versions exist in storage, and which of them are completely uploaded."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ....configs.cortex import Api, ModelSource
from .storage import File, Storage


@dataclass(frozen=True)
class Version:
    """A snapshot of one model version. If a file changes, the result is a different `Version`."""

    name: str
    number: int
    address: str
    signature_key: str | None
    stamp: int  # a hash of the files' names, sizes and tags
    modified: float = field(compare=False)
    is_whole: bool = field(compare=False)


def stamp_of(files: list[File]) -> int:
    return hash(frozenset(files))


class Versions:
    """Accepts a change only when two listings in a row agree, so that an upload can finish."""

    def __init__(self, api: Api, storage: Storage) -> None:
        self._api, self._storage = api, storage
        self._numbered: set[str] = set()  # models that are known to have version folders
        self._previous = self._list()
        self.current = _by_model(each for each in self._previous.values() if each.is_whole)

    def refresh(self) -> None:
        listed = self._list()
        kept = {(v.name, v.number): v for versions in self.current.values() for v in versions}
        for key in kept.keys() - listed.keys() - self._previous.keys():
            del kept[key]
        kept.update({k: v for k, v in listed.items() if v.is_whole and v == self._previous.get(k)})
        self._previous, self.current = listed, _by_model(kept.values())

    def _list(self) -> dict[tuple[str, int], Version]:
        models = [(source, self._storage.files(source.path)) for source in self._api.models]
        if parent := self._api.models_dir:
            for name, files in _by_folder(self._storage.files(parent.path)).items():
                if name:
                    models.append(
                        (
                            replace(parent, name=name, path=f"{parent.path.rstrip('/')}/{name}"),
                            files,
                        )
                    )
        versions = (version for model in models for version in self._versions_of(*model))
        return {(version.name, version.number): version for version in versions}

    def _versions_of(self, source: ModelSource, files: list[File]) -> Iterable[Version]:
        folders = _by_folder(files)
        numbered = {
            name: inside for name, inside in folders.items() if name.isascii() and name.isdigit()
        }
        places = {
            int(name): (f"{source.path.rstrip('/')}/{name}", inside)
            for name, inside in numbered.items()
        }
        # A README or a staging folder beside version folders does not hide them. But a Python
        # model's own files may have any layout, numbered folders included.
        if places and (self._api.runtime != "python" or folders.keys() <= {*numbered, ""}):
            self._numbered.add(source.name)
        if files and not (places and source.name in self._numbered):
            places = {1: (source.path, files)}
        for number, (address, inside) in places.items():
            whole = _is_whole(self._api.runtime, [file.name or address for file in inside])
            newest = max(file.modified for file in inside)
            yield Version(
                source.name,
                number,
                address,
                source.signature_key,
                stamp_of(inside),
                newest,
                whole,
            )


def _by_model(versions: Iterable[Version]) -> dict[str, list[Version]]:
    """Group versions by model name, with the highest version number first."""
    models = defaultdict(list)
    for version in sorted(versions, key=lambda version: (version.name, -version.number)):
        models[version.name].append(version)
    return dict(models)


def _by_folder(files: list[File]) -> dict[str, list[File]]:
    """Group files by their top-level folder. Files in no folder go under the key ""."""
    folders = defaultdict(list)
    for file in files:
        first, slash, rest = file.name.partition("/")
        folders[first if slash else ""].append(replace(file, name=rest) if slash else file)
    return folders


def _is_whole(runtime: str, names: list[str]) -> bool:
    if runtime == "onnx":
        return sum(name.endswith(".onnx") for name in names) == 1
    if runtime == "tensorflow" and not (len(names) == 1 and names[0].endswith(".zip")):
        shards = [
            int(m[1])
            for name in names
            if (m := re.fullmatch(r"variables/variables\.data-\d+-of-(\d+)", name))
        ]
        has_variables = "variables/variables.index" in names
        return "saved_model.pb" in names and (
            set(shards) == {len(shards)} if has_variables else not shards
        )
    return True
