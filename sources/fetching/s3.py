"""An object or a prefix on S3 becomes a folder of the cache."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from .. import cache, places
from ..compat import removeprefix, removesuffix
from ..errors import Missing, SourceError
from ..layout import is_litter
from . import archives

# This is part of each version's cache key. Under format 1, a model could modify cached files.
_FORMAT = 2


def fetch(address: str, env: Mapping[str, str], max_bytes: int) -> Path:
    bucket, key = places.of_file(address, env)
    single = bucket.find(key)
    if single and not single.size and next(bucket.entries(f"{key}/"), None):
        single = None  # Some tools mark a folder with an empty object of its name.
    if single:
        prefix, objects = removesuffix(key, PurePosixPath(key).name), [single]
    else:
        prefix = f"{key.rstrip('/')}/".lstrip("/")
        objects = [o for o in bucket.entries(prefix) if not is_litter(removeprefix(o.key, prefix))]
        folders = {str(parent) for each in objects for parent in PurePosixPath(each.key).parents}
        objects = [o for o in objects if o.size or removesuffix(o.key, "_$folder$") not in folders]
    if not objects:
        raise Missing(f"{address} does not exist: no object has that key or lies under it.")
    if sum(item.size for item in objects) > max_bytes:
        raise SourceError(
            f"{address} holds more than {max_bytes / 1e9:g} GB. "
            "Raise max_unpacked_gb if that is expected."
        )
    # A prefix that holds one archive and nothing else is how training jobs leave their output.
    lone = removeprefix(objects[0].key, prefix) if len(objects) == 1 else None

    def fill(folder: Path) -> None:
        bucket.download({removeprefix(each.key, prefix): each for each in objects}, folder)
        if lone and archives.is_archive(folder / lone):
            with tempfile.TemporaryDirectory(dir=folder) as aside:
                packed = (folder / lone).rename(Path(aside, "archive"))
                archives.unpack(packed, folder, max_bytes, address)

    folder = cache.cached(
        address, repr([_FORMAT, *((o.key, o.etag, o.size) for o in objects)]), fill
    )
    return folder / lone if single and lone and (folder / lone).is_file() else folder
