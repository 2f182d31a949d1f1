"""Finds a Python interpreter on this machine or fetches one, and reads its version and paths."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ...configs.model import inherited_variables
from .. import cache
from ..errors import SourceError
from .installer import Installer

OLDEST = (3, 8)

# The probe must also run on an unsupported Python, so that the error can name its version.
_PROBE = """
import sys
if sys.path[:1] == [""]: del sys.path[0]
import json, site
sites = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
print(json.dumps([sys.executable, sys.prefix, sys.version_info[:3], sites, sys.path]))
"""


@dataclass(frozen=True)
class Python:
    executable: str
    prefix: str
    release: tuple[int, ...]
    sites: tuple[str, ...]  # the folders of its installed packages
    path: tuple[str, ...]  # its import path
    is_servers: bool  # whether it has the server's packages

    @property
    def version(self) -> str:
        return ".".join(map(str, self.release))

    @property
    def minor(self) -> str:
        return ".".join(map(str, self.release[:2]))

    def variables(self) -> dict[str, str]:
        """This process's variables, without those that point another Python at our packages."""
        return _variables(self.is_servers)


def servers() -> Python:
    return describe(sys.executable, True)


def find(wanted: str | None) -> Python | None:
    """The server's Python, or the one with this version or path, if this machine has it."""
    if wanted is None:
        return servers()
    if "/" in wanted:
        return describe(wanted, is_servers=wanted == sys.executable)
    release = tuple(map(int, wanted.split(".")))
    if sys.version_info[: len(release)] == release:
        return servers()
    for candidate in _candidates(f"python{release[0]}.{release[1]}"):
        if (python := _if_usable(candidate)) and python.release[: len(release)] == release:
            return python
    return None


@lru_cache
def _if_usable(executable: str) -> Python | None:
    """pyenv leaves a stub on PATH for each version that is not selected, which is slow to fail."""
    try:
        return describe(executable, is_servers=False)
    except SourceError:
        return None


def fetch(version: str, installer: Installer) -> Python:
    reason = "It gave another version."
    try:
        installer.run("python", "install", "--no-bin", "-i", cache.folder("pythons"), version)
    except SourceError as error:
        reason = str(error)
    if python := find(version):
        return python
    raise SourceError(
        f"The model needs Python {version}, which is neither on PATH nor under pyenv, and uv "
        f"cannot fetch it: {reason} Install it on every node, or set `python` to the path of an "
        "interpreter."
    )


@lru_cache
def describe(executable: str, is_servers: bool) -> Python:
    try:
        output = subprocess.run(
            [executable, "-c", _PROBE],
            env=_variables(is_servers),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=60,
        ).stdout
        real, prefix, release, sites, path = json.loads(output.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        cause = getattr(error, "strerror", None) or "it does not answer as Python does"
        raise SourceError(
            f"{executable} cannot be used as Python: {cause}. Set `python` to a version such as "
            '"3.9", or to an interpreter that every node has.'
        ) from None
    python = Python(real, prefix, tuple(release), tuple(sites), tuple(path), is_servers)
    if python.release < OLDEST:
        raise SourceError(f"{executable} is Python {python.version}. A model needs 3.8 or later.")
    return python


def _candidates(name: str) -> Iterator[str]:
    for folder in os.get_exec_path():
        if found := shutil.which(name, path=folder):
            yield found
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from map(str, sorted(pyenv.glob(f"versions/*/bin/{name}")))
    yield from map(str, sorted(cache.folder("pythons").glob(f"*/bin/{name}")))


def _variables(is_servers: bool) -> dict[str, str]:
    dropped = () if is_servers else ("PYTHONPATH", "PYTHONHOME")
    return {name: value for name, value in inherited_variables().items() if name not in dropped}
