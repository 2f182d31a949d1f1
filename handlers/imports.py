"""Supplies modules that only the original containers had, and repairs others as they load."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# A module's name, and its attributes.
Modules = Mapping[str, Mapping[str, Any]]


def stand_in(package: str, build: Callable[[], Modules]) -> None:
    """Answers imports of `package` and below from `build`, which runs at the first of them."""
    sys.meta_path.insert(0, _StandIns(package, build))


def around_import(name: str, repair: Callable[[ModuleType], AbstractContextManager[Any]]) -> None:
    """Runs the real module's code inside `repair`, if it is ever imported."""
    if name in sys.modules:
        with repair(sys.modules[name]):
            return
    sys.meta_path.insert(0, _Repair(name, repair))


class _StandIns(MetaPathFinder, Loader):
    def __init__(self, package: str, build: Callable[[], Modules]) -> None:
        self._package, self._build = package, build
        self._modules: Modules | None = None

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not f"{fullname}.".startswith(f"{self._package}."):
            return None
        self._modules = self._modules or self._build()
        if any(f"{name}.".startswith(f"{fullname}.") for name in self._modules):
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        modules, prefix = self._modules or {}, f"{module.__name__}."
        vars(module).update(modules.get(module.__name__, {}))
        for name in modules:
            if name.startswith(prefix):
                importlib.import_module(prefix + name.removeprefix(prefix).partition(".")[0])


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
