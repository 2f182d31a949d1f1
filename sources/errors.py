from ..configs import LoadError


class SourceError(LoadError):
    """A source is missing, unreadable or unsafe."""


class Outage(SourceError):
    """A source cannot be reached now, and may be later."""


class Missing(SourceError):
    """Nothing is at the address."""


class NoCredentials(SourceError):
    """The node has no valid credentials now. The next call looks for them again."""
