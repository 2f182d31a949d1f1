"""The ingress's `keys`. A config names each key's variable, and never holds its value."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .errors import ConfigError
from .settings import Settings

API_KEY_VARIABLE = "REHOST_API_KEY"  # holds the key that may do everything
KEY_ROUTE = "/key"  # /key/KEY/… is any route, with the key in the path

Right = Literal["invoke", "read", "deploy"]


def _check_pattern(pattern: str) -> str:
    if not re.fullmatch(r"[\w.*-]{1,128}", pattern, re.ASCII):
        raise ValueError(f"use a name, in which * stands for any text, not {pattern[:200]!r}")
    return pattern


class Key(Settings):
    from_env: str = Field(min_length=1)
    may: list[Right] = Field(min_length=1)
    names: list[Annotated[str, AfterValidator(_check_pattern)]] = Field(min_length=1)


def read_values(keys: Mapping[str, Key]) -> dict[str, str]:
    """Each key's value on this node, by the key's name."""
    values: dict[str, str] = {}
    owners = {os.environ.get(API_KEY_VARIABLE): API_KEY_VARIABLE}
    for name, key in keys.items():
        value = values[name] = os.environ.get(key.from_env, "")
        start = f"args.keys.{name} is to be read from the variable {key.from_env}, which"
        if not value:
            raise ConfigError(
                f"{start} is unset or empty. Export it on every node before Ray starts."
            )
        if value != value.strip():
            raise ConfigError(f"{start} has a space or a line break at one end. Remove that.")
        if value in owners:
            raise ConfigError(
                f"{start} has the same value as {owners[value]}. Give each key its own."
            )
        owners[value] = f"the key {name}"
    return values
