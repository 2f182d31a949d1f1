"""Supplies modules that only the original containers had, and repairs others as they load."""

from __future__ import annotations

import gc
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Dict

from ...sources.compat import removeprefix

# A module's name, and its attributes.
Modules = Dict[str, Dict[str, Any]]

_OBJECTS_BETWEEN_COLLECTIONS = 100_003


def prepare() -> None:
    """Registers the stand-ins and repairs of all contracts, since any script may need them."""
    contracts = importlib.import_module("..contracts", __package__)
    for folder in pkgutil.iter_modules(contracts.__path__, f"{contracts.__name__}."):
        if register := getattr(importlib.import_module(folder.name), "prepare_imports", None):
            register()


@contextmanager
def rarely_collecting() -> Iterator[None]:
    """Collect garbage less often, since scanning a large library's objects slows its import."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:  # Or else the script set it.
            gc.set_threshold(*usual)


def stand_in(package: str, provider: str) -> None:
    """Answers imports of `package` and below from the `MODULES` of the module `provider`."""
    sys.meta_path.insert(0, _StandIns(package, provider))


def is_stood_in(package: str) -> bool:
    return any(isinstance(each, _StandIns) and each.package == package for each in sys.meta_path)


def around_import(name: str, repair: Callable[[ModuleType], AbstractContextManager[Any]]) -> None:
    """Runs the real module's code inside `repair`, if it is ever imported."""
    if name in sys.modules:
        with repair(sys.modules[name]):
            return
    sys.meta_path.insert(0, _Repair(name, repair))


def after_import(name: str, repair: Callable[[ModuleType], None]) -> None:
    @contextmanager
    def afterwards(module: ModuleType) -> Iterator[None]:
        yield
        repair(module)

    around_import(name, afterwards)


class _StandIns(MetaPathFinder, Loader):
    def __init__(self, package: str, provider: str) -> None:
        self.package, self._provider = package, provider
        self._modules: Modules = {}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not f"{fullname}.".startswith(f"{self.package}."):
            return None
        if self._has_own_copy():
            return None
        self._modules = importlib.import_module(self._provider).MODULES
        if any(f"{name}.".startswith(f"{fullname}.") for name in self._modules):
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def _has_own_copy(self) -> bool:
        """Whether the model ships its own copy of the package. It may be modified, so it wins."""
        found = PathFinder.find_spec(self.package)
        return bool(found and found.origin and "-packages/" not in found.origin)

    def exec_module(self, module: ModuleType) -> None:
        modules, prefix = self._modules, f"{module.__name__}."
        vars(module).update(modules.get(module.__name__, {}))
        for name in modules:
            if name.startswith(prefix):
                importlib.import_module(prefix + removeprefix(name, prefix).partition(".")[0])


class _Repair(MetaPathFinder):
    def __init__(
        self, name: str, repair: Callable[[ModuleType], AbstractContextManager[Any]]
    ) -> None:
        self._name, self._repair = name, repair

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if fullname != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(fullname, path) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with self._repair(module):
                    execute(module)

            spec.loader.exec_module = exec_module
        return spec
