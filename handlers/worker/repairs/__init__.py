"""Lets scripts for older torch and transformers run on the server's, where results are the same."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ...planning.archive import Archive
from ...planning.plan import Plan
from .. import imports
from . import for_sklearn, for_torch, for_transformers

_LIBRARIES = ("numpy", "pandas", "sklearn", "torch", "torchaudio", "torchvision", "transformers")
_has_images_libraries = False


def register() -> None:
    imports.after_import("sklearn.base", for_sklearn.repair)
    imports.after_import("torch", for_torch.repair)
    imports.after_import("transformers.modeling_utils", for_transformers.repair_models)
    imports.after_import("transformers.tokenization_utils_base", for_transformers.repair_tokenizers)


@contextmanager
def loading(plan: Plan, archive: Archive) -> Iterator[None]:
    global _has_images_libraries
    _has_images_libraries = bool(plan.libraries.python)
    is_for_5 = plan.libraries.written_for.get("transformers", "").startswith("5.")
    for_transformers.follows_4 = not is_for_5
    for_transformers.loads_float32 = not (is_for_5 or archive.options.precision == "checkpoint")
    # A Hub repository's pickles are code too, which only a script of the user's may run.
    is_trusted = bool(plan.recipe.script) or not archive.from_hub
    own_folders = [archive.root, archive.script] if is_trusted else []
    with for_torch.trusting(own_folders), for_sklearn.checking(plan.libraries.checks_release):
        yield


def advice(error: BaseException) -> str:
    """Return advice for the user if the error may come from a feature that a library removed."""
    library = _library_at_fault(error)
    if _has_images_libraries or library not in _LIBRARIES or library not in sys.modules:
        return ""
    return (
        f" If the code was written for an older {library} than {sys.modules[library].__version__}, "
        "set `image` to the endpoint's, without `libraries: server`."
    )


def _library_at_fault(error: BaseException) -> str:
    owner = ""
    if isinstance(error, ImportError) and "." in f"{error.name}{error.path}":
        owner = error.name or ""
    elif isinstance(error, AttributeError):
        holder = getattr(error, "obj", None)
        owner = holder.__name__ if isinstance(holder, ModuleType) else type(holder).__module__
    elif isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owner = frames[-1].f_globals.get("__name__", "") if frames else ""
    return str(owner).partition(".")[0]
