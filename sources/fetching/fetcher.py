"""Fetches an address with the right client, and retries during a temporary outage."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from ...configs import Address
from .. import cache
from ..errors import Missing, Outage, SourceError
from . import archives, s3, versions

log = logging.getLogger("rehost")

RETRY_PAUSES_S = (1, 2, 4, 8, 15, 30, 30)
# If a variable names a Hub model in addition to the source, the plan puts its commit here.
HUB_COMMIT_VARIABLE = "REHOST_HUB_COMMIT"


def fetch(
    address: str, env: Mapping[str, str], max_bytes: int, scripts: Collection[str] = ()
) -> Path:
    """The local folder for `address`, or the file if it names one that is no archive.

    The result is shared, and may be the user's own: never write to it. A Hub repository that has
    one of `scripts` is fetched whole.
    """
    for pause in RETRY_PAUSES_S:
        try:
            return _fetch_once(address, env, max_bytes, scripts)
        except Outage as outage:
            log.warning("%s Trying again in %s s.", outage, pause)
            time.sleep(pause)
    return _fetch_once(address, env, max_bytes, scripts)


def version(fetched: Path) -> str:
    """Return the version of a path from `fetch` or `keep`.

    This is the name of its folder, which is a digest or a Hub commit.
    """
    return (fetched if fetched.is_dir() else fetched.parent).name


def fetch_version(
    address: str, wanted: str, env: Mapping[str, str], scripts: Collection[str]
) -> Path | None:
    """Return the folder of version `wanted`, or None if that version is no longer available.

    Only the Hub can fetch an old version. For other sources it must be in the cache.
    """
    if (parsed := Address(address)).is_hub:
        return fetch(f"hf://{parsed.repository}@{wanted}", env, 0, scripts)
    return cache.find(address, wanted)


def _fetch_once(
    address: str, env: Mapping[str, str], max_bytes: int, scripts: Collection[str]
) -> Path:
    parsed = Address(address)
    if parsed.is_local:
        return _fetch_local(Path(address).absolute(), max_bytes)
    if parsed.is_s3:
        return s3.fetch(address, env, max_bytes)
    if parsed.is_hub:
        from . import hub  # The Hub's client is slow to import.

        return hub.fetch(address, env, scripts)
    raise SourceError(
        f"rehost cannot fetch {parsed.scheme}:// addresses. Use a local path, s3://bucket/key "
        "or hf://owner/name."
    )


def _fetch_local(path: Path, max_bytes: int) -> Path:
    if not path.exists():
        raise Missing(
            f"{path} does not exist. Relative paths start where the server was started. On a "
            "cluster a local path must exist on every node; otherwise use an s3:// address. "
            "A Hub model is written hf://owner/name."
        )
    if path.is_dir() or not archives.is_archive(path):
        return path
    try:
        content = versions.of_file(path)
    except OSError as error:
        raise SourceError(f"{path} cannot be read: {error.strerror}") from None
    return cache.cached(
        str(path), content, lambda folder: archives.unpack(path, folder, max_bytes, str(path))
    )
