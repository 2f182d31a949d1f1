"""Fills a virtual environment over a Python's own packages, in the two steps of a container.

First comes what the image held. The requirements are then installed over that, and change only
what they must.

uv is shown the Python's packages as stubs, and so fetches only what must differ. Those that still
fit are then linked in, and those that no longer do are left out.
"""

import json
import mmap
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from .. import cache
from ..errors import SourceError
from . import installed, requirements
from .installed import Installed
from .installer import Installer
from .pythons import Python

# Building one of these takes long and mostly fails, where another Python has a wheel.
_ONLY_AS_WHEELS = (
    "grpcio", "h5py", "llvmlite", "matplotlib", "numpy", "opencv-python", "opencv-python-headless",
    "pandas", "pillow", "pyarrow", "scikit-image", "scikit-learn", "scipy", "sentencepiece",
    "spacy", "tokenizers", "xgboost",
)  # fmt: skip
# These need a recent numpy without saying so, and libraries import them if they are there.
_IMPORTED_IF_PRESENT = ("pyarrow", "onnx")
_STANDARD_FOLDERS = ("bin", "sbin", "include", "lib", "lib64", "libexec", "conda-meta", "pkgs")
_ALL_HASHED = "--require-hashes"


@dataclass(frozen=True)
class Wanted:
    pythons: tuple[str | None, ...] = (None,)  # to try in turn, as `pythons.find` takes them
    packages: tuple[str, ...] = ()  # what rehost needs, in both steps
    constraints: tuple[str, ...] = ()  # in both steps
    preinstalled: tuple[str, ...] = ()  # more packages for the first step
    preinstalled_limits: tuple[str, ...] = ()  # constraints for the first step
    requirements: tuple[str, ...] = ()  # the lines of a requirements file, for the second step
    left_out: tuple[str, ...] = ()  # not installed, whatever asks for them
    torch_backend: str = "cpu"
    indexes: tuple[str, ...] = ()  # Two indexes may have different packages of one name.

    @property
    def steps(self) -> list["Wanted"]:
        """Each has only `packages`, `constraints`, `requirements` and `left_out` to install."""
        first = replace(
            self,
            packages=(*self.packages, *self.preinstalled),
            constraints=(*self.constraints, *self.preinstalled_limits),
            requirements=(),
            # Fetching a version that a pin would then replace only costs time.
            left_out=(*self.left_out, *requirements.pins(self.requirements)),
        )
        # rehost's own packages have no hashes, so hashed requirements go alone.
        second = replace(self, packages=()) if _ALL_HASHED in self.requirements else self
        return [first, second] if self.requirements else [first]


def build(folder: Path, base: Python, wanted: Wanted, installer: Installer) -> None:
    python, lender = _create(folder, base, installer), Installed(base)
    site = Path(python.sites[0])
    if len(wanted.pythons) > 1 and not base.is_servers:
        # The first step may fetch gigabytes for a Python on which the second cannot succeed.
        _run_uv(
            "install", ["--python", python.executable, "--dry-run"], wanted.steps[-1], installer
        )
    for step in wanted.steps:
        _run_uv("install", ["--python", python.executable], step, installer)
    if _needs_numpy_1(Installed(python, python.sites), site):
        with suppress(SourceError):  # The model may never import that package.
            step = replace(wanted, packages=(*wanted.packages, "numpy<2"))
            _run_uv("install", ["--python", python.executable], step, installer)
    installed.remove_stubs(site)
    own = Installed(python, python.sites)
    lender.lend(site, lender.replaced_by(own) | lender.broken_by(own))
    if "numpy" in own:
        present = [name for name in _IMPORTED_IF_PRESENT if name in lender and name not in own]
        broken = [name for name in present if _import_error(python, name)]
        lender.lend(site, lender.replaced_by(own) | lender.broken_by(own, broken))
    if "pip" not in lender and "pip" not in own:
        subprocess.run([python.executable, "-I", "-m", "ensurepip"], capture_output=True)
    link_data(base, folder)


