"""Flattens a requirements file for the installer, which does the real parsing of its lines."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from ...configs import Address
from ...configs.model import inherited_variables
from ..errors import SourceError
from .installed import name_of, parsed

_FILE_OPTION = re.compile(r"(-[rcf]|--requirement|--constraint|--find-links)[\s=]*(.+)")
_LOCAL_FILE = re.compile(r"(?:[./]|\S+\.(?:whl|tar\.gz|zip)\b)")


def read(
    path: Path, fixed_paths: Mapping[str, Path] | None = None, _including: tuple[Path, ...] = ()
) -> Iterator[str]:
    """The file's lines, as `expand` gives them."""
    if not path.is_file() or path.resolve() in _including:
        raise SourceError(f"The requirements file {path.name} is missing, or includes itself.")
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:  # `pip freeze > requirements.txt` in PowerShell writes this.
        raise SourceError(f"{path.name} is saved as UTF-16. Save it as UTF-8.")
    lines = re.sub(r"\\\r?\n", " ", text).splitlines()
    yield from expand(lines, path.parent, fixed_paths, (*_including, path.resolve()))


def expand(
    lines: Iterable[str],
    folder: Path,
    fixed_paths: Mapping[str, Path] | None = None,
    _including: tuple[Path, ...] = (),
) -> Iterator[str]:
    """The lines of a file in `folder`, with includes expanded and paths made absolute.

    `fixed_paths` maps the container's folders that the lines may name to their real locations.
    """
    locate = partial(_located, folder=folder, fixed_paths=fixed_paths or {})
    for line in lines:
        # Drop `-e`: an editable install would run the source's files, and not the cached snapshot.
        line = re.sub(r"(^|\s)#.*|^\s*(-e|--editable)[\s=]+", "", line).strip()
        if option := _FILE_OPTION.fullmatch(line):
            place = locate(option[2].strip("'\""))
            if option[1] in ("-r", "--requirement") and Address(place).is_local:
                yield from read(folder / place, fixed_paths, _including)
            else:
                yield f"{option[1]} {place}"
        elif "file:///" in line:
            yield re.sub(r"(?<=file://)/\S+", lambda found: locate(found[0]), line)
        elif _LOCAL_FILE.match(line):
            place, *rest = re.split(r"(\[|\s*;|\s+--)", line, maxsplit=1)
            yield "".join([locate(place), *rest])
        elif line:
            yield line


def with_variables(
    lines: list[str], env: Mapping[str, str], folder: Path, fixed_paths: Mapping[str, Path]
) -> list[str]:
    """Apply a model's `env` to the lines as pip would: add its options and expand its variables."""

    def places(variable: str) -> list[str]:
        return [_located(each, folder, fixed_paths) for each in env.get(variable, "").split()]

    if lines:  # pip ignores a find-links folder that is missing.
        links = [f"-f {place}" for place in places("PIP_FIND_LINKS") if os.path.exists(place)]
        lines = [*lines, *links, *(f"-c {place}" for place in places("PIP_CONSTRAINT"))]
    values = {**inherited_variables(), **env}

    def expanded(found: re.Match[str]) -> str:
        return values.get(found[1], found[0])

    # Expand variables here, so that different values give different environments in the cache.
    # Variables in a URL may be secrets, and are left for uv to expand.
    return [
        re.sub(r"\$\{(\w+)\}", expanded, line) if Address(line).is_local else line for line in lines
    ]


def named(lines: Iterable[str]) -> set[str]:
    return set(map(name_of, parsed(packages(lines))))


def pins(lines: Iterable[str]) -> dict[str, str]:
    """The version of each package that the lines pin exactly and unconditionally."""
    found = {}
    for line in packages(lines):
        with suppress(InvalidWheelFilename):
            name, version, *_ = parse_wheel_filename(line.rpartition("/")[2])
            found[name] = str(version)
        for each in parsed([line]):
            if not each.marker and (
                pin := re.fullmatch(r"===?(\d+\.\d[^,]*)", str(each.specifier))
            ):
                found[name_of(each)] = pin[1]
    return found


def unconditional(lines: Sequence[str]) -> Iterator[str]:
    """The requirements and constraints that hold on the server's Python, without their markers."""
    files = [path for line in lines if line[0] == "-" for path in local_paths([line])]
    for line in packages(
        [*lines, *(each for path in files if path.is_file() for each in read(path))]
    ):
        if all(not each.marker or each.marker.evaluate() for each in parsed([line])):
            yield line.partition(";")[0].strip()


def packages(lines: Iterable[str]) -> list[str]:
    """The lines that ask for a package, without their hashes."""
    return [re.split(r"\s+--", line)[0] for line in lines if not line.startswith("-")]


def local_paths(lines: Iterable[str]) -> list[Path]:
    """The wheels, projects and files of constraints that the lines name."""
    pattern = re.compile(r"(?:^|^-c |^--constraint |file://)(/.*?)(?:\[|\s*;|\s+--|$)")
    return [Path(found[1]) for line in lines if (found := pattern.search(line))]


def _located(location: str, folder: Path, fixed_paths: Mapping[str, Path]) -> str:
    if location.startswith("file:///"):
        location = location.removeprefix("file://")
    if not Address(location).is_local:
        return location
    for fixed, real in fixed_paths.items():
        if Path(location).is_relative_to(fixed):
            return str(real / Path(location).relative_to(fixed))
    candidates = [base / location for base in (folder, folder.parent)]
    return str(next(filter(Path.exists, candidates), candidates[0]))
