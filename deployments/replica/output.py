"""Brings what a worker and its programs print into the replica's log, with secrets hidden."""

import asyncio
import codecs
import json
import logging
import os
from collections import deque
from contextlib import suppress

from ...handlers import secrets
from ...handlers.worker.logs import RECORD_MARK

log = logging.getLogger("rehost.worker")

_BLOCK = 1 << 16
_LONGEST_LINE = 1 << 20


class Output:
    """Reads a pipe until its writers have all ended, or it is closed."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = descriptor
        self._loop = asyncio.get_running_loop()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._last: deque[str] = deque(maxlen=5)
        os.set_blocking(descriptor, False)
        self._loop.add_reader(descriptor, self._read)

    @property
    def last_words(self) -> str:
        return " ".join(" ".join(self._last)[-300:].split())

    def close(self) -> None:
        self._read()  # One read is enough, since a pipe holds at most one block.
        self._finish()

    def _read(self) -> None:
        if self._descriptor is None:
            return
        try:
            data = os.read(self._descriptor, _BLOCK)
        except BlockingIOError:
            return
        if not data:
            self._finish()
            return
        *lines, self._unfinished = (self._unfinished + self._decoder.decode(data)).split("\n")
        if len(self._unfinished) > _LONGEST_LINE:
            # Hold back the end of the text, since it may be the start of a secret.
            text = secrets.hidden(self._unfinished)
            cut = len(text) - secrets.longest()
            lines.append(text[:cut])
            self._unfinished = text[cut:]
        for line in lines:
            self._log(line)

    def _finish(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
            self._log(self._unfinished)

    def _log(self, line: str) -> None:
        printed, _, record = line.rpartition(RECORD_MARK)
        level, text = None, ""
        if RECORD_MARK in line:
            with suppress(ValueError, TypeError):
                level, text = json.loads(record)
        if not isinstance(level, int):
            printed = line
        if printed.strip():
            self._last.append(secrets.hidden(printed.rstrip()))
            log.info("%s", self._last[-1])
        if isinstance(level, int):
            # The worker has applied the script's own level, which may be below the replica's.
            log.log(max(level, logging.INFO), "%s", secrets.hidden(str(text)))
