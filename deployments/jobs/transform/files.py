"""Which files a transform reads, and what identifies their content."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from ....configs import Address, ConfigError
from ....configs.transform import Transform
from ....handlers import RequestError
from ....handlers.codecs import text
from ....sources import SourceError, layout, places
from ....sources.errors import Missing, NoCredentials, Outage
from ....sources.places import Entry, Place

RECORD, LOCK = ".rehost-transform.json", ".rehost-transform.lock"
_AT_ONCE = 16

Item = TypeVar("Item")
Result = TypeVar("Result")
Guard = Callable[[str], object]  # raises for an address that the job may not use


@dataclass(frozen=True)
class InputFile:
    address: str
    name: str  # the path relative to the input; the output's path adds .out
    size: int
    fingerprint: str  # empty until a local file has been read

    @property
    def output_key(self) -> str:
        return f"{self.name}.out"


def listed(job: Transform, require_allowed: Guard = lambda _: None) -> list[InputFile]:
    """List the input files.

    `require_allowed` checks each address in a manifest before any lookup.
    """
    if job.data_type == "ManifestFile":
        found = _named(*_in_manifest(job.input, require_allowed))
    else:
        found = _at_prefix(job.input) if Address(job.input).is_s3 else _at_path(job.input)
    output, start = places.at(job.output).address(""), places.at(job.input).root

    def is_own_output(file: InputFile) -> bool:
        """Return whether a listed file is one of the job's own outputs.

        That happens if the output is below the input, or if the input's key prefix also matches the
        output folder.
        """
        is_beside = not f"{file.address}/".startswith(f"{start}/") and job.data_type == "S3Prefix"
        is_in_output = file.address.startswith(output) and file.name.endswith(".out")
        return is_in_output and (output.startswith(start) or is_beside)

    found = [f for f in found if not (is_own_output(f) or _is_litter(f.name))]
    for name, count in Counter(file.name for file in found).items():
        if not places.stays_inside(name):
            raise ConfigError(f"The name {name!r} cannot stand below the output. Rename it.")
        if count > 1:
            both = " and ".join(file.address for file in found if file.name == name)
            raise ConfigError(f"{both} would both give {name}.out. End --input with a slash.")
    if not found:
        raise Missing(f"{job.input} does not exist, or holds no file.")
    return found


def fingerprint(place: Place, key: str) -> str:
    """An S3 object's ETag, or a local file's SHA-256. Raises `SourceError`."""
    if not (entry := place.find(key)):
        raise Missing(f"{place.address(key)} does not exist.")
    if entry.etag:
        return entry.etag
    file: Any = place.open(key)
    try:
        with file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SourceError(f"{place.address(key)} cannot be read: {error.strerror}.") from None


def identified(file: InputFile) -> InputFile:
    return file if file.fingerprint else refreshed(file)


def refreshed(file: InputFile) -> InputFile:
    """The file as it is now. One that is gone or unreadable stays as it was last seen."""
    place, key = places.of_file(file.address)
    try:
        now = fingerprint(place, key)
        entry = now != file.fingerprint and place.find(key)
    except (Outage, NoCredentials):
        raise
    except SourceError:
        return file
    return replace(file, size=entry.size, fingerprint=now) if entry else file


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Run `work` on the items in threads, since on S3 each file costs a round trip."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(work, items))


def _is_litter(name: str) -> bool:
    """Return whether to skip a file.

    This includes the bookkeeping files of an earlier job, whose output may be this job's input.
    """
    last = name.rpartition("/")[2]
    return layout.is_litter(name) or last in (RECORD, LOCK) or fnmatchcase(last, ".*.partial")


def _named(place: Place, entries: Iterable[Entry], folder: str = "") -> list[InputFile]:
    return [
        InputFile(place.address(each.key), each.key.removeprefix(folder), each.size, each.etag)
        for each in entries
    ]


def _at_path(address: str) -> list[InputFile]:
    place, key = places.of_file(os.path.abspath(address))
    if entry := place.find(key):
        return _named(place, [entry])
    folder = places.at(address)
    return _named(folder, folder.entries())


def _at_prefix(address: str) -> list[InputFile]:
    """List every key with this prefix, as SageMaker does.

    Names are relative to the prefix's folder.
    """
    parent, _, start = address.rpartition("/")
    place, start = (places.at(address), "") if parent == "s3:/" else (places.at(parent), start)
    try:
        entries = list(place.entries(start))
    except SourceError as error:
        if isinstance(error, Outage | NoCredentials) or not start:
            raise
        raise SourceError(f"{error} To list only a folder, end --input with a slash.") from None
    # Some tools mark a folder with an empty object of its name.
    folders = {each.key.partition("/")[0] for each in entries if "/" in each.key}
    kept = [e for e in entries if e.size or e.key.removesuffix("_$folder$") not in folders]
    return _named(place, kept, f"{start}/" if start else "")


def _in_manifest(address: str, require_allowed: Guard) -> tuple[Place, list[Entry]]:
    home, key = places.of_file(os.path.abspath(address) if Address(address).is_local else address)
    try:
        with closing(home.open(key)) as file:
            head, *names = text.read_json(file.read())
        parent, _, start = head["prefix"].rpartition("/")
        keys = [start + name for name in names]
    except (RequestError, ValueError, TypeError, KeyError, AttributeError):
        raise ConfigError(
            f'{address} is no manifest. That is as in [{{"prefix": "s3://bucket/in/"}}, "a.csv"].'
        ) from None
    place, entries = places.at(parent), []
    for key in dict.fromkeys(keys):
        require_allowed(place.address(key))
        if not (entry := place.find(key)):
            raise Missing(f"The manifest names {place.address(key)}, which does not exist.")
        entries.append(entry)
    return place, entries