def foresee(folder: Path, base: Python, wanted: Wanted, installer: Installer) -> set[str]:
    """The names of the packages that `build` would fetch. Raises `SourceError` as it would."""
    options = ["--python", _create(folder, base, installer).executable, "--dry-run"]
    plans = [
        _run_uv("install", [*options, "--output-format=json"], step, installer)
        for step in wanted.steps
    ]
    return {each["name"] for plan in plans for each in json.loads(plan or "{}").get("changes", ())}


def resolves(version: str, wanted: Wanted, installer: Installer) -> bool:
    """Whether a Python that this machine lacks is worth fetching."""
    options = ["--python", sys.executable, "--python-version", version]
    try:
        for step in wanted.steps:
            _run_uv("compile", options, step, installer)
    except SourceError:
        return False
    return True


def inside(folder: Path, base: Python) -> Python:
    """The Python of the virtual environment in `folder`."""
    site = str(folder / f"lib/python{base.minor}/site-packages")
    return replace(
        base,
        executable=str(folder / "bin/python"),
        prefix=str(folder),
        sites=(site,),
        path=(site, *(entry for entry in base.path if entry not in base.sites)),
    )


def link_data(base: Python, folder: Path) -> None:
    """Some packages, dlr among them, look for their data files below `sys.prefix`."""
    for data in Path(base.prefix).glob("*/*"):
        own = folder / data.parent.name / data.name
        if own.parent.name not in _STANDARD_FOLDERS and not own.exists():
            own.parent.mkdir(exist_ok=True)
            own.symlink_to(data)


def _create(folder: Path, base: Python, installer: Installer) -> Python:
    installer.create(folder, base.executable)
    python = inside(folder, base)
    Installed(base).write_stubs(Path(python.sites[0]))
    return python


def _run_uv(command: str, options: list[str], step: Wanted, installer: Installer) -> str:
    """Through files, since uv expands ${TOKEN} there and `ps` does not show it."""
    with tempfile.TemporaryDirectory(dir=cache.folder("scratch")) as scratch:
        lines = [line for line in step.requirements if line != _ALL_HASHED]
        for number, path in enumerate(filter(Path.is_dir, requirements.local_paths(lines))):
            # A project is built in its own folder, and the source must stay as it is.
            copy = shutil.copytree(path, Path(scratch, str(number), path.name), symlinks=True)
            lines = [
                line if line[0] == "-" else line.replace(str(path), str(copy)) for line in lines
            ]
        arguments = [
            *options,
            *[_ALL_HASHED] * (not step.packages and _ALL_HASHED in step.requirements),
        ]
        if not any(line.startswith("--no-binary") for line in lines):
            arguments += [f"--only-binary={name}" for name in _ONLY_AS_WHEELS]
        for line in lines:  # uv takes these only on its command line.
            if line == "--pre" or line.startswith("--trusted-host"):
                arguments += shlex.split(line)
        files = {"--constraints": step.constraints, "--excludes": step.left_out}
        for option, content in {**files, "-r": [*step.packages, *lines]}.items():
            path = Path(scratch, f"{option.lstrip('-')}.txt")
            path.write_text("\n".join(content))
            arguments += (
                [str(path)] if (command, option) == ("compile", "-r") else [option, str(path)]
            )
        return installer.pip(command, arguments, lines, step.torch_backend)


def _needs_numpy_1(packages: Installed, site: Path) -> bool:
    """Wheels from before numpy 2 ask for any numpy, and then cannot load with that one."""
    if "numpy" not in packages or packages["numpy"].version.startswith("1."):
        return False
    own = [each for each in packages.values() if not installed.is_stub(each)]
    folders = {site / entry for each in own if each.name != "numpy" for entry in each.entries}
    return any(_is_built_for_numpy_1(folder.rglob("*.so")) for folder in folders)


def _is_built_for_numpy_1(libraries: Iterable[Path]) -> bool:
    for path in libraries:
        if "python" not in path.name or not path.stat().st_size:  # Not an extension module.
            continue
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            if content.find(b"numpy.core._multiarray_umath") >= 0:
                return content.find(b"numpy._core") < 0
    return False


def _import_error(python: Python, module: str) -> str | None:
    command = [python.executable, "-c", f"import {module}"]
    tried = subprocess.run(command, env=python.variables(), capture_output=True, text=True)
    return tried.stderr.strip().rpartition("\n")[2] or "it crashes" if tried.returncode else None
