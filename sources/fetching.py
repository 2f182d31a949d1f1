"""Picks the way to fetch an address, and waits out a passing outage."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from . import archives, cache
from .errors import Outage, SourceError

log = logging.getLogger("rehost")

RETRY_PAUSES_S = (1, 2, 4, 8, 15, 30, 30)


def fetch(address: str, env: Mapping[str, str], max_bytes: int) -> Path:
    """The local folder for `address`, or the file if it names one that is no archive.

    The result is shared, and may be the user's own: never write to it.
    """
    for pause in RETRY_PAUSES_S:
        try:
            return _fetch_once(address, env, max_bytes)
        except Outage as outage:
            log.warning("%s Trying again in %s s.", outage, pause)
            time.sleep(pause)
    return _fetch_once(address, env, max_bytes)


def _fetch_once(address: str, env: Mapping[str, str], max_bytes: int) -> Path:
    scheme, separator, _ = address.partition("://")
    if not separator:
        return _fetch_local(Path(address).absolute(), max_bytes)
    if scheme == "s3":
        from . import s3

        return s3.fetch(address, env, max_bytes)
    if scheme == "hf":
        from . import hub

        return hub.fetch(address, env)
    raise SourceError(
        f"rehost cannot fetch {scheme}:// addresses. Use a local path, s3://bucket/key "
        "or hf://owner/name."
    )


def _fetch_local(path: Path, max_bytes: int) -> Path:
    if not path.exists():
        raise SourceError(
            f"{path} does not exist. Relative paths start where the server was started. On a "
            "cluster a local path must exist on every node; otherwise use an s3:// address. "
            "A Hub model is written hf://owner/name."
        )
    if path.is_dir() or not archives.is_archive(path):
        return path
    stat = path.stat()
    # The change time notices a replacement that kept the size and modification time.
    version = f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    return cache.cached(
        str(path), version, lambda folder: archives.unpack(path, folder, max_bytes, str(path))
    )
