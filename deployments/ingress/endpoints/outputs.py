"""Remembers each `async.output` that a server has used, since requests may still wait there."""

import io
import json
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress

from ....configs.endpoint import Async
from ....sources import SourceError, cache, places
from ...cluster import ray_private

log = logging.getLogger("rehost")

Key = tuple[str, str]  # an endpoint's name, and its output
Outputs = dict[Key, Async]

_IN_CLUSTER = "async-outputs"


class KnownOutputs:
    """Saves the outputs in the cluster, to survive a deploy, and on disk, to survive a restart.

    Its methods block.
    """

    def __init__(self) -> None:
        self._on_disk: str | None = None

    def update(self, current: Mapping[Key, Async], ended: Collection[Key]) -> Outputs:
        """Add `current`, drop `ended`, and return all known outputs.

        Replicas may overwrite each other's changes, which their later updates repair.
        """
        # Servers share a node's cache, and must never take each other's requests.
        server = cache.digest(f"{ray_private.launch_folder()}:{ray_private.http_port()}")
        in_cluster = ray_private.recall(_IN_CLUSTER)
        known = _parsed(in_cluster)
        if self._on_disk is None:
            with suppress(SourceError):  # Where the cache is unusable, nothing was ever saved.
                known = _parsed((_disk().read(server) or b"").decode()) | known
        known = {key: each for key, each in known.items() if key not in ended} | dict(current)
        text = _as_text(known)
        if text != in_cluster:
            ray_private.remember(_IN_CLUSTER, text)
        if ended or text != (self._on_disk or ""):
            try:
                _disk().write(server, io.BytesIO(text.encode()))
            except SourceError as error:
                log.warning("async.output will not be remembered past a restart: %s", error)
        self._on_disk = text
        return known


def key_of(name: str, settings: Async) -> Key:
    """Ignores a final slash, so that two backlogs never work on the same place."""
    return name, settings.output.rstrip("/")


def _disk() -> places.Place:
    return places.at(str(cache.folder("async-outputs")), is_private=True)


def _as_text(outputs: Outputs) -> str:
    """One line of JSON for each output."""
    return "".join(
        json.dumps({"endpoint": key[0], "async": outputs[key].model_dump(exclude_none=True)}) + "\n"
        for key in sorted(outputs)
    )


def _parsed(text: str) -> Outputs:
    lines = map(json.loads, text.splitlines())
    found = [(each["endpoint"], Async(**each["async"])) for each in lines]
    return {key_of(name, settings): settings for name, settings in found}
