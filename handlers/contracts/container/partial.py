"""Stand-ins have the members that serving needs. Using any other fails with its name."""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn


class Partial:
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        refuse(type(self).__name__, name)


def refuse(owner: str, name: str) -> NoReturn:
    raise AttributeError(f"rehost does not support {owner}.{name}. Change the code that uses it.")


def modules(package: str, content: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A table for `imports.stand_in`, from the members of each module of `package`."""
    return {
        f"{package}.{name}": {**members, "__getattr__": partial(refuse, f"{package}.{name}")}
        for name, members in content.items()
    }
