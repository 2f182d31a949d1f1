"""A folder, archive, S3 address or Hub address becomes a local, cached folder."""

from .errors import Outage, SourceError
from .fetching.fetcher import HUB_COMMIT_VARIABLE, fetch, fetch_version, version
from .fetching.versions import keep

__all__ = [
    "HUB_COMMIT_VARIABLE",
    "Outage",
    "SourceError",
    "fetch",
    "fetch_version",
    "keep",
    "version",
]
