"""The sets of packages that a planned model could run on, from the best to the last resort."""

import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import starmap

from packaging.version import Version

from ...sources import installed, pythons, requirements
from ...sources.building import Wanted
from ...sources.installed import Installed, name_of
from . import images
from .planner import Fetched

_WORKER_PACKAGES = ("numpy", "greenlet", "threadpoolctl", "python-mimeparse")
# What Ray and rehost import. A pin on these that cannot be had does not stop a model.
_SERVER_PACKAGES = (
    "ray[serve]", "pydantic", "boto3", "greenlet", "threadpoolctl", "python-multipart"
)  # fmt: skip
# The server's copy of these is worth more than a version that was only inferred.
_HEAVY = {"dlr", "mxnet", "tensorflow", "torch", "transformers"}
# One library under several names, the smallest first.
_BUILDS = {
    "opencv-python-headless": ("opencv-python-headless", "opencv-python", "opencv-contrib-python"),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "tensorflow": ("tensorflow-cpu", "tensorflow"),
    "xgboost": ("xgboost-cpu", "xgboost"),
}
_LIBRARY_OF = {build: library for library, builds in _BUILDS.items() for build in builds}
_NEWEST_MINOR = 14


@dataclass(frozen=True)
class Choice:
    """One set of packages to try. Each after the first gives something up."""

    wanted: Wanted
    given_up: tuple[str, ...] = ()  # each completes "It runs without …"
    ignored_pins: tuple[str, ...] = ()
    has_inferred: bool = False


def choices(model: Fetched) -> Iterator[Choice]:
    seen = set()
    for choice in _Chooser(model).all():
        if (choice.wanted, choice.has_inferred) not in seen:
            seen.add((choice.wanted, choice.has_inferred))
            yield choice


