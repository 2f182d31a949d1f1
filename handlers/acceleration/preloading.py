"""Imports in the workers' parent what the fast paths will need, so that workers share it."""

import sys
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec

from ..planning.archive import Options


def preload(options: Options) -> None:
    transformers = sys.modules.get("transformers")
    if transformers and options.accelerate and find_spec("torch"):
        import_module(f"{__package__}.install")
        import_module(f"{__package__}.graphs.sessions").is_available()
        transformers.PreTrainedModel  # noqa: B018 (It imports its classes on first use.)
    if "sklearn" in sys.modules:
        _warm_up_sklearn()


@lru_cache(maxsize=None)
def _warm_up_sklearn() -> None:
    for module in ("estimators", "trees"):
        import_module(f"{__package__}.tabular.{module}")
    # The first check of an input scans the installed packages, which would cost each worker 1.5 MB.
    import_module("sklearn.utils").check_array(import_module("numpy").zeros((1, 1), "float32"))
