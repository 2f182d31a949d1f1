"""Releases of MLflow, each with a Python of its own that saves models and serves them."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from . import ASSETS, REPOSITORY, releases, write

# The old releases share the wheels of an image in releases.py. The newest runs on the server's.
_OLD = ["scikit-learn==1.2.1", "numpy==1.24.1", "scipy==1.8.0", "pandas==1.5.3"]
_SERVERS = [f"{name}=={version(name)}" for name in ("scikit-learn", "numpy", "xgboost-cpu")]
_OWN_PYTHON = "{}.{}".format(*sys.version_info)
# By release: its Python, and its models' libraries.
RELEASES = {"1.30.1": ("3.9", _OLD), "2.22.5": ("3.9", _OLD), "3.19.0": (_OWN_PYTHON, _SERVERS)}
IMAGE = "mlflow-pyfunc:3.19.0"  # It brings the whole of the newest release.
_LOADER = """
class Sums:
    def predict(self, rows, params=None): return rows.sum(axis=1)
def _load_pyfunc(path): return Sums()
"""


def requirements_of(release):
    return [f"mlflow-skinny=={release}", *RELEASES[release][1]]


def write_model(folder, release="3.19.0"):
    """A model that adds up each row. It loads with no network, given `env: releases.PIP`."""
    flavor = {"loader_module": "sums", "code": "code", "env": {"virtualenv": "python_env.yaml"}}
    recorded = {"python": RELEASES[release][0], "dependencies": ["-r requirements.txt"]}
    files = {
        "MLmodel": json.dumps({"mlflow_version": release, "flavors": {"python_function": flavor}}),
        "python_env.yaml": json.dumps(recorded),
        "requirements.txt": "\n".join(requirements_of(release)),
        "code/sums.py": _LOADER,
    }
    return write(folder, files)


@contextmanager
def served(release, folder, env):
    """Has that release save its models in `folder`. Gives the port of its server for each."""
    program = REPOSITORY / "tests/support/serve_with_mlflow.py"
    command = [_folder_of(release) / "bin/python", "-I", program, folder, *requirements_of(release)]
    variables = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"} | env
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=variables, **pipes) as process:
        yield json.loads(process.stdout.readline())


def fetch():
    """Installs each release, and once, as rehost would, what the tests install from uv's cache."""
    from rehost.handlers.planning import packages
    from rehost.sources.environments import pythons

    from .local import planned

    def uv(*arguments):
        subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)

    cache = releases.PIP["UV_CACHE_DIR"]
    with tempfile.TemporaryDirectory(dir=ASSETS) as scratch:
        os.environ["REHOST_CACHE"] = f"{scratch}/cache"
        for release, (python, libraries) in RELEASES.items():
            folder, is_lent = _folder_of(release), libraries is _SERVERS
            needed = [f"mlflow-skinny=={release}"]
            needed += [] if is_lent else [*libraries, "flask<3", "setuptools<81"]
            uv("venv", "--clear", "--python", pythons.find(python).executable, folder)
            uv("pip", "install", "--python", folder, "--cache-dir", cache, *needed)
            if is_lent:
                (site,) = folder.glob("lib/*/site-packages")
                (site / "lent.pth").write_text(f"{sysconfig.get_path('purelib')}\n")
            model = write_model(Path(scratch, release), release)
            packages.prepare(planned(model, env={"UV_CACHE_DIR": cache}))
        packages.prepare(planned(model, image=IMAGE, env={"UV_CACHE_DIR": cache}))


def _folder_of(release):
    return ASSETS / f"mlflow-{release}"
