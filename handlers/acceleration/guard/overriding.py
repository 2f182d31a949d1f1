"""Replaces a method for one object, in a way that no copy of the object inherits."""

from __future__ import annotations

import inspect
import sys
from functools import partial, wraps
from typing import Any, Callable, Dict

Replacement = Callable[..., Any]

_KEY = "_rehost_overrides"


class _Overrides(Dict[str, Replacement]):
    def __init__(self, owner: Any) -> None:
        self.owner = owner  # A shallow copy shares this dict, but is not its owner.

    def __reduce__(self) -> Any:
        return dict, ()  # Deep copies and pickles get none.


def override(owner: Any, name: str, replacement: Replacement) -> None:
    if getattr(vars(owner).get(_KEY), "owner", None) is not owner:
        vars(owner)[_KEY] = _Overrides(owner)
    vars(owner)[_KEY][name] = replacement
    method = inspect.getattr_static(type(owner), name)
    if not (is_dispatcher(method) or isinstance(method, _Conditional)):
        if inspect.isfunction(method):
            _add_dispatcher(type(owner), name)
        else:
            setattr(type(owner), name, _Conditional(name, method))


def is_overridden(owner: Any, name: str) -> bool:
    found = vars(owner).get(_KEY)
    return getattr(found, "owner", None) is owner and name in found


def is_dispatcher(method: Any) -> bool:
    return getattr(method, "__globals__", None) is globals()


def stock_method(owner: Any, name: str) -> Replacement:
    method = inspect.getattr_static(type(owner), name)
    if is_dispatcher(method) or isinstance(method, _Conditional):
        method = method.stock
    return method.__get__(owner, type(owner))


def current_method(owner: Any, name: str) -> Replacement:
    """The method with any earlier override, for a new override to wrap."""
    return vars(owner)[_KEY][name] if is_overridden(owner, name) else stock_method(owner, name)


def _add_dispatcher(cls: type[Any], name: str) -> None:
    own = vars(cls).get(name)

    def stock(self: Any, *values: Any, **named: Any) -> Any:
        # An inherited method is looked up each time, since a script may patch its class.
        method = partial(own, self) if own else getattr(super(cls, self), name)
        return method(*values, **named)

    @wraps(getattr(cls, name))
    def dispatch(self: Any, *values: Any, **named: Any) -> Any:
        if _is_compiling() or not is_overridden(self, name):
            return stock(self, *values, **named)
        return vars(self)[_KEY][name](*values, **named)

    vars(dispatch)["stock"] = stock
    setattr(cls, name, dispatch)


def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_compiling") and vars(compiler)["is_compiling"]()


class _Conditional:
    """Overrides a method that only some instances have, such as a pipeline's `predict_proba`."""

    def __init__(self, name: str, stock: Any) -> None:
        self._name, self.stock = name, stock

    def __get__(self, owner: Any, cls: Any = None) -> Any:
        method = self.stock.__get__(owner, cls)
        if owner is None or not is_overridden(owner, self._name):
            return method
        return wraps(method)(partial(vars(owner)[_KEY][self._name]))
