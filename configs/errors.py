"""Errors that stop a model from loading. Their text is written for the operator."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


class LoadError(Exception):
    """A model cannot be served. The message names the cause and the way out."""


class ConfigError(LoadError):
    """A setting is unknown or has a bad value."""


class Unsupported(ConfigError):
    """rehost cannot run the model, whatever its settings."""


class IsEndpoint(ConfigError):
    """The entry was given as a model, but it is an endpoint that only routes to models."""

    def __init__(self, message: str, name: str, settings: Mapping[str, Any]) -> None:
        super().__init__(message)
        self.name, self.settings = name, settings


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return "Did you mean ...?" with the closest valid word, or else list the valid words."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices[:40]) or '(none)'}."
