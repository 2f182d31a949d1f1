"""Installs rehost as a user outside the checkout would, with the dependencies lent."""

import subprocess
import sys
import sysconfig
import venv

from rehost.sources.environments import environment
from rehost.sources.environments.building import Wanted
from rehost.sources.environments.installer import Installer

from . import REPOSITORY


def python_with(lines, env, version=None):
    """The interpreter of the environment that rehost builds for these requirements."""
    wanted = Wanted(pythons=(version,), requirements=tuple(lines))
    return environment.obtain(wanted, Installer(env)).python.executable


def _run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.DEVNULL)


def installed(folder, way):
    """The `bin` folder of a new environment that has rehost from a "wheel" or from "git"."""
    copy, prefix = folder / "repository", folder / "environment"
    copy.mkdir()
    # The working tree, so that what is not yet committed is tested too.
    listing = "git ls-files -coz --exclude-standard | xargs -0 cp --parents -t"
    subprocess.run(f"{listing} '{copy}'", shell=True, cwd=REPOSITORY)
    pip, offline = (
        [sys.executable, "-m", "pip", "-q"],
        ["--no-deps", "--no-build-isolation", "--no-index"],
    )
    if way == "wheel":
        _run(*pip, "wheel", *offline, "--wheel-dir", folder, copy)
        (package,) = folder.glob("rehost-*.whl")
    else:
        for step in (
            "init -q",
            "add -A",
            "-c user.name=test -c user.email=test@localhost commit -qm copy",
        ):
            _run("git", *step.split(), cwd=copy)
        package = f"git+file://{copy}"
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    # A plain path, so that the editable install's own .pth file is not run.
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib") + "\n")
    _run(
        prefix / "bin/python",
        "-m",
        "pip",
        "-q",
        "install",
        "--ignore-installed",
        *offline,
        package,
        cwd=folder,
    )
    return prefix / "bin"
