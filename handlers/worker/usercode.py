"""Imports the user's Python files, and explains why that failed."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ...configs import LoadError
from ...sources.compat import is_relative_to
from ..errors import summary
from ..planning.detection import outline
from ..planning.libraries.package_names import package_for
from . import repairs


def lead_import_path(*folders: Path) -> None:
    sys.path[:0] = dict.fromkeys(str(folder) for folder in folders if folder.is_dir())


def import_file(path: Path, name: str | None = None) -> ModuleType:
    name = name or path.stem
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    # A script called `json.py` must not displace the module that the worker uses.
    sys.modules.setdefault(name, module)
    vars(sys.modules["__main__"])["__getattr__"] = partial(_as_in_main, module, path.parent)
    loader.exec_module(module)
    return module


def _as_in_main(script: ModuleType, folder: Path, name: str) -> Any:
    """A class that was pickled by the file that defines it is known as `__main__.Name`."""
    if not name.startswith("__"):
        if hasattr(script, name):
            return getattr(script, name)
        for path in sorted(folder.glob("*.py")):
            shown = outline.of(path)
            # Without a `__main__` guard, importing the file would train the model again.
            if name in shown.classes | shown.functions and b"__main__" in path.read_bytes():
                return getattr(importlib.import_module(path.stem), name)
    raise AttributeError(f"{name} is defined neither in the script nor in a file beside it")


def require(module: str, purpose: str, command: str) -> None:
    """Fails with the command to run if an optional runtime is absent."""
    if module not in sys.modules and importlib.util.find_spec(module) is None:
        raise LoadError(
            f"{purpose} needs {package_for(module)}, which is not installed. Run: {command}"
        )


def extra(name: str) -> str:
    return f"pip install '.[{name}]' in rehost's checkout"


def missing_advice(module: str, on_servers_python: bool) -> str:
    package = package_for(module)
    others = ", or install it beside rehost. `image` brings all that the endpoint's image had"
    return (
        f"If it comes from the package {package}, set `requirements: [auto, {package}]`"
        f"{others if on_servers_python else ''}."
    )


def explain(error: BaseException, workspace: Path, on_servers_python: bool) -> str:
    """Why a load failed, with the last line of the user's code that was involved."""
    if isinstance(error, LoadError):
        return str(error)
    message = summary(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_relative_to(Path(frame.filename), workspace):
            file = Path(*Path(frame.filename).relative_to(workspace).parts[1:])
            message = f"{file}, line {frame.lineno}, in {frame.name}: {message}"
            break
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        message += f". {missing_advice(error.name, on_servers_python)}"
    return message + repairs.advice(error)
