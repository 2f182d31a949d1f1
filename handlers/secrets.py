"""Keeps secrets out of this process's logs, and a model's other variables out of its replies."""

from collections.abc import Iterable

# Hiding a value as short as "1" would garble every message, and protect nothing.
_SHORTEST_SECRET, _SHORTEST_PRIVATE = 4, 8

_secrets: list[str] = []
_private: list[str] = []


def register(secrets: Iterable[str], private: Iterable[str] = ()) -> None:
    _add(_secrets, secrets, _SHORTEST_SECRET)
    _add(_private, private, _SHORTEST_PRIVATE)


def hidden(text: str) -> str:
    """The text as a log may have it."""
    return _without(_secrets, text)


def for_caller(text: str) -> str:
    """The text as a reply may have it."""
    return _without(_private, hidden(text))


def _add(known: list[str], values: Iterable[str], shortest: int) -> None:
    forms = {f for v in values for f in (v, v.strip(), repr(v)[1:-1]) if len(f) >= shortest}
    # Longest first, in case one contains another.
    known[:] = sorted({*known, *forms}, key=len, reverse=True)


def _without(values: list[str], text: str) -> str:
    for value in values:
        text = text.replace(value, "***")
    return text
