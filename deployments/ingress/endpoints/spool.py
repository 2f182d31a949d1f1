"""Keeps captured records on a node's disk until they are sent. Every call here blocks."""

import fcntl
import io
import json
import os
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock
from urllib.parse import quote, unquote

from ....sources import cache, places

_ABOUT = "about.json"
_FILE_BYTES = 4 << 20
_EMPTY_FOR_S = 3600


class Spool:
    """One folder for each endpoint and destination, which the node's ingresses share.

    A process locks the files that it appends to. Any process may send an unlocked file. A file's
    name determines its key at the destination, so a file that is sent twice is stored only once.
    """

    def __init__(self, server: str, endpoint: str, destination: str, kms_key: str | None) -> None:
        self.server, self.endpoint, self.destination = server, endpoint, destination
        about = {"server": server, "endpoint": endpoint, "destination": destination}
        self._about = json.dumps(about | {"kms_key": kms_key}).encode()
        self.name = cache.digest(self._about.decode())
        self._place = places.at(destination, is_private=True, kms_key=kms_key)
        self._open: dict[str, io.FileIO] = {}  # the open file for each destination folder
        self._size: int | None = None
        self._lock = Lock()

    @classmethod
    def on_disk(cls) -> Iterator["Spool"]:
        """Yield this node's spools that have unsent records."""
        for path in cache.folder("captures").glob(f"*/{_ABOUT}"):
            if any(path.parent.glob("*.jsonl")):
                yield cls(**json.loads(path.read_bytes()))

    def append(self, folder: str, line: bytes, max_bytes: float) -> bool:
        """Returns False if the line would take the spool past `max_bytes`."""
        with self._lock:
            size = self._measured() if self._size is None else self._size
            if size + len(line) > max_bytes:
                self._size = size
                return False
            file = self._open.get(folder) or self._begin(folder)
            is_whole = False
            try:
                is_whole = file.write(line) == len(line)
            finally:
                # A full disk may leave a partial line, so append nothing more to that file.
                if not is_whole or file.tell() > _FILE_BYTES:
                    self._open.pop(folder).close()
            self._size = size + len(line)
            return is_whole

    def seal(self) -> None:
        """Close this process's files so that they can be sent, and measure the spool again."""
        size = self._measured()
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()
            self._size = size

    def sealed(self) -> list[Path]:
        """The files, in random order so that one unsendable file does not block the rest."""
        paths = list(self._folder().glob("*.jsonl"))
        return random.sample(paths, len(paths))

    def send(self, path: Path) -> int:
        """Returns how many records were sent. Skips a file that another process has locked."""
        with suppress(FileNotFoundError), path.open("rb") as file:
            if not cache.try_lock(file.fileno()) or not path.exists():
                return 0
            content = file.read()
            # Leave a new empty file alone, since its writer may be about to lock it.
            if not content and time.time() - path.stat().st_mtime < _EMPTY_FOR_S:
                return 0
            if lines := content[: content.rfind(b"\n") + 1]:
                self._place.write(f"{self.endpoint}/{unquote(path.name)}", io.BytesIO(lines))
            path.unlink()
            with self._lock:
                self._size = self._size and max(self._size - len(content), 0)
            return lines.count(b"\n")
        return 0

    def _begin(self, folder: str) -> io.FileIO:
        home = places.at(str(self._folder()), is_private=True)
        if not home.find(_ABOUT):
            home.write(_ABOUT, io.BytesIO(self._about))
        key = f"{folder}/{datetime.now(UTC):%M-%S}-{uuid.uuid4()}.jsonl"
        descriptor = os.open(home.address(quote(key, "")), os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self._open[folder] = io.FileIO(descriptor, "w")
        return self._open[folder]

    def _folder(self) -> Path:
        return cache.folder("captures") / self.name

    def _measured(self) -> int:
        size = 0
        for path in self._folder().glob("*.jsonl"):
            with suppress(FileNotFoundError):  # Another process has just sent it.
                size += path.stat().st_size
        return size