class _Chooser:
    def __init__(self, model: Fetched) -> None:
        self._model, self._recipe = model, model.plan.recipe
        self._libraries, self._server = model.plan.libraries, Installed(pythons.servers())
        self._lines = tuple(_expanded(line, model) for line in _requirement_lines(model))
        listed = installed.parsed(requirements.packages(self._lines))
        self._listed = {name_of(each): each for each in listed if self._server.applies(each)}
        self._asked = self._unless_overruled(self._libraries.asked)
        self._inferred = self._unless_overruled(self._libraries.inferred)

    def all(self) -> Iterator[Choice]:
        for versions in self._versions():
            for choice in self._with_packages(versions):
                wanted, overruled = choice.wanted, self._server_pins()
                if overruled and None in wanted.pythons:  # Rather than leave the server's Python.
                    at_home = replace(wanted, pythons=(None,))
                    # Such a pin must not push the resolver back to an older torch.
                    heavy = _HEAVY & self._server.keys() - {*self._listed, *self._asked}
                    held = [f"{name}=={self._server[name].version}" for name in sorted(heavy)]
                    yield replace(
                        choice, wanted=replace(at_home, constraints=(*wanted.constraints, *held))
                    )
                    yield replace(
                        choice,
                        wanted=replace(at_home, requirements=self._without(overruled)),
                        given_up=(*choice.given_up, ", ".join(overruled)),
                        ignored_pins=tuple(overruled),
                    )
                yield choice

    def _versions(self) -> Iterator[Choice]:
        """The image's exact versions; then any that fit its libraries; then only what was asked."""
        asked, inferred = self._asked, self._inferred
        pinned = {
            library_of(name): specifier.version
            for name, requirement in self._listed.items()
            for specifier in requirement.specifier
            if specifier.operator == "=="
        }
        firm = [*_pins(asked), *self._fits(asked, pinned)]
        soft = [*_pins(inferred), *self._fits(inferred, pinned)]
        if self._model.args.libraries != "server":
            soft += self._fits(pinned, pinned)
        lost: tuple[str, ...] = ()
        companions = self._unless_overruled(self._libraries.companions)
        if companions and asked == self._libraries.asked:
            yield self._choice([*_pins(asked), *_pins(companions), *soft], lost, inferred)
            if self._model.args.libraries == "image" and not self._lines:
                return
            lost = (f"the image's {', '.join(companions)}",)
        yield self._choice([*firm, *soft], lost, inferred)
        if inferred:
            saved_by = " and ".join(f"{name} {version}" for name, version in inferred.items())
            lost += (f"{saved_by}, which saved the model",)
        yield self._choice(firm, lost, {})

    def _choice(
        self, constraints: list[str], lost: tuple[str, ...], inferred: Mapping[str, str]
    ) -> Choice:
        wanted = Wanted(
            constraints=tuple(dict.fromkeys(constraints)),
            requirements=self._lines,
            left_out=tuple(self._recipe.replaced_packages),
        )
        return Choice(wanted, lost, has_inferred=bool(inferred))

    def _with_packages(self, choice: Choice) -> Iterator[Choice]:
        """With the packages that the image would have supplied, and then without."""
        args, libraries = self._model.args, self._libraries
        chosen = pythons.find(args.python)
        home = self._server if chosen and chosen.is_servers else chosen and Installed(chosen)
        used: set[str] = set(_WORKER_PACKAGES)
        optional = dict.fromkeys(libraries.supplied.values())
        for package in self._recipe.packages:
            name = package.partition("==")[0]
            if home is not self._server or libraries.asked:
                used.add(name if name in libraries.asked else package)
            elif self._has(home, name):
                used.add(name)
            elif args.libraries != "server" and not self._recipe.runtime:
                optional[name] = None
        used |= {name for name in optional if self._has(home, name) or self._is_listed(name)}
        missing = [name for name in optional if name not in used]
        if home and (missing or choice.wanted.constraints or self._lines):
            # What the model imports is resolved with the rest, and follows it to another Python.
            used |= set(home.owners(libraries.imports)) - set(self._recipe.replaced_packages)
        is_moved = choice.has_inferred and not all(
            starmap(self._server_has, self._inferred.items())
        )
        on_demand = set(libraries.on_demand) if self._asked or is_moved else set()
        if missing:
            # torchvision and its kin each ask for a torch of their own.
            keeps_torch = home and "torch" in home and "torch" not in [*self._listed, *self._asked]
            held = [f"torch=={home['torch'].version}"] if home and keeps_torch else []
            imports = tuple(m for m, package in libraries.supplied.items() if package in missing)
            wanted = replace(choice.wanted, imports=imports)
            for more in (on_demand, set()):
                yield self._completed(
                    replace(choice, wanted=wanted), {*used, *missing, *more}, held
                )
            choice = replace(choice, given_up=(*choice.given_up, ", ".join(missing)))
        for more in (on_demand, set()):
            yield self._completed(choice, used | more, [])

    def _completed(self, choice: Choice, packages: set[str], held: list[str]) -> Choice:
        wanted, libraries = choice.wanted, set(map(library_of, packages))
        versions = {**(self._inferred if choice.has_inferred else {}), **self._asked}
        names = {self._build_of(name, versions.get(name)) for name in libraries}
        if wanted.constraints:
            held = [*held, *self._ceilings(names - {*_WORKER_PACKAGES, *versions})]
        if "pkg_resources" in self._libraries.imports:
            held = [*held, "setuptools<81"]  # The last that has it.
        candidates = _pythons(self._libraries.python if self._asked else None)
        if self._model.args.python:
            candidates = (self._model.args.python,)
        elif choice.has_inferred and libraries & _HEAVY - {*self._listed, *self._asked}:
            candidates = (None,)
        packages_wanted, constraints = tuple(sorted(names)), (*wanted.constraints, *held)
        wanted = replace(
            wanted, pythons=candidates, packages=packages_wanted, constraints=constraints
        )
        return replace(choice, wanted=wanted)

    def _ceilings(self, names: set[str]) -> list[str]:
        """What the operator installed may be private, and a later one of its name a stranger's."""
        known = {*images.packages_of_any(), *self._listed, *_LIBRARY_OF}
        own = [self._server[name] for name in sorted(names - known) if name in self._server]
        return [f"{each.name}<={each.version.partition('+')[0]}" for each in own]

    def _server_has(self, library: str, version: str) -> bool:
        return any(map(self._server.has, installed.parsed(_pins({library: version}))))

    def _build_of(self, library: str, version: str | None) -> str:
        builds = _BUILDS.get(library, (library,))
        if listed := [name for name in builds if name in self._listed]:
            return listed[0]
        if library == "xgboost" and version and images.numbers(version) < (2, 1, 1):
            return library  # It had one build then.
        if present := [name for name in builds if name in self._server]:
            return present[0]
        is_small = not self._model.args.gpus_per_replica and platform.machine() == "x86_64"
        return builds[0] if is_small else library

    def _has(self, packages: Installed | None, library: str) -> bool:
        return any(name in (packages or ()) for name in _BUILDS.get(library, (library,)))

    def _is_listed(self, library: str) -> bool:
        return library in map(library_of, self._listed)

    def _unless_overruled(self, versions: Mapping[str, str]) -> dict[str, str]:
        """The container's pip kept a version only if the requirements allowed it."""
        return {
            library: version
            for library, version in versions.items()
            if all(
                not each.url and each.specifier.contains(version.removesuffix(".*"), True)
                for name, each in self._listed.items()
                if library_of(name) == library
            )
        }

    def _fits(self, versions: Mapping[str, str], pinned: Mapping[str, str]) -> list[str]:
        exact = {*pinned, *self._asked, *self._inferred}
        limits = [line for name, version in versions.items() for line in images.fits(name, version)]
        return [
            line for line in limits if line.partition("<")[0] not in exact and self._allows(line)
        ]

    def _allows(self, limit: str) -> bool:
        """Whether the requirements leave any version below this limit."""
        name, _, below = limit.partition("<")
        return all(
            each.operator not in (">", ">=", "~=") or Version(each.version) < Version(below)
            for each in (self._listed[name].specifier if name in self._listed else ())
        )

    def _server_pins(self) -> list[str]:
        unmet = [each for each in self._listed.values() if not self._server.has(each)]
        needed = self._server.closure(installed.parsed(_SERVER_PACKAGES if unmet else ()))
        return [
            str(each) for each in unmet if name_of(each) in set(map(name_of, needed)) - {"numpy"}
        ]

    def _without(self, pins: list[str]) -> tuple[str, ...]:
        def is_kept(line: str) -> bool:
            return all(
                str(each) not in pins for each in installed.parsed(requirements.packages([line]))
            )

        return tuple(filter(is_kept, self._lines))


