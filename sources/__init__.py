"""A folder, archive, S3 address or Hub address becomes a local, cached folder."""

from .errors import Outage, SourceError
from .fetching import fetch

__all__ = ["Outage", "SourceError", "fetch"]
