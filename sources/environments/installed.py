"""The packages that a Python has, and how they are linked into an environment on top of it."""

import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from importlib import metadata
from pathlib import Path

from packaging.markers import UndefinedComparison
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from .pythons import Python

_STUB = "rehost-stub"


class Package:
    def __init__(self, name: str, record: Path) -> None:
        self.name, self.record = name, record
        self._distribution = metadata.PathDistribution(record)

    @cached_property
    def version(self) -> str:
        return self._distribution.version or "0"

    @cached_property
    def requires(self) -> list[Requirement]:
        return list(parsed(self._distribution.requires or []))

    @cached_property
    def entries(self) -> set[str]:
        """The package's files and folders at the top level of site-packages."""
        lines = (self._distribution.read_text("RECORD") or "").splitlines()
        found = {line.partition(",")[0].partition("/")[0] for line in lines}
        return found - {"..", "__pycache__"} | {self.record.name}

    @cached_property
    def modules(self) -> set[str]:
        return {entry.partition(".")[0] for entry in self.entries}

    @property
    def packages(self) -> set[str]:
        """The top-level import packages, except namespace packages, which may be shared."""
        return {
            each for each in self.entries if (self.record.parent / each / "__init__.py").exists()
        }

    def fits(self, requirement: Requirement) -> bool:
        with suppress(InvalidVersion):
            return not requirement.url and requirement.specifier.contains(self.version, True)
        return not requirement.specifier


@lru_cache(maxsize=2048)
def _package(name: str, record: Path, changed_at: int) -> Package:
    """Cache each `Package`, since reading all metadata takes longer than loading a small model."""
    return Package(name, record)


class Installed(dict[str, Package]):
    """A Python's installed packages, by canonical name."""

    def __init__(self, python: Python, path: Sequence[str] | None = None) -> None:
        self.python = python
        for folder in map(Path, python.path if path is None else path):
            for record in sorted(filter(Path.exists, folder.glob("*.*-info"))):
                name = canonicalize_name(record.stem.partition("-")[0])
                self.setdefault(name, _package(name, record, record.stat().st_ctime_ns))

    @property
    def fingerprint(self) -> list[str]:
        return [self.python.version, *(str(package.record) for package in self.values())]

    def owners(self, modules: Collection[str]) -> list[str]:
        return [
            package.name
            for package in self.values()
            if modules and not package.modules.isdisjoint(modules)
        ]

    def applies(self, requirement: Requirement, extras: Collection[str] = ()) -> bool:
        facts = {"python_version": self.python.minor, "python_full_version": self.python.version}
        with suppress(UndefinedComparison):
            return requirement.marker is None or any(
                requirement.marker.evaluate(facts | {"extra": extra}) for extra in ("", *extras)
            )
        return False

    def has(self, requirement: Requirement) -> bool:
        found = self.get(name_of(requirement))
        return found is not None and found.fits(requirement)

    def needs(self, package: Package, extras: Collection[str] = ()) -> list[Requirement]:
        """The package's dependencies, except those left unmet by a `pip install --no-deps`."""
        return [
            need
            for need in package.requires
            if self.applies(need, extras) and (self.has(need) or not self.applies(need))
        ]

    def closure(self, requirements: Iterable[Requirement]) -> list[Requirement]:
        """The requirements, with the transitive dependencies of those that are installed."""
        found, seen = list(filter(self.applies, requirements)), set()
        for requirement in found:
            key = name_of(requirement), frozenset(requirement.extras)
            if key not in seen and key[0] in self:
                seen.add(key)
                found += self.needs(self[key[0]], requirement.extras)
        return found

    def write_stubs(self, site: Path) -> None:
        """Writes each package's metadata without its files, so that uv takes it as installed."""
        for package in self.values():
            try:
                version = Version(package.version)
            except InvalidVersion:
                continue
            record = site / f"{package.name.replace('-', '_')}-{version}.dist-info"
            record.mkdir()
            kept = [need for need in package.requires if self.has(need) or not self.applies(need)]
            lines = ["Metadata-Version: 2.1", f"Name: {package.name}", f"Version: {version}"]
            lines += [f"Requires-Dist: {need}" for need in kept]
            (record / "METADATA").write_text("\n".join(lines) + "\n")
            (record / _STUB).touch()
            names = ("METADATA", "RECORD", _STUB)
            (record / "RECORD").write_text("".join(f"{record.name}/{n},,\n" for n in names))

    def broken_by(self, own: "Installed", broken: Collection[str] = ()) -> set[str]:
        """The packages that depend, directly or not, on a version that `own` has replaced."""
        found = set(broken)

        def is_broken(need: Requirement) -> bool:
            return not own.has(need) if name_of(need) in own else name_of(need) in found

        while more := {
            name
            for name, package in self.items()
            if name not in found and name not in own and any(map(is_broken, self.needs(package)))
        }:
            found |= more
        return found

    def replaced_by(self, own: "Installed") -> set[str]:
        """The packages that `own` has too, perhaps under another name: xgboost for xgboost-cpu."""
        taken = {entry for package in own.values() for entry in package.packages}
        sharing = [package for package in self.values() if package.entries & taken]
        return {*own, *(each.name for each in sharing if each.packages <= taken)}

    def link_into(self, site: Path, left_out: Collection[str]) -> None:
        """Links all packages but `left_out` into `site`, and removes any earlier links."""
        for link in list(filter(Path.is_symlink, site.iterdir())):
            link.unlink()
        kept = [package for name, package in self.items() if name not in left_out]
        hidden = {entry for name in left_out if name in self for entry in self[name].entries}
        hidden -= {entry for package in kept for entry in package.entries}
        for folder in filter(Path.is_dir, map(Path, self.python.sites)):
            _link([path for path in folder.iterdir() if path.name not in hidden], site)


def is_stub(package: Package) -> bool:
    return (package.record / _STUB).exists()


def remove_stubs(site: Path) -> None:
    for marker in list(site.glob(f"*.dist-info/{_STUB}")):
        shutil.rmtree(marker.parent)


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def parsed(lines: Iterable[str]) -> Iterator[Requirement]:
    """The lines that are valid requirements, parsed."""
    for line in lines:
        with suppress(InvalidRequirement):
            yield Requirement(line)


def _link(paths: Iterable[Path], folder: Path) -> None:
    for path in paths:
        place = folder / path.name
        if place.is_symlink() or path.name == "__pycache__":
            continue
        if not place.exists():
            place.symlink_to(path)
        elif path.is_dir() and not any((each / "__init__.py").exists() for each in (path, place)):
            _link(path.iterdir(), place)  # Several packages share this namespace package.
