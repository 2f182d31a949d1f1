"""Reads and imports the user's Python files."""

import ast
import importlib.util
import sys
import traceback
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from ..configs import LoadError
from .errors import summary

# Modules whose package has another name.
_PACKAGES = {
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "mms": "multi-model-server",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "ts": "torchserve",
    "yaml": "pyyaml",
}


@dataclass(frozen=True)
class Outline:
    """What a file shows without being run."""

    functions: frozenset[str] = frozenset()
    classes: frozenset[str] = frozenset()
    methods: frozenset[str] = frozenset()
    other_names: frozenset[str] = frozenset()  # imported or assigned at the top level
    imports: frozenset[str] = frozenset()  # top-level packages, wherever they are imported

    @property
    def names(self) -> frozenset[str]:
        return self.functions | self.classes | self.other_names


def parse(path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError) as error:
        raise LoadError(f"{path.name} is not valid Python 3: {error}") from None


def parse_or_empty(path: Path | None) -> ast.Module:
    """Empty for a file that does not parse; importing it will say why."""
    with suppress(LoadError):
        if path:
            return parse(path)
    return ast.Module([], [])


def outline(path: Path | None) -> Outline:
    tree = parse_or_empty(path)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    others, imports = set(), set()
    for node in tree.body:
        if isinstance(node, ast.ImportFrom):
            others |= {alias.asname or alias.name for alias in node.names}
        elif isinstance(node, ast.Assign):
            others |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imports.add(node.module.partition(".")[0])
    return Outline(
        _function_names(tree.body),
        frozenset(node.name for node in classes),
        _function_names(child for node in classes for child in node.body),
        frozenset(others),
        frozenset(imports),
    )


def _function_names(nodes: Iterable[ast.AST]) -> frozenset[str]:
    return frozenset(node.name for node in nodes if isinstance(node, ast.FunctionDef))


def lead_import_path(*folders: Path) -> None:
    sys.path[:0] = dict.fromkeys(str(folder) for folder in folders if folder.is_dir())


def import_file(path: Path, name: str | None = None) -> ModuleType:
    name = name or path.stem
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    # A script called `ray.py` or `json.py` must not displace what the server has imported.
    sys.modules.setdefault(name, module)
    loader.exec_module(module)
    return module


def package_for(module: str) -> str:
    top = module.partition(".")[0]
    return _PACKAGES.get(top, top.replace("_", "-"))


def require(module: str, purpose: str, command: str) -> None:
    """Fails with the command to run if an optional runtime is absent."""
    if module not in sys.modules and importlib.util.find_spec(module) is None:
        raise LoadError(
            f"{purpose} needs {package_for(module)}, which is not installed. Run: {command}"
        )


def extra(name: str) -> str:
    return f"pip install '.[{name}]' in rehost's checkout"


def explain(error: BaseException, workspace: Path) -> str:
    """Why a load failed, with the last line of the user's code that was involved."""
    if isinstance(error, LoadError):
        return str(error)
    message = summary(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).is_relative_to(workspace):
            file = Path(*Path(frame.filename).relative_to(workspace).parts[1:])
            message = f"{file}, line {frame.lineno}, in {frame.name}: {message}"
            break
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        message += (
            f". Add the package {package_for(error.name)} to the model's `requirements`, "
            "or install it beside rehost."
        )
    return message
