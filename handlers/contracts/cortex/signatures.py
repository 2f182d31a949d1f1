"""Validates the user's methods at load, and passes each only the arguments that it declares."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ....configs import LoadError


@dataclass(frozen=True)
class Method:
    function: Callable[..., Any]
    names: frozenset[str]

    def __call__(self, **available: Any) -> Any:
        return self.function(**{name: available[name] for name in self.names})


def declared(
    function: Any, place: str, required: Collection[str] = (), optional: Collection[str] = ()
) -> frozenset[str]:
    """Return the names of Cortex's arguments that an unbound method declares.

    `place` identifies the method in error messages.
    """
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise LoadError(f"error in {place}: it must be a plain method")
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].name != "self":
        raise LoadError(f'error in {place}: "self" must be the first argument')
    named = [p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    passed = {p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD} & {*required, *optional}
    for name in required:
        if name not in passed:
            raise LoadError(
                f'error in {place}: "{name}" is a required argument, but was not provided'
            )
    for parameter in named:
        if parameter.name not in passed and parameter.default is parameter.empty:
            choices = ", ".join([*required, *optional]) or "none"
            raise LoadError(
                f'error in {place}: "{parameter.name}" is not a supported argument '
                f"(supported: {choices})"
            )
    return frozenset(passed)


def positional_count(function: Any, place: str, *forms: tuple[str, ...]) -> int:
    """Return how many arguments `function` takes: the length of the first form that it accepts."""
    for form in forms:
        try:
            inspect.signature(function).bind(*form)
        except TypeError:
            continue
        return len(form)
    raise LoadError(f"error in {place}: it must be a function of ({', '.join(forms[0])})")
