"""Reads a model's requirements and compares them with what is installed."""

import codecs
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from .errors import SourceError

# What a replica imports before any model code runs. numpy is not listed: Ray takes any from 1.20.
_SERVER = ("ray[serve]", "pydantic", "boto3", "greenlet", "threadpoolctl", "python-multipart")
_INDEX_OPTIONS = (
    "-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host",
    "--no-index", "--pre", "--no-binary", "--only-binary", "--prefer-binary",
)  # fmt: skip


@dataclass
class Pins:
    """A model's requirements, sorted by what must be done about each."""

    met: list[str] = field(default_factory=list)
    unmet: list[str] = field(default_factory=list)
    overruled: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)


def read(path: Path, _including: tuple[Path, ...] = ()) -> Iterator[str]:
    """The lines of a requirements file, with includes expanded and local paths made absolute."""
    if not path.is_file() or path.resolve() in _including:
        raise SourceError(f"The requirements file {path.name} is missing, or includes itself.")
    raw = path.read_bytes()
    # `pip freeze > requirements.txt` in PowerShell writes UTF-16.
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    for line in re.sub(r"\\\r?\n", " ", text).splitlines():
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", line).strip()
        line = re.sub(r"^(-e|--editable)[\s=]+", "", line)
        if include := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            yield from read(path.parent / include[1], (*_including, path.resolve()))
        elif links := re.fullmatch(r"(?:-f|--find-links)[\s=]*(.+)", line):
            yield f"--find-links {shlex.quote(_located(links[1], path.parent))}"
        elif line:
            is_path = line.startswith((".", "/")) or line.endswith((".whl", ".tar.gz", ".zip"))
            yield _located(line, path.parent) if is_path else line


def sort(lines: Iterable[str], replaced: Collection[str] = ()) -> Pins:
    """Sorts requirement lines, leaving out the packages whose job rehost does itself."""
    pins = Pins()
    for line in lines:
        if line.startswith("-"):
            words = shlex.split(line)
            if words[0].partition("=")[0] not in _INDEX_OPTIONS:
                raise SourceError(
                    f"The pip option {words[0]!r} is not supported in requirements. List the "
                    "packages under `requirements`, or set `requirements: skip`."
                )
            pins.options += words
            continue
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            pins.unmet.append(line)  # A path or address, for pip to judge.
            continue
        name = canonicalize_name(requirement.name)
        if name in replaced or not _applies(requirement, ""):
            continue
        if _is_met(requirement):
            pins.met.append(line)
        else:
            (pins.overruled if name in server_packages() else pins.unmet).append(line)
    return pins


@cache
def server_packages() -> dict[str, str]:
    """The installed versions of everything that Ray and rehost need, which no pin may replace."""
    versions: dict[str, str] = {}
    pending = [Requirement(line) for line in _SERVER]
    seen = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        key = (name, frozenset(requirement.extras))
        if key in seen or name == "numpy" or not (version := _version(name)):
            continue
        seen.add(key)
        versions[name] = version
        pending += _needs(requirement, ["", *requirement.extras])
    return versions


def without_credentials(text: str) -> str:
    return re.sub(r"://[^/\s]+@", "://***@", text)


def _located(location: str, folder: Path) -> str:
    if "://" in location:
        return location
    if location.startswith("/opt/ml/model/"):
        root = folder.parent if folder.name == "code" else folder
        return str(root / location.removeprefix("/opt/ml/model/"))
    return str(
        next((b / location for b in (folder, folder.parent) if (b / location).exists()), location)
    )


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _applies(requirement: Requirement, extra: str) -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})


def _needs(requirement: Requirement, extras: Collection[str]) -> list[Requirement]:
    declared = map(Requirement, metadata.requires(requirement.name) or [])
    return [need for need in declared if any(_applies(need, extra) for extra in extras)]


def _is_met(requirement: Requirement) -> bool:
    version = _version(requirement.name)
    if not version or requirement.url or not requirement.specifier.contains(version, True):
        return False
    return all(_version(need.name) for need in _needs(requirement, requirement.extras))
