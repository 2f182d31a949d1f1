"""What a caller's key allows."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from ...configs.keys import Right
from ...handlers.errors import Forbidden


@dataclass(frozen=True)
class Rights:
    """A caller's permissions. The default allows everything, as for `REHOST_API_KEY`."""

    key: str | None = None  # the key's name, and never its value
    granted: frozenset[Right] = frozenset({"invoke", "read", "deploy"})
    patterns: tuple[str, ...] = ("*",)
    is_anonymous: bool = False  # whether the caller is on another machine, and needed no key

    @property
    def has_all_names(self) -> bool:
        return "*" in self.patterns

    def covers(self, name: str) -> bool:
        """Return whether the key covers the name.

        Covering NAME also covers its parts, NAME.PART.
        """
        return self.has_all_names or any(
            fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*") for each in self.patterns
        )

    def may(self, right: Right, name: str | None = None) -> bool:
        """Return whether the key has this right. "deploy" implies "read", to follow releases."""
        has_right = right in self.granted or (right == "read" and "deploy" in self.granted)
        return has_right and (name is None or self.covers(name))

    def require(self, right: Right, name: str | None = None) -> None:
        """Raise unless the key has this right and name.

        The error does not reveal whether the name exists.
        """
        if not self.may(right):
            raise Forbidden(f"The key {self.key} may not {right}. Add that to its `may`.")
        if name is not None:
            self.require_name(name)

    def require_name(self, name: str) -> None:
        if not self.covers(name):
            raise Forbidden(
                f"{name[:200]!r} is not among the `names` of the key {self.key}: "
                f"{', '.join(self.patterns)}."
            )
