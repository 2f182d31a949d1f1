"""A thin Python environment: the server's packages, with a model's own pins in front.

Ray's `pip` and `uv` runtime environments clone the whole base environment, which is gigabytes
with torch. This one holds only what differs, and is built once a node.
"""

import json
import logging
import os
import shlex
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Mapping
from pathlib import Path

from . import cache
from .errors import Outage, SourceError
from .requirements import Pins, server_packages, without_credentials

log = logging.getLogger("rehost")

_ACTIVE_VARIABLE = "REHOST_ENVIRONMENT"
# Libraries do without these when they are absent, but die of one that an older numpy cannot load.
_IMPORTED_IF_PRESENT = ("pyarrow", "onnx", "scipy.sparse")


def python_for(pins: Pins, env: Mapping[str, str]) -> Path:
    """The interpreter that satisfies `pins`. Nothing is fetched if it was built before."""
    if not pins.unmet or is_active():
        return Path(sys.executable)
    name = json.dumps([sys.prefix, pins.met, pins.unmet, pins.options])
    local = [Path(pin).stat().st_mtime_ns for pin in pins.unmet if os.path.exists(pin)]
    version = json.dumps([sys.version, local, server_packages()], sort_keys=True)
    return cache.cached(name, version, lambda folder: _build(folder, pins, env)) / "bin/python"


def is_active() -> bool:
    """Whether this process already runs in a model's own environment."""
    return _ACTIVE_VARIABLE in os.environ


def enter(python: Path, arguments: list[str]) -> None:
    """Replaces this process with `python`."""
    os.environ[_ACTIVE_VARIABLE] = str(python)
    os.execv(python, [str(python), *arguments])


def _build(folder: Path, pins: Pins, env: Mapping[str, str]) -> None:
    wanted = without_credentials(", ".join(pins.unmet))
    log.info("Installing %s into an environment of its own", wanted)
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
    bases = [*site.getsitepackages(), *([site.getusersitepackages()] * bool(site.ENABLE_USER_SITE))]
    # addsitedir also runs the base's .pth files, which editable installs depend on.
    (packages / "base.pth").write_text(
        "".join(f"import site; site.addsitedir({base!r})\n" for base in bases)
    )
    constraints = folder / "constraints.txt"
    constraints.write_text("".join(f"{n}=={v}\n" for n, v in server_packages().items()))
    command = [str(folder / "bin/python"), "-m", "pip", "install", "--no-input", "--no-compile"]
    command += ["--disable-pip-version-check", "--no-warn-conflicts", "-c", str(constraints)]
    # Through a file, since pip expands ${TOKEN} there and `ps` does not show it.
    listing = folder / "requirements.txt"
    listing.write_text("\n".join([shlex.join(pins.options), *pins.unmet, *pins.met]))
    result = subprocess.run(
        [*command, "-r", str(listing)], env={**os.environ, **env}, capture_output=True, text=True
    )
    listing.unlink()
    if result.returncode:
        lines = [line for line in result.stderr.splitlines() if line.lower().startswith("error")]
        reason = without_credentials(" ".join(lines or result.stderr.splitlines()[-3:]))
        unreachable = "Retrying (" in result.stderr
        raise (Outage if unreachable else SourceError)(
            f"The requirements {wanted} cannot be installed"
            f"{', as the package index is out of reach' * unreachable}: {reason[-600:]} Change the "
            "pin by listing packages under `requirements`, or set `requirements: skip` to use "
            "the packages already installed."
        )
    for module in _IMPORTED_IF_PRESENT:
        _hide_if_broken(module, folder, packages)


def _hide_if_broken(module: str, folder: Path, packages: Path) -> None:
    tried = subprocess.run([folder / "bin/python", "-c", f"import {module}"], capture_output=True)
    if tried.returncode:
        name = module.partition(".")[0]
        (packages / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})\n")
