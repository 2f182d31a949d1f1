"""Errors that stop a model from loading. Their text is written for the operator."""

import difflib
from collections.abc import Iterable


class LoadError(Exception):
    """A model cannot be served. The message names the cause and the way out."""


class ConfigError(LoadError):
    """A setting is unknown or has a bad value."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """The nearest valid word as a question, or all of them when none is near."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices[:40]) or '(none)'}."
