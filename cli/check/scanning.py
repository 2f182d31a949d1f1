"""Reads a model's code, without running it, to find the modules, paths and GPU that it needs."""

import ast
import importlib.util
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from ...handlers.planning.archive import Archive
from ...handlers.planning.detection import outline
from ...handlers.worker import imports
from ...sources import layout
from ...sources.environments import pythons
from ...sources.environments.pythons import Python

_MACHINE_PATH = re.compile(r"/(app|data|efs|home|mnt|models?|opt|root|srv|tmp|var|Users)(/\S*)?")
_ASKS_FOR_GPU = ("is_available", "device_count", "num_gpus")
_REMOVED_METHODS = (
    "as_target_tokenizer", "build_inputs_with_special_tokens", "prepare_for_model",
    "create_token_type_ids_from_sequences", "prepare_seq2seq_batch", "truncate_sequences",
)  # fmt: skip
# transformers' lazy modules are not thread-safe.
_IMPORTING = threading.Lock()
_MAY_NOT_RUN = (ast.If, ast.IfExp, ast.Try)


@dataclass
class Needs:
    # Each missing module, and whether its absence is certain to break the script's import.
    missing: dict[str, bool] = field(default_factory=dict)
    # The same for names that transformers has removed.
    removed: dict[str, bool] = field(default_factory=dict)
    paths: set[str] = field(default_factory=set)
    gpu: str | None = None  # where the code calls CUDA without checking that it is available


def scan(archive: Archive, scripts: Iterable[Path], python: Python) -> Needs:
    needs = Needs()
    for script in scripts:
        _add_needs(needs, archive, script, python)
    return needs


def _add_needs(needs: Needs, archive: Archive, script: Path, python: Python) -> None:
    """Scan the script and the local modules that it imports."""
    roots = [archive.root, *([archive.script] if archive.script else [])]
    own = _module_names(roots) | {path.stem for path in layout.entries(script.parent)}
    seen, upcoming = set(), [(script, True)]
    uses_gpu, asks_for_gpu = None, False
    while upcoming:
        path, reached = upcoming.pop()
        if path in seen:
            continue
        seen.add(path)
        tree = (
            outline.parse(path) if reached and python.is_servers else outline.parse_or_empty(path)
        )
        for name, at_top in _imports(tree):
            certain = reached and at_top
            stems = [script.parent.joinpath(*name.split(".")[:end]) for end in (1, 2, 3)]
            files = [file for s in stems for file in (s.with_suffix(".py"), s / "__init__.py")]
            upcoming += [(file, certain) for file in files if file.is_file()]
            if (top := name.partition(".")[0]) not in own and not _is_importable(top, python):
                needs.missing[top] = certain or needs.missing.get(top, False)
        if _has_servers_transformers(python):
            for name, at_top in _removed_from_transformers(tree):
                needs.removed[name] = (reached and at_top) or needs.removed.get(name, False)
        needs.paths |= {text for text in _texts(tree) if _MACHINE_PATH.fullmatch(text)}
        if line := min(_unguarded_gpu_lines(tree), default=0):
            uses_gpu = uses_gpu or f"{path.name}, line {line}"
        asks_for_gpu |= any(getattr(node, "attr", None) in _ASKS_FOR_GPU for node in ast.walk(tree))
    if not asks_for_gpu:
        needs.gpu = needs.gpu or uses_gpu


@cache
def register_stand_ins() -> None:
    imports.prepare()


def _module_names(roots: list[Path]) -> set[str]:
    """Scripts extend `sys.path`, so a name anywhere in the archive may be importable."""
    return {
        part.partition(".")[0]
        for root in filter(Path.is_dir, roots)
        for path in layout.files(root)
        if path.suffix in (".py", ".so")
        for part in path.relative_to(root).parts
    }


def _is_importable(name: str, python: Python) -> bool:
    if name in sys.stdlib_module_names or imports.is_stood_in(name):
        return True
    if python == pythons.servers():
        return name in sys.modules or importlib.util.find_spec(name) is not None
    return PathFinder.find_spec(name, list(python.path)) is not None


def _imports(tree: ast.Module) -> Iterator[tuple[str, bool]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module, node in tree.body


def _has_servers_transformers(python: Python) -> bool:
    found = PathFinder.find_spec("transformers", list(python.path))
    own = importlib.util.find_spec("transformers")
    return bool(found and own and Path(str(found.origin)).samefile(str(own.origin)))


def _removed_from_transformers(tree: ast.Module) -> Iterator[tuple[str, bool]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in _REMOVED_METHODS:
            yield node.attr, False
        elif isinstance(node, ast.ImportFrom) and not node.level:
            if str(node.module).partition(".")[0] != "transformers":
                continue
            for alias in node.names:
                if alias.name != "*" and not _transformers_has(str(node.module), alias.name):
                    yield f"{node.module}.{alias.name}", node in tree.body


def _transformers_has(module: str, name: str) -> bool:
    with _IMPORTING:
        try:
            found = importlib.import_module(module)
            return (
                name in dir(found)
                or hasattr(found, name)
                or bool(importlib.util.find_spec(f"{module}.{name}"))
            )
        except ImportError as error:
            return not str(error.name).startswith("transformers")


def _texts(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def _unguarded_gpu_lines(node: ast.AST) -> Iterator[int]:
    # A script that is also the training script may use a GPU only to train.
    if isinstance(node, _MAY_NOT_RUN) or "train" in getattr(node, "name", ""):
        return
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        names_cuda = any(
            isinstance(value, ast.Constant) and re.fullmatch(r"cuda(:\d+)?", str(value.value))
            for value in given
        )
        moves = node.func.attr in ("to", "device", "load")
        if node.func.attr in ("cuda", "gpu") or (moves and names_cuda):
            yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from _unguarded_gpu_lines(child)
