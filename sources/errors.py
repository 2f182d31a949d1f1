from ..configs import LoadError


class SourceError(LoadError):
    """A source is missing, unreadable or unsafe."""


class Outage(SourceError):
    """A source cannot be reached now, and may be later."""


class Missing(SourceError):
    """Nothing is at the address."""


class NoCredentials(SourceError):
    """The node has no valid credentials now. The next call looks for them again."""


class InUse(SourceError):
    """A lock has another holder. With `may_expire`, that holder has shown no sign of life yet."""

    def __init__(self, address: str, holder: str = "", may_expire: bool = False) -> None:
        super().__init__(f"The lock {address} is held by {holder or 'another process'}.")
        self.holder, self.may_expire = holder, may_expire
