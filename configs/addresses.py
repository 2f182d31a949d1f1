"""The one parser of addresses: a local path, s3://BUCKET/KEY, hf://OWNER/NAME@REVISION or a URL."""

from __future__ import annotations


class Address:
    """Accepts any text. Nothing is percent-decoded, since an S3 key may hold `?`, `#` and `%`."""

    def __init__(self, text: str) -> None:
        scheme, separator, rest = text.partition("://")
        self.scheme = scheme if separator else None
        self.is_local = not separator
        self.is_s3, self.is_hub = self.scheme == "s3", self.scheme == "hf"
        self.path = rest if separator else text  # all that follows the scheme
        self.bucket, _, self.key = self.path.partition("/")
        self.repository, _, self.revision = self.path.partition("@")
