"""Who asks for a change to what is deployed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Author:
    via: str  # the command or API, for the history
    key: str | None = None  # the name of the API key
    is_anonymous: bool = False  # whether the caller is on another machine, and needed no key
