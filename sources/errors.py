from ..configs import LoadError


class SourceError(LoadError):
    """A source is missing, unreadable or unsafe."""


class Outage(SourceError):
    """A source is temporarily unreachable, so a retry may succeed."""


class Missing(SourceError):
    """Nothing is at the address."""


class NoCredentials(SourceError):
    """The node has no valid credentials now. The next call looks for them again."""


class InUse(SourceError):
    """Another process holds the lock.

    `may_expire` means that the holder has not been seen to renew it, and may be dead.
    """

    def __init__(self, address: str, holder: str = "", may_expire: bool = False) -> None:
        super().__init__(f"The lock {address} is held by {holder or 'another process'}.")
        self.holder, self.may_expire = holder, may_expire