def library_of(name: str) -> str:
    return _LIBRARY_OF.get(name, name)


def _pins(versions: Mapping[str, str]) -> list[str]:
    return [
        f"{build}=={version}"
        for library, version in versions.items()
        for build in _BUILDS.get(library, (library,))
    ]


def _pythons(first: str | None) -> tuple[str | None, ...]:
    """The image's, the server's, older ones and then newer ones."""
    own = sys.version_info.minor
    others = [*range(own - 1, pythons.OLDEST[1] - 1, -1), *range(own + 1, _NEWEST_MINOR + 1)]
    start = [first] if first and first != f"3.{own}" else []
    return tuple(dict.fromkeys([*start, None, *(f"3.{minor}" for minor in others)]))


def _expanded(line: str, model: Fetched) -> str:
    """So that two values give two environments. An address may hold a secret, and is left to uv."""
    env = {**os.environ, **model.archive.env}
    return (
        line
        if "://" in line
        else re.sub(r"\$\{(\w+)\}", lambda found: env.get(found[1], found[0]), line)
    )


def _requirement_lines(model: Fetched) -> list[str]:
    choice, recipe, archive = model.args.requirements, model.plan.recipe, model.archive
    if isinstance(choice, list):
        return choice
    path = archive.located(recipe.requirements_file)
    if choice == "skip" or path is None:
        return []
    if archive.origin and path.is_relative_to(archive.root) and b"../" in path.read_bytes():
        path = archive.origin / path.relative_to(archive.root)  # It names files beside the folder.
    places = {fixed: archive.located(place) for fixed, place in recipe.fixed_paths.items()}
    return list(requirements.read(path, {fixed: at for fixed, at in places.items() if at}))
