"""Reads which Python and packages a conda-pack holds, so that rehost can install the same."""

from __future__ import annotations

import os
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from packaging.utils import canonicalize_name

from ....configs import LoadError
from ....sources import layout

PARAMETER = "EXECUTION_ENV_PATH"

_IN_PACKAGES = re.compile(r"(?:\./)?lib/python(3\.\d+)/site-packages/([^/]+)/?(.*)")
_METADATA = re.compile(r"([^-]+)-(\d[^-+]*).*\.(?:dist|egg)-info")
# Packages that are not installed: the tools that built the environment, conda's MKL bindings, and
# the packages that a GPU build of torch brings in itself.
_LEFT_OUT = re.compile(r"conda(-.*)?|pip|wheel|mkl(-.*)?|nvidia-.*-cu\d+|(pytorch-)?triton")


@dataclass(frozen=True)
class Environment:
    python: str
    versions: tuple[tuple[str, str], ...]
    # Packages that pip installed from a file or URL. An index may hold a different package of that
    # name.
    not_from_an_index: frozenset[str]


@lru_cache(16)  # A pack can be gigabytes, and files in rehost's cache never change.
def read(path: Path) -> Environment:
    pythons, versions, direct, by_conda = set(), {}, set(), set()
    try:
        for name, installer in _members(path):
            if not (found := _IN_PACKAGES.fullmatch(name)):
                continue
            pythons.add(found[1])
            if described := _METADATA.fullmatch(found[2]):
                package = str(canonicalize_name(described[1]))
                versions[package] = described[2]
                if found[3] == "direct_url.json":
                    direct.add(package)
                elif installer.startswith(b"conda"):
                    by_conda.add(package)
    except (tarfile.TarError, OSError, EOFError) as error:
        raise LoadError(f"{PARAMETER}: {path.name} cannot be read as a tar: {error}") from None
    if not pythons:
        raise LoadError(f"{PARAMETER}: {path.name} holds no lib/python3.*/site-packages.")
    kept = {name: version for name, version in versions.items() if not _LEFT_OUT.fullmatch(name)}
    # For Python 3.10 and later, conda also makes a link named python3.1.
    python = max(pythons, key=len)
    return Environment(python, tuple(sorted(kept.items())), frozenset(direct - by_conda) & {*kept})


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name, with its content if it is a package's INSTALLER file."""
    if path.is_dir():
        for site in path.glob("lib/python3.*/site-packages"):
            for file in [*layout.entries(site), *site.glob("*-info/*")]:
                content = file.read_bytes() if file.name == "INSTALLER" else b""
                yield os.path.relpath(file, path), content
        return
    with tarfile.open(path, "r|*") as archive:
        for member in archive:
            is_wanted = member.isfile() and member.name.endswith("/INSTALLER")
            file = archive.extractfile(member) if is_wanted else None
            yield member.name, file.read(16) if file else b""
