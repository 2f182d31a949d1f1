"""Gives each model.py its own import path and modules, as its own process did in Triton."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from .models import Source

_lock = threading.Lock()
_running: list[Scope] = []  # a stack, with each caller before the model that it calls
# The scope whose path and modules are installed. It stays installed until another scope runs, so
# that a lone model's threads can import at any time, and its calls need no switch.
_current: Scope | None = None


class Scope:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._path = [*source.server.import_path, str(source.file.parent), str(source.folder)]
        self._modules: dict[str, ModuleType] = {}
        self._seen: set[str] = set()
        self._own = tuple(f"{each}{os.sep}" for each in (source.root, source.folder))

    def import_script(self) -> ModuleType:
        """Import the script as VERSION.model, as Triton does, so that relative imports work."""
        package = sys.modules[str(self.source.version)] = ModuleType(str(self.source.version))
        package.__path__ = [str(self.source.file.parent)]
        return importlib.import_module(f"{package.__name__}.{self.source.file.stem}")

    @contextmanager
    def running(self) -> Iterator[None]:
        with _lock:
            _running.append(self)
            _switch_to(self)
        try:
            yield
        finally:
            with _lock:
                _running.remove(self)
                _switch_to(_running[-1] if _running else self)

    def _enter(self) -> None:
        sys.path[:] = self._path
        if len(self._seen) != len(sys.modules):
            self._seen = set(sys.modules)
        sys.modules.update(self._modules)

    def _leave(self) -> None:
        self._path = list(sys.path)
        if len(sys.modules) != len(self._seen) + len(self._modules):
            new = {name: sys.modules[name] for name in set(sys.modules) - self._seen}
            self._modules = {name: each for name, each in new.items() if self._is_own(each)}
        for name in self._modules:
            sys.modules.pop(name, None)

    def _is_own(self, module: ModuleType) -> bool:
        # Attribute access would make a lazy module import more.
        attributes = getattr(module, "__dict__", {})
        places = (
            [attributes["__file__"]]
            if attributes.get("__file__")
            else attributes.get("__path__") or ()
        )
        try:
            # torch sets some modules' __file__ to the bare name of a file that does not exist.
            paths = filter(os.path.exists, map(os.path.abspath, places))
            return any(f"{each}{os.sep}".startswith(self._own) for each in paths)
        except TypeError:  # Some libraries put non-module objects in sys.modules.
            return False


def current() -> Scope:
    assert _current, "no model.py has run"
    return _current


def leave_all() -> None:
    with _lock:
        _switch_to(None)


def _switch_to(scope: Scope | None) -> None:
    global _current
    if scope is not _current:
        if _current:
            _current._leave()
        if scope:
            scope._enter()
        _current = scope
