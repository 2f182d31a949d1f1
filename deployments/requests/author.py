"""Who asks for a change to what is deployed."""

from dataclasses import dataclass

from .rights import Rights


@dataclass(frozen=True)
class Author:
    via: str  # the command or API, for the history
    rights: Rights = Rights()
