"""The import directions of docs/architecture.md."""

import ast
import importlib.util
import subprocess
import sys

import pytest
from rehost.handlers import registry
from support import REPOSITORY

LAYERS = ["configs", "sources", "handlers", "deployments", "cli"]


def imports(layer):
    for path in (REPOSITORY / layer).rglob("*.py"):
        package = ".".join(["rehost", *path.relative_to(REPOSITORY).parts[:-1]])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from ((path, f"{module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    forbidden = [f"rehost.{name}." for name in LAYERS[LAYERS.index(layer) + 1 :]]
    if layer != "deployments":
        forbidden.append("ray.")
    if layer in ("deployments", "cli"):
        forbidden += [f"rehost.handlers.{name}." for name in (*registry._SUBPACKAGES, "fast")]
    found = list(imports(layer))
    assert found
    assert [pair for pair in found if f"{pair[1]}.".startswith(tuple(forbidden))] == []


def test_rays_private_modules_are_imported_in_one_file():
    users = {
        path.name
        for path, name in imports("deployments")
        if name.startswith("ray.") and "._" in name
    }
    assert users == {"ray_private.py"}


def test_the_ingress_and_detection_import_no_heavy_library():
    code = "import sys, rehost.deployments, rehost.handlers.registry as r; r.contracts(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "rehost.handlers.cortex" in loaded
    assert not {
        "torch",
        "transformers",
        "tensorflow",
        "sklearn",
        "mxnet",
        "onnxruntime",
        "boto3",
    } & set(loaded)
