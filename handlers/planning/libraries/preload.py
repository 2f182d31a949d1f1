"""Picks the libraries that a script's workers can import once, before they are forked."""

import ast
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..archive import Archive
from ..detection import outline
from ..plan import Recipe

# Importing these starts nothing that a fork would break.
_FORK_SAFE = {
    "PIL", "boto3", "botocore", "joblib", "lightgbm", "numpy", "pandas", "requests", "scipy",
    "sentence_transformers", "sklearn", "starlette", "tokenizers", "torch", "torchvision",
    "transformers", "ts", "xgboost", "yaml",
}  # fmt: skip
# A worker that uses these copies some 40 MB of its parent's pages, so only several workers gain.
_COSTLY_TO_FORK = {"sentence_transformers", "transformers"}
_CHANGES_IMPORTS = re.compile(
    rb"environ(\[[^]]*\]\s*=[^=]|\.(update|setdefault))|putenv|sys\.(path|modules)|\bpip3?\b"
)


def libraries(
    recipe: Recipe, archive: Archive, pickled: Sequence[str], workers: int | str
) -> list[str]:
    script = archive.located(recipe.script)
    found = _opening_imports(script, archive) if script else list(recipe.packages.preload)
    used = {*outline.of(script).imports, *recipe.packages.needed}
    # With no script, one worker fills the cores, and `auto` seldom adds another.
    if (workers == 1 or (workers == "auto" and not script)) and used & _COSTLY_TO_FORK:
        return []
    named = {name: name.partition(".")[0] for name in pickled}
    safe = {top for top in set(named.values()) & _FORK_SAFE if not _is_models_own(top, archive)}
    if safe and not (script and _may_change_imports(script)):
        found += [name for name, top in named.items() if top in safe]
    return [f"rehost.handlers.contracts.{recipe.loader}", *found]


def _opening_imports(script: Path, archive: Archive) -> list[str]:
    """What the script imports before it does anything else.

    Any other statement or module may change what a later import means, by setting a variable,
    extending the import path or installing a package. So the list ends at the first of those.
    """
    found = []
    for node in outline.parse_or_empty(script).body:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [f"{node.module}:{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue  # a docstring
        else:
            break
        for name in names:
            package = name.partition(":")[0].partition(".")[0]
            if package in _FORK_SAFE and not _is_models_own(package, archive):
                found.append(name)
            elif package not in sys.stdlib_module_names:
                return found
    return found


def _may_change_imports(script: Path) -> bool:
    return any(_CHANGES_IMPORTS.search(path.read_bytes()) for path in script.parent.rglob("*.py"))


def _is_models_own(package: str, archive: Archive) -> bool:
    folders = [archive.root]
    if archive.script:
        folders.append(archive.script if archive.script.is_dir() else archive.script.parent)
    patterns = (package, f"{package}.py", f"*/{package}", f"*/{package}.py")
    return any(any(folder.glob(pattern)) for folder in folders for pattern in patterns)
