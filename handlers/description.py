"""Lets code deep in a handler announce that the result of `Handler.describe` has changed."""

from __future__ import annotations

from collections.abc import Callable

_listeners: list[Callable[[], None]] = []


def on_change(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def changed() -> None:
    for listener in _listeners:
        listener()
