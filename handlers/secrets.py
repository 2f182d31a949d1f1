"""Keeps the values of a model's variables out of this process's logs and replies."""

from __future__ import annotations

import json
from collections.abc import Iterable

# Hiding a value as short as "1" would garble every message, and protect nothing.
_SHORTEST_SECRET, _SHORTEST_PRIVATE = 4, 8
_SWITCHES = ("true", "false")

_secrets: list[str] = []
_private: list[str] = []


def register(secrets: Iterable[str], private: Iterable[str] = ()) -> None:
    """`private` are the values that a config states, and that Ray's log has anyway."""
    _add(_secrets, [each for each in secrets if each.lower() not in _SWITCHES], _SHORTEST_SECRET)
    _add(_private, private, _SHORTEST_PRIVATE)


def hidden(text: str) -> str:
    """Return the text with secrets masked, for a log."""
    return _without(_secrets, text)


def longest() -> int:
    return len(_secrets[0]) if _secrets else 0


def for_caller(text: str) -> str:
    """Return the text with secrets and private values masked, for a reply."""
    return _without(_private, hidden(text))


def _add(known: list[str], values: Iterable[str], shortest: int) -> None:
    forms = set()
    for value in values:
        # Output is read a line at a time, so each line of a value is hidden too.
        lines = [line.strip() for line in value.splitlines()]
        plain = [form for form in (value, repr(value)[1:-1], *lines) if len(form) >= shortest]
        forms.update(plain, (json.dumps(form)[1:-1] for form in plain))
    # Longest first, in case one contains another.
    known[:] = sorted({*known, *forms}, key=len, reverse=True)


def _without(values: list[str], text: str) -> str:
    for value in values:
        text = text.replace(value, "***")
    return text
