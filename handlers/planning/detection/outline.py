"""Static analysis of the user's Python files, which are parsed and never run."""

from __future__ import annotations

import ast
import gc
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ....configs import LoadError

_parsing = threading.Lock()


@dataclass(frozen=True)
class Outline:
    functions: frozenset[str] = frozenset()
    classes: frozenset[str] = frozenset()
    methods: frozenset[str] = frozenset()
    other_names: frozenset[str] = frozenset()  # imported or assigned at the top level
    imports: frozenset[str] = frozenset()  # top-level packages, wherever they are imported

    @property
    def names(self) -> frozenset[str]:
        return self.functions | self.classes | self.other_names


def parse(path: Path) -> ast.Module:
    source = path.read_bytes()
    try:
        with _without_gc(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source, path.name)
    except (SyntaxError, ValueError) as error:
        raise LoadError(f"{path.name} is not valid Python 3: {error}") from None


@contextmanager
def _without_gc() -> Iterator[None]:
    """Python 3.11's parser fails if a garbage collection lets a finalizer or a thread parse too."""
    with _parsing:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


def parse_or_empty(path: Path | None) -> ast.Module:
    """Empty for a file that does not parse; importing it will say why."""
    with suppress(LoadError):
        if path:
            return parse(path)
    return ast.Module([], [])


def of(path: Path | None) -> Outline:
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


def may_define(path: Path, name: str) -> bool:
    """False only if importing the file is sure to leave it without this name."""
    return bool(
        re.search(
            rf"\b{name}\b|import\s+\*|\b(globals|setattr|exec|__getattr__)\(",
            path.read_text(errors="replace"),
        )
    )


def imported_through(script: Path | None) -> set[str]:
    """The top-level packages that a script and its neighbours may import while they serve."""
    found: set[str] = set()
    files = [script] if script else []
    for path in files:
        body = [node for node in parse_or_empty(path).body if not _is_main_block(node)]
        for name in imported_modules(ast.Module(body, [])):
            found.add(name.partition(".")[0])
            files += [file for file in files_of(name, files[0], path) if file not in files]
    return found - {""}


def imported_modules(tree: ast.AST) -> Iterator[str]:
    """Yield the imported modules. `from a import b` yields `a.b`, since `b` may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (start + alias.name for alias in node.names)


def files_of(module: str, script: Path, importer: Path) -> list[Path]:
    """The model's own files that importing `module` runs."""
    parts = module.lstrip(".").split(".")
    level = len(module) - len(module.lstrip("."))
    folder = importer.parent.joinpath(*[".."] * (level - 1)) if level else script.parent
    stems = [folder.joinpath(*parts[: end + 1]) for end in range(len(parts))]
    files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
    return [Path(os.path.normpath(file)) for file in files if file.is_file()]


def _is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "'__main__'" in ast.dump(node.test)


def _function_names(nodes: Iterable[ast.AST]) -> frozenset[str]:
    return frozenset(node.name for node in nodes if isinstance(node, ast.FunctionDef))
