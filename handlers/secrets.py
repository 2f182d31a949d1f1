"""Keeps this process's secrets out of its logs and error messages."""

from collections.abc import Iterable

_secrets: list[str] = []


def register(values: Iterable[str]) -> None:
    # Also as `repr` writes them, and longest first in case one contains another.
    forms = {form for value in values if value for form in (value, repr(value)[1:-1])}
    _secrets[:] = sorted({*_secrets, *forms}, key=len, reverse=True)


def hidden(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, "***")
    return text
