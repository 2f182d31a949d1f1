"""Reads from a saved model which libraries and versions wrote it. Nothing is unpickled."""

from __future__ import annotations

import bz2
import lzma
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

_BLOCK, _OVERLAP = 1 << 22, 512
_MAX_BLOCKS = 512
_BLOCKS_WITH_NAMES = 4  # Searching for modules is slow, and a pickle names its classes early.
# Protocols 0 and 1 have no header, and begin an object with its class or its reconstructor.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(?[ci][\w.]+\n\w+\n[pq(]|\([dl]p\d\n|[}\]]q[\0\1]")
_NPY = re.compile(rb"\x93NUMPY[^\n]*'\|O'[^\n]*\n")  # An array of objects is a pickle.
_OLD_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"

# A module before a class's name, in protocols 2 and 3, and in 4 and 5.
_MODULE = re.compile(
    rb"c([A-Za-z_][\w.]*)\n[\w.]+\n|\x8c.([A-Za-z_][\w.]*)\x94\x8c.[\w.]+\x94\x93", re.DOTALL
)
# Matches the pickled key, its memo opcode, an optional frame, and the value's opcode and length.
_SKLEARN = re.compile(
    rb"_sklearn_version(?:\x94|q.|r....)?(?:\x95.{8})?(?:[\x8cU](.)|X(.)\0\0\0)", re.DOTALL
)
_SKLEARN_AS_TEXT = re.compile(rb"_sklearn_version'?\np\d+\n(?:V|S')([\w.+]+)")
_XGBOOST_JSON = re.compile(rb'\s*\{\s*"(learner|Config)"|\{L\0{7}.(learner|Config)', re.DOTALL)
_XGBOOST_VERSIONS = (
    re.compile(rb'"version":\s*\[\s*(\d+),\s*(\d+),\s*(\d+)\s*\]'),
    re.compile(rb"version\[#L\0{7}\x03i(.)i(.)i(.)", re.DOTALL),
)
_XGBOOST_BINARY = re.compile(
    rb"(?:binf)?(.{136})([\x05-\x28])\0{7}(?=(?:binary|count|multi|rank|reg|survival):)", re.DOTALL
)


@dataclass
class Provenance:
    is_pickle: bool = False
    modules: set[str] = field(default_factory=set)  # the top-level packages that loading imports
    submodules: set[str] = field(default_factory=set)  # the full names of those modules
    versions: dict[str, str] = field(default_factory=dict)  # by package; one may end in `.*`
    is_booster: bool = False  # XGBoost's own model, as opposed to an object that holds one

    @property
    def is_model(self) -> bool:
        return bool(self.versions or self.modules)


@dataclass(frozen=True)
class BinaryHeader:
    """The start of XGBoost's first file format."""

    features: int
    classes: int
    version: str
    objective: str

    @classmethod
    def of(cls, content: bytes) -> BinaryHeader | None:
        found = _XGBOOST_BINARY.match(content)
        if not found:
            return None
        features, classes, major, minor = struct.unpack_from("<4xIi8xII", found[1])
        objective = content[found.end() :][: ord(found[2])].decode(errors="replace")
        return cls(features, classes, f"{major}.{minor}.*" if major else "0.90", objective)


def read(path: Path) -> Provenance:
    """The result is empty for a file that is neither a pickle nor an XGBoost model."""
    with suppress(OSError, EOFError, zlib.error, lzma.LZMAError), path.open("rb") as file:
        start = file.read(_OVERLAP)
        if header := BinaryHeader.of(start):
            return Provenance(versions={"xgboost": header.version}, is_booster=True)
        if _XGBOOST_JSON.match(start):
            file.seek(max(path.stat().st_size - _OVERLAP, 0))
            return Provenance(versions=_xgboost_version(file.read()), is_booster=True)
        if not start.startswith(_OLD_TORCH):
            offset = file.seek(header.end() if (header := _NPY.match(start)) else 0)
            return _of_pickle(_blocks(file, start[offset:]))
    return Provenance()


def _of_pickle(blocks: Iterator[bytes]) -> Provenance:
    found, last = Provenance(is_pickle=True), b""
    for number, block in zip(range(_MAX_BLOCKS), blocks):
        if number == 0:
            if not _PICKLE.match(block):
                break
            found.is_booster = bool(re.search(rb"(?s)xgboost\.core.{1,3}Booster", block[:56]))
        last = last[-_OVERLAP:] + block
        if number < _BLOCKS_WITH_NAMES:
            found.submodules |= {(old or new).decode() for old, new in _MODULE.findall(last)}
            found.modules |= {name.partition(".")[0] for name in found.submodules}
        if version := _sklearn_version(last):
            found.versions.setdefault("scikit-learn", version)
        if "xgboost" in found.modules:
            found.versions.update(_xgboost_version(last))
    if "xgboost" in found.modules:
        found.versions.setdefault("xgboost", "0.90")  # The last release without a version field.
    return found if last else Provenance()


def _sklearn_version(content: bytes) -> str | None:
    if (key := _SKLEARN.search(content)) and key.end() + ord(key[1] or key[2]) <= len(content):
        version = content[key.end() :][: ord(key[1] or key[2])].decode(errors="replace")
    else:
        version = key[1].decode() if (key := _SKLEARN_AS_TEXT.search(content)) else ""
    # A development build is taken for its nearest release.
    release = re.match(r"\d+\.\d+(\.\d+(\.post\d+)?)?", version)
    return release and (version if release[0] == version else f"{release[0]}.*")


def _xgboost_version(content: bytes) -> dict[str, str]:
    content = content.replace(b"\\u0000", b"\0")  # As protocol 0 writes it.
    for pattern, number in zip(_XGBOOST_VERSIONS, (int, ord)):
        if found := pattern.search(content):
            return {"xgboost": ".".join(str(number(part)) for part in found.groups())}
    return {}


def _blocks(file: BinaryIO, start: bytes) -> Iterator[bytes]:
    """The content, unpacked if joblib or gzip packed it."""
    if start.startswith(b"BZh"):
        file = bz2.open(file)  # pyright: ignore[reportAssignmentType]  # noqa: SIM115
    elif start.startswith((b"\xfd7zXZ", b"\x5d\0\0")):
        file = lzma.open(file)  # pyright: ignore[reportAssignmentType]  # noqa: SIM115
    elif start.startswith((b"\x1f\x8b", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")):
        unpacker: Any = zlib.decompressobj(zlib.MAX_WBITS | 32)
        while packed := unpacker.unconsumed_tail or file.read(_BLOCK):
            yield unpacker.decompress(packed, _BLOCK)
        return
    elif not _PICKLE.match(start):
        return
    yield from iter(lambda: file.read(_BLOCK), b"")
