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
_running: list[Scope] = []  # A model that calls another comes before it.
# The scope whose path and modules are in place. It stays until another runs, so that the threads
# of a lone model can import at any time, and a call costs nothing.
_current: Scope | None = None


class Scope:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._path = [*source.server.import_path, str(source.file.parent), str(source.folder)]
        self._modules: dict[str, ModuleType] = {}
        self._seen: set[str] = set()
        self._own = tuple(f"{each}{os.sep}" for each in (source.root, source.folder))

    def import_script(self) -> ModuleType:
        """Triton imports it as VERSION.model, so it may import its neighbours with a dot."""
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
        facts = getattr(module, "__dict__", {})  # A lazy module imports more if it is asked.
        places = [facts["__file__"]] if facts.get("__file__") else facts.get("__path__") or ()
        try:
            # torch gives some modules the bare name of a file that does not exist.
            paths = filter(os.path.exists, map(os.path.abspath, places))
            return any(f"{each}{os.sep}".startswith(self._own) for each in paths)
        except TypeError:  # Some libraries put other objects than modules there.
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
