"""A job's items, from each of the three sources, read as a stream."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ....sources import SourceError
from ....sources.compat import is_relative_to
from ...errors import BadRequest
from .storage import Storage

SOURCES = ("item_list", "file_path_lister", "delimited_files")
_GLOB_PARTS = {"**": ".*", "*": "[^/]*", "?": "[^/]", "{": "(?:", "}": ")"}


@dataclass(frozen=True)
class Items:
    source: str
    batch_size: int
    storage: Storage
    listed: list[Any]  # the items themselves, or the prefixes of the files
    includes: list[re.Pattern[str]]
    excludes: list[re.Pattern[str]]

    @classmethod
    def parse(cls, submission: dict[str, Any], storage: Storage) -> Items:
        given = [name for name in SOURCES if submission.get(name) is not None]
        if len(given) != 1 or not isinstance(fields := submission[given[0]], dict):
            raise BadRequest(f"specify exactly one of {', '.join(SOURCES)}, as an object")
        (source,) = given
        key = "items" if source == "item_list" else "s3_paths"
        if unknown := fields.keys() - {key, "batch_size", "includes", "excludes"}:
            raise BadRequest(f"{source}: unknown field {min(unknown)!r}")
        if not (isinstance(listed := fields.get(key), list) and listed):
            raise BadRequest(f"{source}.{key} must be a list that is not empty")
        if source != "item_list":
            for prefix in listed:
                _check_prefix(prefix, storage)
        size = positive(fields, "batch_size", f"{source}.")
        return cls(
            source, size, storage, listed, _globs(fields, "includes"), _globs(fields, "excludes")
        )

    def files(self) -> Iterator[str]:
        for prefix in [] if self.source == "item_list" else self.listed:
            for address in self.storage.starting_with(prefix):
                wanted = not self.includes or any(glob.fullmatch(address) for glob in self.includes)
                if wanted and not any(glob.fullmatch(address) for glob in self.excludes):
                    yield address

    def batches(self) -> Iterator[list[Any]]:
        if self.source == "item_list":
            items = iter(self.listed)
        else:
            items = self.files() if self.source == "file_path_lister" else self._records()
        while batch := list(islice(items, self.batch_size)):
            yield batch

    def _records(self) -> Iterator[Any]:
        for address in self.files():
            with self.storage.lines(address) as lines:
                for number, line in enumerate(lines, 1):
                    try:
                        if line.strip():
                            yield json.loads(line)
                    except ValueError as error:
                        raise SourceError(
                            f"{address}, line {number}, is not JSON: {error}"
                        ) from None


def positive(fields: dict[str, Any], key: str, place: str = "") -> int:
    if type(fields.get(key)) is not int or fields[key] < 1:
        raise BadRequest(f"{place}{key} must be a whole number of at least 1")
    return fields[key]


def _check_prefix(prefix: Any, storage: Storage) -> None:
    """Validate a caller's prefix. A local path must be inside the project or a mounted folder."""
    if not isinstance(prefix, str) or "\0" in prefix:
        raise BadRequest("s3_paths must be a list of addresses")
    try:
        path = storage.local(prefix)
    except SourceError as error:
        raise BadRequest(str(error)) from None
    roots = [Path(root).resolve() for root in (storage.project, *storage.mounts.values())]
    if path and (
        ".." in path.parts or not any(is_relative_to(path.resolve(), root) for root in roots)
    ):
        raise BadRequest(f"{prefix!r} is neither on S3 nor in the project or one of cortex.mounts")


def _globs(fields: dict[str, Any], key: str) -> list[re.Pattern[str]]:
    def translated(glob: str) -> str:
        parts, depth = [], 0
        for token in re.findall(r"\*\*+|\[[^\]]+\]|.", glob):
            depth += (token == "{") - (token == "}")
            if token.startswith("[") and len(token) > 1:
                parts.append(token.replace("[!", "[^", 1))
            else:
                parts.append(
                    "|"
                    if token == "," and depth
                    else _GLOB_PARTS.get(token[:2]) or re.escape(token)
                )
        return "".join(parts)

    globs = fields.get(key) or []
    try:
        if isinstance(globs, list):
            return [re.compile(translated(glob)) for glob in globs]
    except (TypeError, re.error):
        pass
    raise BadRequest(f"{key} must be a list of glob patterns")
