"""A worker's log goes to its standard output, which its replica reads."""

from __future__ import annotations

import json
import logging
import sys
from typing import Any

from . import in_flight, redaction

# Starts a record, as opposed to whatever else the model's code and its programs print.
RECORD_MARK = "\x1e"


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return RECORD_MARK + json.dumps([record.levelno, super().format(record)])

    def formatException(self, ei: Any) -> str:
        if ei[1] is not None and in_flight.requests:
            return redaction.traceback_of(ei[1])
        return super().formatException(ei)


def start() -> None:
    streams: list[Any] = [sys.stdout, sys.stderr]
    for stream in streams:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # rehost's logger has its own handler, since a script may reconfigure the root logger.
    own = logging.getLogger("rehost")
    own.addHandler(handler)
    own.setLevel(logging.INFO)
    own.propagate = False
    for chatty in ("httpx", "httpx2", "botocore"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
