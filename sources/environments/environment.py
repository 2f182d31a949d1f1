"""A model's Python environment: built once on each node, and shared by models with equal needs.

Ray's `pip` and `uv` runtime environments clone the whole base environment, which is gigabytes
with torch. These environments hold only the packages that differ. Each replica adds an empty layer
on top, which receives whatever the model's own code installs.
"""

import json
import logging
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from .. import cache, layout
from ..errors import Outage, SourceError
from . import building, installed, pythons, requirements
from .building import Wanted
from .installed import Installed, name_of
from .installer import Installer, without_credentials
from .pythons import Python

log = logging.getLogger("rehost")

T = TypeVar("T")

_RECORD = "environment.json"
_MAY_SUIT_ANOTHER_PYTHON = re.compile(r"wheel|Python|Failed to build")


@dataclass(frozen=True)
class Environment:
    base: Python
    python: Python  # equal to `base` if that already has every wanted package


def unmet(wanted: Wanted, python: Python) -> list[str]:
    """Return the requirements that `python` may lack.

    This includes those that only the installer can check.
    """
    packages, found = Installed(python), []
    for step in wanted.steps:
        lines = [*step.packages, *requirements.packages(step.requirements)]
        asked = [each for each in installed.parsed(lines) if name_of(each) not in step.left_out]
        found += [line for line in lines if not any(installed.parsed([line]))]
        found += [line for line in step.requirements if re.match("-[rc]|--req.*t |--con", line)]
        if step.constraints or any(each.extras for each in asked):
            asked = packages.closure(asked)
        else:
            asked = list(filter(packages.applies, asked))
        names = set(map(name_of, asked)) - set(step.left_out)
        asked += [each for each in installed.parsed(step.constraints) if name_of(each) in names]
        found += [str(each) for each in asked if not packages.has(each)]
    return list(dict.fromkeys(map(without_credentials, found)))


def existing(wanted: Wanted) -> Environment | None:
    """The environment, or None if packages would have to be installed first."""
    preferred = _preferred_python(wanted)
    if preferred and not unmet(wanted, preferred):
        return Environment(preferred, preferred)
    folder = cache.place(*_cache_key(wanted))
    return _read(folder) if folder.exists() else None


def obtain(wanted: Wanted, installer: Installer) -> Environment:
    """Builds the environment unless it is cached. Raises `SourceError` with uv's reason."""
    preferred = _preferred_python(wanted)
    if preferred and not unmet(wanted, preferred):
        return Environment(preferred, preferred)
    folder = cache.cached(*_cache_key(wanted), lambda at: _build(at, wanted, installer), _read)
    found = _read(folder)
    assert found
    return found


def dry_run(wanted: Wanted, installer: Installer) -> tuple[Python, set[str]]:
    """A dry run of `obtain`: the Python that it would use, and the packages it would fetch."""

    def plan(base: Python) -> tuple[Python, set[str]]:
        with tempfile.TemporaryDirectory(dir=cache.folder("scratch")) as folder:
            return base, building.dry_run(Path(folder), base, wanted, installer)

    return _on_first_python(plan, wanted, installer)


def private(folder: Path, below: Environment) -> Python:
    """Create an empty virtual environment on top of `below`, for one replica's own installs.

    Its `bin` has pip, and the programs of the packages in `below`.
    """
    Installer({}).create(folder, below.base.executable)
    python = building.python_in(folder, below.base)
    # addsitedir also runs a folder's .pth files, which editable installs depend on.
    Path(python.sites[0], "base.pth").write_text(
        "".join(f"import site; site.addsitedir({each!r})\n" for each in below.python.sites)
    )
    building.link_data(below.python, folder)
    commands = {name: ["-m", "pip"] for name in ("pip", "pip3", f"pip{python.minor}")}
    if below.python != below.base:
        programs = Path(below.python.executable).parent.iterdir()
        commands |= {path.name: [str(path)] for path in programs if _is_python_program(path)}
    for name, arguments in commands.items():
        command = shlex.join([python.executable, *arguments])
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    return python


def _is_python_program(path: Path) -> bool:
    if not path.is_file() or path.is_symlink():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return start.startswith(b"#!") and b"/bin/python" in start


def _preferred_python(wanted: Wanted) -> Python | None:
    """The Python that is used without an environment, if it has every wanted package."""
    return pythons.find(None if None in wanted.pythons else wanted.pythons[0])


def _cache_key(wanted: Wanted) -> tuple[str, str]:
    files = [
        file
        for path in requirements.local_paths(wanted.requirements)
        for file in (layout.files(path) if path.is_dir() else filter(Path.exists, [path]))
    ]
    name = json.dumps(["environment", sys.prefix, asdict(wanted)])
    return name, json.dumps([file.stat().st_mtime_ns for file in files])


def _read(folder: Path) -> Environment | None:
    """The environment in `folder`, or None if its base Python is gone or its packages changed."""
    record = json.loads((folder / _RECORD).read_text())
    try:
        base = pythons.describe(record["base"], record["is_servers"])
    except SourceError:
        return None
    if Installed(base).fingerprint != record["fingerprint"]:
        return None
    return Environment(base, building.python_in(folder, base))


def _build(folder: Path, wanted: Wanted, installer: Installer) -> None:
    def build(base: Python) -> None:
        log.info("Installing %s for Python %s.", ", ".join(unmet(wanted, base)), base.version)
        shutil.rmtree(folder)
        building.build(folder, base, wanted, installer)
        record = {"base": base.executable, "is_servers": base.is_servers}
        record["fingerprint"] = Installed(base).fingerprint
        (folder / _RECORD).write_text(json.dumps(record))

    _on_first_python(build, wanted, installer)


def _on_first_python(work: Callable[[Python], T], wanted: Wanted, installer: Installer) -> T:
    """Call `work` with each wanted Python in turn, until one has the wheels that it needs."""
    failures: dict[str, SourceError] = {}
    for base in _bases(wanted, installer):
        try:
            return work(base)
        except SourceError as error:
            failures[base.minor] = error
            if isinstance(error, Outage) or not _MAY_SUIT_ANOTHER_PYTHON.search(str(error)):
                raise
    first, *others = failures
    also = f" It fails on Python {', '.join(others)} too." if others else ""
    raise SourceError(f"On Python {first}: {failures[first]}{also}")


def _bases(wanted: Wanted, installer: Installer) -> Iterator[Python]:
    """The Pythons to try: those on this machine, and then one that has to be fetched."""
    absent = []
    for version in wanted.pythons:
        if python := pythons.find(version):
            yield python
        elif version:
            absent.append(version)
    for version in absent:
        if len(wanted.pythons) == 1 or building.resolves(version, wanted, installer):
            yield pythons.fetch(version, installer)
            return
