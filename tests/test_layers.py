"""What import-linter cannot see of the layers in docs/architecture.md."""

import re
import subprocess
import sys
import tomllib

from support import OLD_PIP, REPOSITORY
from support.installs import python_with

SOURCE = [
    path
    for top in ("cli", "configs", "deployments", "handlers", "sources")
    for path in (REPOSITORY / top).rglob("*.py")
]


def having(pattern, paths=SOURCE):
    return {
        str(p.relative_to(REPOSITORY)) for p in paths if re.search(pattern, p.read_text(), re.M)
    }


def test_rays_private_modules_are_imported_in_one_file():
    found = having(r"^\s*(from|import) ray\.\S*(?<=\.)_")
    assert found == {"deployments/cluster/ray_private.py"}


def test_a_contracts_quirks_stay_in_its_folder():
    found = having(
        r"SAGEMAKER_|/opt/ml|/mnt/project|[\"']code[/\"']\W*[),/]|inference\.py|cortex\.ya?ml|MAR-INF"
    )
    homes = "handlers/contracts/", "configs/cortex/", "cli/importing/torchserve.py"
    assert {path for path in found if not path.startswith(homes)} == set()


def test_the_ingress_and_detection_import_no_heavy_library():
    code = "import sys, rehost.deployments.ingress.app, rehost.deployments.control.app, rehost.handlers.planning.detection.registry as r; r.contracts(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "rehost.handlers.contracts.cortex" in loaded
    assert not {
        "torch",
        "transformers",
        "tensorflow",
        "sklearn",
        "mxnet",
        "onnxruntime",
        "boto3",
        "aiohttp",
    } & set(loaded)


def worker_files():
    """Those that ruff holds to Python 3.8, less the halves of the contracts that plan."""
    patterns = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["ruff"][
        "per-file-target-version"
    ]
    listing = subprocess.check_output(
        ["bash", "-O", "globstar", "-c", f"ls -d {' '.join(patterns)}"], cwd=REPOSITORY, text=True
    )
    paths = [REPOSITORY / name for name in listing.split() if name.endswith(".py")]
    planning = "contract.py", "recipes.py"
    return [path for path in paths if path.name not in planning and path.parent.name != "tasks"]


def test_what_a_worker_imports_uses_nothing_newer_than_python_3_8():
    assert (
        having(
            r"\.(removeprefix|removesuffix|is_relative_to)\(|zip\(.*strict=|isinstance\(\S+, [\w.]+ \|",
            worker_files(),
        )
        == set()
    )
    # An alias is evaluated at import, and the import below stops at a library that is missing.
    aliases = having(r"^\w+ = (Callable|dict|list|tuple|Mapping|Sequence)\[", worker_files())
    assert aliases <= having(r"^from typing import .*Callable")
    needed = "numpy greenlet orjson threadpoolctl python-mimeparse pyyaml starlette python-multipart boto3 pillow onnxruntime scipy"
    python = python_with(needed.split(), OLD_PIP, "3.8")
    names = [
        ".".join(["rehost", *path.relative_to(REPOSITORY).with_suffix("").parts]).removesuffix(
            ".__init__"
        )
        for path in worker_files()
    ]
    code = f"""
import importlib, sys, types
sys.modules["rehost"] = types.ModuleType("rehost")
sys.modules["rehost"].__path__ = [{str(REPOSITORY)!r}]
for name in {names}:
    try: importlib.import_module(name)
    except ModuleNotFoundError as error: print(error.name)
"""
    missing = subprocess.check_output([python, "-I", "-c", code], text=True)
    assert set(missing.split()) == {
        "huggingface_hub",
        "mxnet",
        "psutil",
        "requests",
        "tensorflow",
        "torch",
        "transformers",
        "ujson",
        "xgboost",
    }
