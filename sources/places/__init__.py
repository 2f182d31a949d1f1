"""The storage layer: a local folder or an S3 prefix, to which files are written atomically."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ...configs import Address
from ..errors import SourceError
from .folder import Folder
from .place import Entry, Lock, Place
from .s3 import Prefix

__all__ = ["Entry", "Lock", "Place", "at", "of_file", "stays_inside"]


def at(
    address: str,
    env: Mapping[str, str] | None = None,
    *,
    is_private: bool = False,
    kms_key: str | None = None,
) -> Place:
    """Open a folder or an S3 prefix.

    With `is_private`, only the owner can read the files written to a folder. `env` and `kms_key`
    apply only to S3.
    """
    parsed = Address(address)
    if parsed.is_s3:
        return Prefix(address, env or {}, kms_key)
    if not parsed.is_local:
        raise SourceError(f"{address} is neither a folder nor an s3:// address.")
    return Folder(os.path.abspath(address), is_private)


def of_file(address: str, env: Mapping[str, str] | None = None) -> tuple[Place, str]:
    """The bucket or folder that holds a file, and the file's key there."""
    if (parsed := Address(address)).is_s3:
        return at(f"s3://{parsed.bucket}", env), parsed.key
    return at(os.path.dirname(address)), os.path.basename(address)


def stays_inside(key: str) -> bool:
    parts = key.split("/")
    return key.isprintable() and not {"", ".", ".."} & set(parts) and len(key) <= 1024
