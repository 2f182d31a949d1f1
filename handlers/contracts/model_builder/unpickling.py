"""Loads serve.pkl with stand-ins in place of the SDK."""

from __future__ import annotations

import importlib.util
import io
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any

from ....configs import LoadError
from ...worker import imports
from . import sdk


def load(content: bytes, rewrite: Callable[[str], str]) -> Any:
    if importlib.util.find_spec("sagemaker") is None:
        # A spec that lives in its own module imports the SDK's base classes.
        imports.stand_in("sagemaker", sdk.__name__)
    return _Unpickler(content, rewrite).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, rewrite: Callable[[str], str]) -> None:
        super().__init__(io.BytesIO(content))
        self._rewrite = rewrite

    def find_class(self, module_name: str, global_name: str, /) -> Any:
        if stand_in := sdk.MODULES.get(module_name, {}).get(global_name):
            return stand_in
        try:
            found = super().find_class(module_name, global_name)
        except (ImportError, AttributeError):
            if module_name.partition(".")[0] != "sagemaker":
                raise
            raise LoadError(
                f"serve.pkl uses {module_name}.{global_name}, for which rehost has no stand-in. "
                "Build the archive again without it: a CustomPayloadTranslator can replace a codec."
            ) from None
        if module_name.startswith("cloudpickle") and global_name == "_make_function":
            return lambda code, *rest: found(self._rewritten(code), *rest)
        return found

    def _rewritten(self, value: Any) -> Any:
        """Rewrite container paths in the constants of pickled code, which has no source file."""
        if isinstance(value, CodeType):
            return value.replace(co_consts=tuple(map(self._rewritten, value.co_consts)))
        return self._rewrite(value) if isinstance(value, str) else value
