"""Builds a virtual environment on top of a base Python, in the same two steps as a container.

The first step installs the image's packages. The second installs the model's requirements, and
changes only the packages that they conflict with.

uv sees the base Python's packages as stubs, so it fetches only those that must differ. Afterwards
each base package that is still compatible is linked in, and the others are left out.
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

# Source builds of these packages are slow and mostly fail, so try another Python's wheels.
_ONLY_AS_WHEELS = (
    "grpcio", "h5py", "llvmlite", "matplotlib", "numpy", "opencv-python", "opencv-python-headless",
    "pandas", "pillow", "pyarrow", "scikit-image", "scikit-learn", "scipy", "sentencepiece",
    "spacy", "tokenizers", "xgboost",
)  # fmt: skip
# These need a recent numpy without declaring it, and other libraries import them when installed.
_IMPORTED_IF_PRESENT = ("pyarrow", "onnx")
_STANDARD_FOLDERS = ("bin", "sbin", "include", "lib", "lib64", "libexec", "conda-meta", "pkgs")
_ALL_HASHED = "--require-hashes"


@dataclass(frozen=True)
class Wanted:
    pythons: tuple[str | None, ...] = (None,)  # versions or paths, tried in this order
    packages: tuple[str, ...] = ()  # the packages that rehost needs, for both steps
    constraints: tuple[str, ...] = ()  # applied in both steps
    preinstalled: tuple[str, ...] = ()  # more packages for the first step
    preinstalled_limits: tuple[str, ...] = ()  # constraints for the first step
    requirements: tuple[str, ...] = ()  # the lines of a requirements file, for the second step
    left_out: tuple[str, ...] = ()  # never installed, even as a dependency
    torch_backend: str = "cpu"
    indexes: tuple[str, ...] = ()  # part of the cache key: one name may differ between indexes

    @property
    def steps(self) -> list["Wanted"]:
        """The installation steps, in order.

        A step uses only its `packages`, `constraints`, `requirements` and `left_out`.
        """
        first = replace(
            self,
            packages=(*self.packages, *self.preinstalled),
            constraints=(*self.constraints, *self.preinstalled_limits),
            requirements=(),
            # Skip the packages that the requirements pin, since the second step replaces them.
            left_out=(*self.left_out, *requirements.pins(self.requirements)),
        )
        # rehost's own packages have no hashes, so hashed requirements are installed alone.
        second = replace(self, packages=()) if _ALL_HASHED in self.requirements else self
        return [first, second] if self.requirements else [first]


def build(folder: Path, base: Python, wanted: Wanted, installer: Installer) -> None:
    python, base_packages = _create(folder, base, installer), Installed(base)
    site = Path(python.sites[0])
    if len(wanted.pythons) > 1 and not base.is_servers:
        # Dry-run the last step first, to avoid downloading gigabytes for a Python on which it
        # fails.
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
    base_packages.link_into(site, base_packages.replaced_by(own) | base_packages.broken_by(own))
    if "numpy" in own:
        present = [
            name for name in _IMPORTED_IF_PRESENT if name in base_packages and name not in own
        ]
        broken = [name for name in present if _import_error(python, name)]
        base_packages.link_into(
            site, base_packages.replaced_by(own) | base_packages.broken_by(own, broken)
        )
    if "pip" not in base_packages and "pip" not in own:
        subprocess.run([python.executable, "-I", "-m", "ensurepip"], capture_output=True)
    link_data(base, folder)


def dry_run(folder: Path, base: Python, wanted: Wanted, installer: Installer) -> set[str]:
    """Return the names of the packages that `build` would fetch.

    Raises `SourceError` if they cannot be resolved.
    """
    options = ["--python", _create(folder, base, installer).executable, "--dry-run"]
    plans = [
        _run_uv("install", [*options, "--output-format=json"], step, installer)
        for step in wanted.steps
    ]
    return {each["name"] for plan in plans for each in json.loads(plan or "{}").get("changes", ())}


def resolves(version: str, wanted: Wanted, installer: Installer) -> bool:
    """Whether the packages resolve for a version of Python that this machine does not have."""
    options = ["--python", sys.executable, "--python-version", version]
    try:
        for step in wanted.steps:
            _run_uv("compile", options, step, installer)
    except SourceError:
        return False
    return True


def python_in(folder: Path, base: Python) -> Python:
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
    """Link the base Python's data files into the environment in `folder`.

    Some packages, dlr among them, look for their data files below `sys.prefix`.
    """
    for data in Path(base.prefix).glob("*/*"):
        own = folder / data.parent.name / data.name
        if own.parent.name not in _STANDARD_FOLDERS and not own.exists():
            own.parent.mkdir(exist_ok=True)
            own.symlink_to(data)


def _create(folder: Path, base: Python, installer: Installer) -> Python:
    installer.create(folder, base.executable)
    python = python_in(folder, base)
    Installed(base).write_stubs(Path(python.sites[0]))
    return python


def _run_uv(command: str, options: list[str], step: Wanted, installer: Installer) -> str:
    """Run one step with uv.

    Requirements go in files, where uv expands ${TOKEN} and `ps` cannot show the value.
    """
    with tempfile.TemporaryDirectory(dir=cache.folder("scratch")) as scratch:
        lines = [line for line in step.requirements if line != _ALL_HASHED]
        for number, path in enumerate(filter(Path.is_dir, requirements.local_paths(lines))):
            # Build a copy, since a build writes to the project's folder.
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
        for line in lines:  # uv accepts these options only on its command line.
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
    """Return whether numpy 2 is installed beside a package that was built for numpy 1.

    Such wheels declare no upper limit on numpy, but cannot be imported with numpy 2.
    """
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
