"""The log of a hosted transform job, which gathers the lines of all its processes."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ....handlers import secrets
from ...requests.background import spawn

log = logging.getLogger("rehost")

MAX_MB = 64  # the limit for the workers' lines
_SEND_EVERY_S = 0.5

Line = tuple[int, str]  # the log level and the text


class Journal(logging.FileHandler):
    """Writes a job's log file in this process's log format. Call `logs.start` first."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(log.handlers[0].formatter)
        self._path, self._is_full = path, False

    def emit(self, record: logging.LogRecord) -> None:
        # Take the time under the handler's lock, since the SDK needs the lines in order of time.
        record.created = time.time()
        record.msecs = int(record.created % 1 * 1000)
        super().emit(record)

    def add(self, lines: Iterable[Line]) -> None:
        if self._is_full:
            return
        if self._path.stat().st_size > MAX_MB * 2**20:
            text = f"This log has reached {MAX_MB} MB, so the workers' later lines are left out."
            self._is_full, lines = True, [(logging.WARNING, text)]
        for level, text in lines:
            self.handle(log.makeRecord(log.name, level, "", 0, "%s", (text,), None))


class Forwarder(logging.Handler):
    """Sends an actor's log lines to the driver's journal. Create it on the actor's event loop."""

    def __init__(self, driver: Any) -> None:
        super().__init__()
        self._driver, self._lines, self._in_order = driver, deque[Line](), asyncio.Lock()
        log.addHandler(self)
        spawn(self._keep_sending())

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, secrets.hidden(self.format(record))))

    async def send(self) -> None:
        async with self._in_order:
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                await self._driver.note.remote(lines)

    async def _keep_sending(self) -> None:
        while True:
            await asyncio.sleep(_SEND_EVERY_S)
            await self.send()
